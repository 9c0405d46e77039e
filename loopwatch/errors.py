"""Errors that the user can fix."""


class UserError(Exception):
    """Shown as one line that names the cause, with no traceback. It holds no secret."""


class MissingExtra(UserError):
    """A feature needs an optional dependency that is not installed."""

    def __init__(self, extra: str, missing: ImportError) -> None:
        super().__init__(
            f"this needs the '{extra}' extra ({missing.name} is not installed); "
            f"in a clone of Loopwatch, run: pip install '.[{extra}]'"
        )
