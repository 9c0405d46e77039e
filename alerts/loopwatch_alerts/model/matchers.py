"""Patterns of names, wherever settings and silences take them. `*` stands for any text, and nothing else is special."""

import re
from fnmatch import fnmatchcase
from typing import Annotated, Any

from pydantic import BeforeValidator


def one_or_many(given: Any) -> Any:
    return given if isinstance(given, list | tuple) else [given]


def matches(patterns: tuple[str, ...], value: str | None) -> bool:
    return not patterns or any(fnmatchcase(value or "", re.sub(r"[?[]", r"[\g<0>]", pattern)) for pattern in patterns)


def as_regex(patterns: tuple[str, ...]) -> str:
    """The same test, for ClickHouse."""
    options = (".*".join(map(re.escape, pattern.split("*"))) for pattern in patterns or ("*",))
    return f"(?s)^(?:{'|'.join(options)})$"


# One name or a list of them; `*` stands for any text. None at all matches everything.
Patterns = Annotated[tuple[str, ...], BeforeValidator(one_or_many)]
