"""Name patterns in settings and silences. `*` matches any text, and no other character is special."""

import re
from fnmatch import fnmatchcase
from typing import Annotated, Any

from pydantic import BeforeValidator


def one_or_many(given: Any) -> Any:
    return given if isinstance(given, list | tuple) else [given]


def matches(patterns: tuple[str, ...], value: str | None) -> bool:
    return not patterns or any(fnmatchcase(value or "", re.sub(r"[?[]", r"[\g<0>]", pattern)) for pattern in patterns)


def as_regex(patterns: tuple[str, ...]) -> str:
    """The equivalent of `matches` as a regular expression, for ClickHouse."""
    options = (".*".join(map(re.escape, pattern.split("*"))) for pattern in patterns or ("*",))
    return f"(?s)^(?:{'|'.join(options)})$"


# One pattern or a list of them. An empty list matches everything.
Patterns = Annotated[tuple[str, ...], BeforeValidator(one_or_many)]
