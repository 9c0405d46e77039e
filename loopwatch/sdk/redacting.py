"""Reads the `redact` argument of `instrument()`."""

import os
import re
from collections.abc import Sequence
from typing import TypedDict

from loopwatch_collector.redaction.masker import DEFAULT_REDACTION, Redaction


class RedactOptions(TypedDict, total=False):
    """What to mask besides credentials and card numbers."""

    fields: Sequence[str]
    patterns: Sequence[str | re.Pattern[str]]


def redaction_of(redact: bool | RedactOptions | None) -> Redaction | None:
    """Returns None if nothing is to be masked, and raises on an invalid argument."""
    if redact is None:  # a value that is misspelt leaves masking on
        redact = os.environ.get("LOOPWATCH_REDACT", "").strip().lower() not in ("false", "0", "no", "off")
    if isinstance(redact, bool):
        return DEFAULT_REDACTION if redact else None
    is_known = isinstance(redact, dict) and redact.keys() <= {"fields", "patterns"}
    if not is_known or any(isinstance(names, str) for names in redact.values()):
        raise ValueError('give True, False or {"fields": [...], "patterns": [...]}')
    fields = tuple(map(checked_field_name, redact.get("fields", ())))
    return Redaction(fields, tuple(re.compile(pattern) for pattern in redact.get("patterns", ())))


def checked_field_name(name: str) -> str:
    """The server's `redact` setting is checked with this too."""
    if not re.search(r"\w", name):
        raise ValueError("a field's name is empty")
    return name
