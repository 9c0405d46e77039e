"""Shows an image or a file in a text as a few words, in place of its base64."""

import re
from zlib import crc32

from loopwatch_collector.redaction.attachments import without_attachments

# How common files begin in base64. Several providers give the data with no `data:` before it.
SIGNATURES = {"iVBORw0KGgo": "image/png", "/9j/4": "image/jpeg", "R0lGOD": "image/gif", "JVBERi0": "application/pdf"}
_SIGNS = (";base64,", *SIGNATURES)
_ATTACHMENT = re.compile(
    rf"(?:data:(?P<type>[\w.+/-]{{1,100}});base64,|(?P<signature>{'|'.join(SIGNATURES)}))[A-Za-z0-9+/_-]{{24,}}={{0,2}}"
)


def with_placeholders(text: str) -> str:
    if any(sign in text for sign in _SIGNS):
        text = _ATTACHMENT.sub(_placeholder, text)
    return str(without_attachments(text))


def _placeholder(found: re.Match[str]) -> str:
    """The checksum tells two images of one size apart."""
    data = found[0].rpartition(",")[2].rstrip("=")
    kind = found["type"] or SIGNATURES[found["signature"]]
    return f"[{kind}, {len(data) * 3 // 4:,} bytes, #{crc32(data.encode()):08x}]"
