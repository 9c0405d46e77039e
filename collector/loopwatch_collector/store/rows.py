"""The rows of `span_facts` and `span_content`, from the reader of a request to the block that is inserted."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec
from msgspec import Struct

from loopwatch_collector.model.facts import SpanFacts
from loopwatch_collector.model.span import Span
from loopwatch_collector.store.native import array_column, block, bytes_column, number_column, text_column
from loopwatch_collector.store.pieces import CutJson, PieceDictionary, cut_if_long

MAX_SHORTENED_TEXT, MAX_SHORTENED_LIST = 2000, 1000  # characters and items

_to_json = msgspec.json.Encoder().encode
_decode_facts = msgspec.json.Decoder(SpanFacts).decode


@dataclass
class EncodedSpans:
    """The spans of one request, as JSON. Whatever can go wrong with one request has done so by now."""

    facts: list[bytes]
    contents: list[CutJson | bytes]  # empty for spans that keep only their facts
    _decoded: list[SpanFacts] | None = field(default=None, compare=False)

    def __reduce__(self) -> tuple[Any, ...]:
        """Between processes the facts go as JSON alone, which is quicker to decode than a pickle of them."""
        return EncodedSpans, (self.facts, self.contents)

    @property
    def count(self) -> int:
        return len(self.facts)

    @property
    def size(self) -> int:
        """In bytes, with all that it repeats."""
        contents = [json if isinstance(json, bytes) else json.text for json in self.contents]
        return sum(map(len, self.facts)) + sum(map(len, contents))

    def read_facts(self) -> list[SpanFacts]:
        if self._decoded is None:
            self._decoded = list(map(_decode_facts, self.facts))
        return self._decoded

    def only(self, indexes: Sequence[int], with_content: bool) -> "EncodedSpans":
        contents = [self.contents[index] for index in indexes] if with_content else []
        return EncodedSpans([self.facts[index] for index in indexes], contents)

    def without_content(self) -> "EncodedSpans":
        return EncodedSpans(self.facts, [], list(self.read_facts()))


def encode(spans: Sequence[Span], facts: Sequence[SpanFacts]) -> EncodedSpans:
    return EncodedSpans(list(map(_to_json, facts)), list(map(cut_if_long, spans, map(_to_json, spans))), list(facts))


Stamp = Callable[[SpanFacts], int]  # gives a span's time received, in milliseconds
FactsRow = tuple[SpanFacts, bytes]  # with their JSON


class ContentRow(Struct, gc=False):
    """A span or a piece: see content_schema.py."""

    owner: SpanFacts
    span_id: str
    text: bytes
    dictionary: int
    number: int
    pieces: Sequence[int] = ()


def facts_rows(requests: Iterable[EncodedSpans]) -> list[FactsRow]:
    return [row for request in requests for row in zip(request.read_facts(), request.facts, strict=True)]


def content_rows(requests: Iterable[EncodedSpans], dictionary: PieceDictionary) -> list[ContentRow]:
    """A span comes after its pieces, so that it is whole even if only the first rows get stored."""
    rows = []
    for request in requests:
        for span, json in zip(request.read_facts(), request.contents, strict=False):
            if isinstance(json, bytes):
                # It has no use for a number, but a 0 would spoil the index of numbers.
                rows.append(ContentRow(span, span.span_id, json, 0, dictionary.last_number))
            else:
                numbers, new_pieces = dictionary.look_up(json)
                rows += [ContentRow(span, "", text, dictionary.id, number) for number, text in new_pieces]
                rows.append(ContentRow(span, span.span_id, json.head, dictionary.id, dictionary.next_number(), numbers))
    return rows


def facts_block(stamp: Stamp, rows: Sequence[FactsRow], imported: bool = False) -> bytes:
    spans = [span for span, _ in rows]
    return block(
        len(rows),
        number_column("received_ms", "UInt64", list(map(stamp, spans))),
        number_column("imported", "Bool", [imported] * len(rows)),
        text_column("trace_id", [span.trace_id for span in spans]),
        text_column("span_id", [span.span_id for span in spans]),
        text_column("service", [span.service for span in spans]),
        number_column("is_log", "Bool", [span.is_log for span in spans]),
        text_column("conversation", [span.conversation for span in spans]),
        bytes_column("facts", [json for _, json in rows]),
    )


def content_block(stamp: Stamp, rows: Sequence[ContentRow]) -> bytes:
    owners = [row.owner for row in rows]
    return block(
        len(rows),
        number_column("received_ms", "UInt64", list(map(stamp, owners))),
        text_column("trace_id", [owner.trace_id for owner in owners]),
        text_column("span_id", [row.span_id for row in rows]),
        text_column("service", [owner.service for owner in owners]),
        number_column("is_log", "Bool", [owner.is_log for owner in owners]),
        number_column("start_ns", "UInt64", [owner.start for owner in owners]),
        bytes_column("span", [row.text for row in rows]),
        number_column("dictionary", "UInt64", [row.dictionary for row in rows]),
        number_column("number", "UInt32", [row.number for row in rows]),
        array_column("pieces", "UInt32", [row.pieces for row in rows]),
    )


def shortened(row: FactsRow) -> FactsRow:
    """With long texts and lists cut."""
    span, json = row
    return span, _to_json(_shortened(msgspec.json.decode(json)))


def _shortened(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _shortened(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_shortened, value[:MAX_SHORTENED_LIST]))
    if isinstance(value, str) and len(value) > 2 * MAX_SHORTENED_TEXT:
        return f"{value[:MAX_SHORTENED_TEXT]}… (cut: the proxy in front of ClickHouse refused a span this large)"
    return value
