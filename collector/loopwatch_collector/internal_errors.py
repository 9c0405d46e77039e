"""What happens to a bug of ours: it is logged, and never reaches the agent or costs a batch."""

import logging

logger = logging.getLogger("loopwatch")
raise_errors = False  # Loopwatch's own tests set this, so that no bug hides in a log
_reported: set[str] = set()


def report_internal_error(task: str) -> None:
    """Call from an `except` block. Only a task's first failure is a warning, as it may recur on every span."""
    if raise_errors:
        raise
    level = logging.DEBUG if task in _reported else logging.WARNING
    _reported.add(task)
    logger.log(level, "Loopwatch could not %s", task, exc_info=True)
