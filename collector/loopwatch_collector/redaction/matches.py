"""What a search for secrets reads, and what it finds."""

import re
from typing import NamedTuple

_ESCAPE = re.compile(r"\\(?:[nrt]|u[0-9a-fA-F]{4})")
_BLANKS = {"\\n": "\\\n", "\\r": "\\\r", "\\t": "\\\t"}
# It stands in for a secret in a template, in code or in a text that was masked already.
_PLACEHOLDER = re.compile(rb"\$[{(A-Z_]|\$[a-z_]+\Z|\{[{\w.]*\}|\{\{|%[(s]|<[^>]*>\Z|\[masked |[*xX.?#-]+\Z")


class Secret(NamedTuple):
    start: int
    end: int
    kind: str
    quote: str = ""  # to put around the mask, where it takes the place of a JSON value that is no string


def without_escapes(text: str) -> str:
    """The same length, but the letters of a JSON escape no longer look like the start of the next word."""
    return _ESCAPE.sub(lambda escape: _BLANKS.get(escape[0], "\\?????"), text)


def is_placeholder(value: bytes) -> bool:
    return _PLACEHOLDER.match(value) is not None
