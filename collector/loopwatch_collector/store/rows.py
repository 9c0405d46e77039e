"""Spans as blocks of ClickHouse's Native format, which it takes in at a fraction of the cost of JSON.

The client's own writer needs a connection, and these are built in reader processes that have none.
"""

import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import msgspec

from loopwatch_collector.facts import SpanFacts
from loopwatch_collector.span import Span

COLUMNS = 7  # in each of the two tables

_to_json = msgspec.json.Encoder().encode


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


_LENGTHS = [_varint(length) for length in range(2**14)]


def _strings(values: Iterable[bytes]) -> list[bytes]:
    listed = list(values)
    pieces = listed * 2
    pieces[::2] = [_LENGTHS[size] if size < 2**14 else _varint(size) for size in map(len, listed)]
    pieces[1::2] = listed
    return pieces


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
    content: bytes

    def opening(self, received_ms: int) -> bytes:
        """What goes before either."""
        return b"".join(
            [_varint(COLUMNS), _varint(self.count), *_number_column("received_ms", [received_ms] * self.count)]
        )


def encode(spans: Sequence[Span], facts: Sequence[SpanFacts]) -> Encoded:
    shared = [
        *_text_column("trace_id", [each.trace_id.encode() for each in facts]),
        *_text_column("span_id", [each.span_id.encode() for each in facts]),
        *_text_column("service", [each.service.encode() for each in facts]),
        *_header("is_log", "Bool"),
        bytes([each.is_log for each in facts]),
    ]
    conversations = _text_column("conversation", [each.conversation.encode() for each in facts])
    starts = _number_column("start_ns", [each.start for each in facts])
    return Encoded(
        len(facts),
        b"".join([*shared, *conversations, *_text_column("facts", map(_to_json, facts))]),
        b"".join([*shared, *starts, *_text_column("span", map(_to_json, spans))]),
    )
