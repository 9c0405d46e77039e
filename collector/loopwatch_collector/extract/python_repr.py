"""Reads Python's `repr` of plain data and dataclasses, of any length, by rewriting it as JSON."""

import json
import re
from functools import partial
from typing import Any

from loopwatch_collector.identity.jsontext import NOT_JSON, parse

_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
# Only the escapes that `repr` writes: the codec warns of others. A stray quote ends the search, which keeps it linear.
_TOKEN = re.compile(
    r"""(?P<text>'(?>(?:[^'\\]+|\\[\\'"nrtxuU])*)'|"(?>(?:[^"\\]+|\\[\\'"nrtxuU])*)")|(?P<stray>['"])"""
    r"|(?P<object>\b[A-Za-z_]\w*+\()|(?P<field>\b[A-Za-z_]\w*+=)|(?P<constant>\b(?:True|False|None)\b)"
    r"|(?P<tuple>\()|(?P<close>(?:,\s*+)?\))|(?P<opaque><[^<>]{0,200}+>)"
)


def parse_repr(text: str) -> Any:
    """The value, or NOT_JSON. `Part(text='a')` becomes a dict, a tuple a list, and `<object>` None."""
    try:
        return parse(_TOKEN.sub(partial(_as_json, []), text))
    except (ValueError, IndexError):
        return NOT_JSON


def _as_json(closers: list[str], found: re.Match[str]) -> str:
    token = found[0]
    match found.lastgroup:
        case "text":
            text = token[1:-1]
            return json.dumps(
                text.encode("latin-1", "backslashreplace").decode("unicode_escape") if "\\" in text else text
            )
        case "object" | "tuple":
            opener, closer = ("[", "]") if token == "(" else ("{", "}")
            closers.append(closer)
            return opener
        case "close":
            return closers.pop()
        case "field":
            return f'"{token[:-1]}":'
        case "constant":
            return _CONSTANTS[token]
        case "opaque":
            return "null"
    raise ValueError("an unclosed string")
