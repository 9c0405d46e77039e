"""Spans as blocks of ClickHouse's Native format, which it takes in at under half the cost of JSON.

The client's own writer needs a connection, and these are built in reader processes that have none.
Measured on the recorded runs: chDB takes 11 µs of CPU for a span's content this way, and 29 µs as JSONEachRow.
"""

import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from loopwatch_collector.model.facts import SpanFacts
from loopwatch_collector.model.span import Span

COLUMNS = 7  # in each of the two tables
MAX_SHORTENED_TEXT, MAX_SHORTENED_LIST = 2000, 1000  # characters and items

_to_json = msgspec.json.Encoder().encode
_from_json = msgspec.json.Decoder(SpanFacts).decode


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


_LENGTHS = [_varint(length) for length in range(2**14)]


def _strings(values: Iterable[bytes]) -> list[bytes]:
    listed = list(values)
    pieces = listed * 2
    pieces[::2] = [_LENGTHS[size] if size < 2**14 else _varint(size) for size in map(len, listed)]
    pieces[1::2] = listed
    return pieces


def _read_strings(block: bytes, position: int) -> list[bytes]:
    """The values of a block's last column, which begin at `position`."""
    values = []
    while position < len(block):
        size = shift = 0
        while (byte := block[position]) > 127:
            size, shift, position = size | (byte & 127) << shift, shift + 7, position + 1
        start = position + 1
        position = start + (size | byte << shift)
        values.append(block[start:position])
    return values


def _header(name: str, kind: str) -> list[bytes]:
    return _strings([name.encode(), kind.encode()])


def _text_column(name: str, values: Iterable[bytes]) -> list[bytes]:
    return _header(name, "String") + _strings(values)


def _number_column(name: str, values: Sequence[int]) -> list[bytes]:
    return [*_header(name, "UInt64"), struct.pack(f"<{len(values)}Q", *values)]


@dataclass(frozen=True)
class Encoded:
    """Every column but the time received. Whatever can go wrong with one request has done so by now."""

    count: int
    facts: bytes
    content: bytes  # empty for spans that keep only their facts
    facts_at: int  # where the JSON documents begin in each
    content_at: int

    def opening(self, received_ms: int) -> bytes:
        """The start of a block, to be followed by `facts` or by `content`."""
        return b"".join(
            [_varint(COLUMNS), _varint(self.count), *_number_column("received_ms", [received_ms] * self.count)]
        )

    def read_facts(self) -> list[SpanFacts]:
        return list(map(_from_json, _read_strings(self.facts, self.facts_at)))

    def only(self, indexes: Sequence[int], with_content: bool) -> "Encoded":
        facts = self.read_facts()
        chosen = [facts[index] for index in indexes]
        if not with_content:
            return replace(encode([], chosen), content=b"")
        spans = _read_strings(self.content, self.content_at)
        return encode([msgspec.Raw(spans[index]) for index in indexes], chosen)

    def shortened(self) -> "Encoded":
        """With long texts and lists cut."""
        facts, spans = (
            [_to_json(_shortened(msgspec.json.decode(document))) for document in _read_strings(block, position)]
            for block, position in ((self.facts, self.facts_at), (self.content, self.content_at))
        )
        return encode(list(map(msgspec.Raw, spans)), list(map(_from_json, facts)))


def _shortened(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _shortened(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_shortened, value[:MAX_SHORTENED_LIST]))
    if isinstance(value, str) and len(value) > 2 * MAX_SHORTENED_TEXT:
        return f"{value[:MAX_SHORTENED_TEXT]}… (cut: the proxy in front of ClickHouse refused a span this large)"
    return value


def encode(spans: Sequence[Span | msgspec.Raw], facts: Sequence[SpanFacts]) -> Encoded:
    shared = [
        *_text_column("trace_id", [each.trace_id.encode() for each in facts]),
        *_text_column("span_id", [each.span_id.encode() for each in facts]),
        *_text_column("service", [each.service.encode() for each in facts]),
        *_header("is_log", "Bool"),
        bytes([each.is_log for each in facts]),
    ]
    conversations = _text_column("conversation", [each.conversation.encode() for each in facts])
    starts = _number_column("start_ns", [each.start for each in facts])
    before_facts = b"".join([*shared, *conversations, *_header("facts", "String")])
    before_content = b"".join([*shared, *starts, *_header("span", "String")])
    return Encoded(
        len(facts),
        b"".join([before_facts, *_strings(map(_to_json, facts))]),
        b"".join([before_content, *_strings(map(_to_json, spans))]),
        len(before_facts),
        len(before_content),
    )
