"""Makes the texts of an oversized span small enough to send and store."""

from collections.abc import Mapping
from string import ascii_letters, digits
from typing import Any

OVERSIZED = 3 * 2**20  # characters in a span; a Collector takes 4 MiB over gRPC
MAX_TEXT_LENGTH = 16 * 2**20  # a prompt of a million tokens has about 4 million
MIN_ATTACHMENT_LENGTH = 2048
MIN_DISTINCT_CHARACTERS = 17  # fewer, and it is a text such as DNA or digits, not base64
_BASE64 = f"{ascii_letters}{digits}+/_-=".encode()
_AS_RUNS = bytes(ord("x") if byte in _BASE64 else ord(" ") for byte in range(256))


def length_of(value: Any) -> int:
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, Mapping):
        return sum(map(length_of, value.values()))
    return sum(map(length_of, value)) if isinstance(value, list | tuple) else 0


def without_attachments(value: Any) -> Any:
    """A value with no attachment is returned as the same object."""
    if length_of(value) < MIN_ATTACHMENT_LENGTH:
        return value
    if isinstance(value, bytes):
        return _stand_in(len(value))
    if isinstance(value, str):
        text = _without_base64(value)
        return shortened(text, OVERSIZED // 4) if len(text) > MAX_TEXT_LENGTH else text
    old = list(value.values() if isinstance(value, Mapping) else value)
    new = list(map(without_attachments, old))
    if all(one is other for one, other in zip(old, new, strict=True)):
        return value
    return dict(zip(value, new, strict=True)) if isinstance(value, Mapping) else new


def _without_base64(text: str) -> str:
    runs = text.encode("ascii", "replace").translate(_AS_RUNS) + b" "
    parts, kept_from, end = [], 0, 0
    while (start := runs.find(b"x" * MIN_ATTACHMENT_LENGTH, end)) >= 0:
        end = runs.find(b" ", start)
        if text[start - 1 : start] == "\\":  # the first characters belong to a JSON escape
            start += 5 if text[start] == "u" else 1
        if len(set(text[start : end : (end - start) // 1000])) >= MIN_DISTINCT_CHARACTERS:
            parts += [text[kept_from:start], _stand_in((end - start) * 3 // 4)]
            kept_from = end
    return "".join([*parts, text[kept_from:]]) if parts else text


def shortened(text: str, max_length: int) -> str:
    if len(text) <= max_length:
        return text
    return f"{text[:max_length]}… [{len(text) - max_length:,} more characters]"


def _stand_in(size: int) -> str:
    return f"[attachment of {size:,} bytes left out]"
