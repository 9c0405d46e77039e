"""What a search for secrets reads, and what it finds."""

import re
from typing import NamedTuple

# `re` finds a rare escape in half the time that `str.replace` takes.
_RARE_ESCAPES = (
    (re.compile(r"\\r"), "\\\\\r"),
    (re.compile(r"\\t"), "\\\\\t"),
    (re.compile(r"\\u[0-9a-fA-F]{4}"), r"\\?????"),
)
# It stands in for a secret in a template, in code or in a text that was masked already.
_PLACEHOLDER = re.compile(rb"\$[{(A-Z_]|\$[a-z_]+\Z|\{[{\w.]*\}|\{\{|%[(s]|<[^>]*>\Z|\[masked |[*xX.?#-]+\Z")


class Secret(NamedTuple):
    """Where a secret is in a text, and what kind it is."""

    start: int
    end: int
    kind: str
    quote: str = ""  # to put around the mask, where it takes the place of a JSON value that is no string


def without_escapes(text: str) -> str:
    """The same length, but the letters of a JSON escape no longer look like the start of the next word."""
    if "\\" not in text:
        return text
    for escape, blank in _RARE_ESCAPES:
        text = escape.sub(blank, text)
    return text.replace("\\n", "\\\n")


def is_placeholder(value: bytes) -> bool:
    return _PLACEHOLDER.match(value) is not None
