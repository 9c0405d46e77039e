"""Which alerts a route, a silence or a custom rule is about."""

import re
from fnmatch import fnmatchcase
from typing import Annotated, Any

from pydantic import BeforeValidator


def one_or_many(given: Any) -> Any:
    return given if isinstance(given, list | tuple) else [given]


def matches(patterns: tuple[str, ...], value: str | None) -> bool:
    return not patterns or any(fnmatchcase(value or "", pattern.replace("[", "[[]")) for pattern in patterns)


def as_regex(patterns: tuple[str, ...]) -> str:
    options = (re.escape(pattern).replace(r"\*", ".*").replace(r"\?", ".") for pattern in patterns or ("*",))
    return f"^(?:{'|'.join(options)})$"


# One name or a list of them; `*` stands for any text. None at all matches everything.
Patterns = Annotated[tuple[str, ...], BeforeValidator(one_or_many)]
