"""Reduces the start of a prompt to checksums. See identity/prefixes.py for how two are compared."""

import re
from collections.abc import Sequence
from struct import pack
from zlib import crc32

from msgspec.structs import replace

from loopwatch_collector.extract.dialects.dialect import ModelContent
from loopwatch_collector.extract.messages import Message
from loopwatch_collector.extract.prompts import GUARD_NOTICE
from loopwatch_collector.identity.hashing import Hasher, encoded, is_withheld
from loopwatch_collector.identity.prefixes import UNKNOWN
from loopwatch_collector.model.facts import Prefix, Prompt

MAX_MESSAGES = 12
MAX_LINES = 256
SAMPLE = 512  # characters from each end of a long text; with its length, they stand for all of it
CHECKSUMS = 2**16 - 1  # all but UNKNOWN
_CACHE_MARKER = re.compile(r',\s*"cache_control":\s*\{[^{}]*\}|"cache_control":\s*\{[^{}]*\},\s*')


def read_prefix(hasher: Hasher, content: ModelContent, prompt: Prompt | None) -> Prefix | None:
    """None where the span shows no prompt."""
    messages = content.input or []
    if content.comparable is not None:
        messages = messages[: content.comparable]
    elif not (messages or content.instructions):
        return None
    system, start = "", 0
    for message in messages:
        if message.role != "system":
            break
        system, start = f"{system}\n{message.text}" if system else message.text, start + 1
    if content.instructions and content.instructions != system:
        system = f"{system}\n{content.instructions}" if system else content.instructions
    key = hash((content.definitions, system))
    opening = hasher.openings[key] or hasher.openings.remember(key, _opening(hasher, content.definitions, system))
    history = messages[start : start + MAX_MESSAGES]
    if not history or (prompt and prompt.whole_size is None):
        return opening
    if history[-1].text.startswith(GUARD_NOTICE):  # no history keeps it
        history = history[:-1]
    parts = opening.parts + hasher.checksums(pack(f"<{len(history)}H", *map(_checksum, history)))
    return Prefix(opening.hash, parts, opening.lines, opening.tools_size, opening.system_size)


def join_prefixes(pieces: Sequence[Prefix]) -> Prefix:
    """Of a prompt that arrived as one log record a message."""
    later = b"".join([piece.parts[4:] or piece.parts[2:] for piece in pieces[1:]])
    return replace(pieces[0], parts=(pieces[0].parts + later)[: 4 + 2 * MAX_MESSAGES])


def _opening(hasher: Hasher, definitions: Sequence[str], system: str) -> Prefix:
    listed = "".join(definitions)
    tools, text = encoded(_CACHE_MARKER.sub("", listed) if "cache_control" in listed else listed), encoded(system)
    if len(text) < 80 and is_withheld(text):
        system, text = "", b""
    parts = pack("<2H", *[crc32(part) % CHECKSUMS + 1 if part else UNKNOWN for part in (tools, text)])
    # With a key, a checksum of each line would let a reader try out a secret line by line.
    lines = b"" if hasher.has_key or not text else _line_checksums(text)
    return Prefix(hasher.hash(tools + b"\0" + text), hasher.checksums(parts), lines, len(listed), len(system))


def _line_checksums(text: bytes) -> bytes:
    running = 0
    return bytes([(running := crc32(line, running + 1)) & 255 for line in text.split(b"\n", MAX_LINES)[:MAX_LINES]])


def _checksum(message: Message) -> int:
    """Of a structure only the length counts, since writing it out would take a pass over the whole history."""
    text = message.text
    for call in message.calls:
        text += call.name + (call.arguments if type(call.arguments) is str else call.call_id)
    length = 0
    for result in message.results:
        value = result.value
        if type(value) is str:
            text, length = (
                text + (value if len(value) <= SAMPLE else value[:SAMPLE] + value[-SAMPLE:]),
                length + len(value),
            )
        else:
            text, length = text + result.call_id, length + (len(value) if isinstance(value, dict | list) else 0)
    if len(text) > 2 * SAMPLE:
        text, length = text[:SAMPLE] + text[-SAMPLE:], length + len(text)
    return crc32(text.encode("utf-8", "surrogatepass"), length) % CHECKSUMS + 1
