"""Reads Python's `repr` of JSON-like data, of any length, by rewriting it as JSON."""

import json
import re
from typing import Any

from loopwatch_collector.identity.jsontext import NOT_JSON, parse

_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
# Only the escapes that `repr` writes: the codec warns of others. A stray quote ends the search, which keeps it linear.
_TOKEN = re.compile(
    r"""'(?:[^'\\]++|\\[\\'"nrtxuU])*+'|"(?:[^"\\]++|\\[\\'"nrtxuU])*+"|True|False|None|(?P<stray>['"])"""
)


def parse_repr(text: str) -> Any:
    """The value, or NOT_JSON."""
    try:
        return parse(_TOKEN.sub(_as_json, text))
    except ValueError:
        return NOT_JSON


def _as_json(found: re.Match[str]) -> str:
    if found["stray"]:
        raise ValueError("an unclosed string")
    if constant := _CONSTANTS.get(found[0]):
        return constant
    inner = found[0][1:-1]
    return json.dumps(inner.encode("latin-1", "backslashreplace").decode("unicode_escape") if "\\" in inner else inner)
