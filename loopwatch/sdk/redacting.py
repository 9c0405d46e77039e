"""Reads the `redact` argument of `instrument()`."""

import os
import re
from collections.abc import Sequence
from typing import TypedDict

from loopwatch_collector.redaction.masker import DEFAULT_REDACTION, Redaction


class Redact(TypedDict, total=False):
    fields: Sequence[str]
    patterns: Sequence[str | re.Pattern[str]]


def redaction_of(redact: bool | Redact | None) -> Redaction | None:
    """None where nothing is to be masked. It raises on what it can't read."""
    if redact is None:  # a value that is misspelt leaves masking on
        redact = os.environ.get("LOOPWATCH_REDACT", "").strip().lower() not in ("false", "0", "no", "off")
    if isinstance(redact, bool):
        return DEFAULT_REDACTION if redact else None
    is_known = isinstance(redact, dict) and redact.keys() <= {"fields", "patterns"}
    if not is_known or any(isinstance(each, str) for each in redact.values()):
        raise ValueError('give True, False or {"fields": [...], "patterns": [...]}')
    fields = tuple(redact.get("fields", ()))
    if not all(re.search(r"\w", name) for name in fields):
        raise ValueError("a field's name is empty")
    return Redaction(fields, tuple(map(re.compile, redact.get("patterns", ()))))
