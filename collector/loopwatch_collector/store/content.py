"""Reads spans with their content, and puts together those that are stored in pieces."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec
from msgspec import Struct

from loopwatch_collector.model.span import Span
from loopwatch_collector.store.content_schema import IS_PIECE
from loopwatch_collector.store.database import DAY_MS, MAX_IDS, Database, chunks, number_array
from loopwatch_collector.store.pieces import AVERAGE_PIECE
from loopwatch_collector.store.span_tables import OF_TRACES, in_day

PORTION_BYTES = 4 * 2**20  # on its way out, a portion is in memory several times over
MAX_PIECES_IN_QUERY = 8000  # a server limits the size of a parameter
_SPANS_AND_THEIR_LOGS = """(is_log OR span_id IN {spans:Array(String)}) AND (span_id IN {spans:Array(String)}
    OR (is_log AND extract(span, '"parent_id":"([0-9a-f]+)"') IN {spans:Array(String)}))"""

_decode_span = msgspec.json.Decoder(Span).decode


class StoredSpan(Struct, frozen=True, gc=False):
    """When a span or log record was received, which may be more than once, and about how large it is."""

    trace_id: str
    span_id: str
    is_log: bool
    times_ms: list[int]
    size: int


class _SpanRow(Struct, frozen=True, gc=False):
    trace_id: str
    span_id: str
    received_ms: int
    dictionary: int
    pieces: list[int]
    hex_text: str  # a cut may fall inside a character


class ContentStore:
    """Reads `span_content`. A span that has expired or been erased is left out."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def of_traces(self, trace_ids: Iterable[str], span_ids: Sequence[str] | None = None) -> list[Span]:
        """In the order received. Given `span_ids`, only those spans and their log records."""
        where = OF_TRACES if span_ids is None else f"{OF_TRACES} AND {_SPANS_AND_THEIR_LOGS}"
        found = (self._spans(f"WHERE {where}", ids=ids, spans=list(span_ids or ())) for ids in chunks(trace_ids))
        return [span for spans in found for span in spans.values()]

    def list_of(self, trace_ids: Iterable[str]) -> list[StoredSpan]:
        """Each once, in the order received. Sorted here, so that the database never holds content to sort it."""
        sql = f"""SELECT trace_id, span_id, is_log, received_ms, length(span) + length(pieces) * {AVERAGE_PIECE} AS size
            FROM span_content WHERE {OF_TRACES} AND NOT {IS_PIECE}"""
        rows = [row for ids in chunks(trace_ids) for row in self._database.rows(sql, ids=ids)]
        spans: dict[tuple[str, str], StoredSpan] = {}
        for row in sorted(rows, key=lambda row: row["received_ms"]):
            ids = row["trace_id"], row["span_id"]
            spans.setdefault(ids, StoredSpan(*ids, row["is_log"], [], row["size"])).times_ms.append(row["received_ms"])
        return list(spans.values())

    def read(self, stored: Iterable[StoredSpan]) -> Iterator[list[Span]]:
        """In the order given, a bounded portion at a time."""
        where = """PREWHERE received_ms IN {times:Array(UInt64)} AND trace_id IN {traces:Array(String)}
            AND span_id IN {spans:Array(String)}"""
        for portion in _portions(stored):
            found = self._spans(
                where,
                times=list({time for span in portion for time in span.times_ms}),
                traces=list({span.trace_id for span in portion}),
                spans=[span.span_id for span in portion],
            )
            yield [found[ids] for span in portion if (ids := (span.trace_id, span.span_id)) in found]

    def _spans(self, where: str, **parameters: Any) -> dict[tuple[str, str], Span]:
        """The first whole copy of each, by its ids. A copy that lacks a piece was never confirmed to its sender."""
        sql = f"""SELECT trace_id, span_id, received_ms, dictionary, pieces, hex(span) AS hex_text
            FROM span_content {where} AND NOT {IS_PIECE}
            ORDER BY received_ms LIMIT 1 BY trace_id, span_id, dictionary"""
        rows = msgspec.convert(self._database.rows(sql, **parameters), list[_SpanRow])
        texts, spans = self._pieces(rows), {}
        for row in rows:
            pieces = texts[row.dictionary]
            if (row.trace_id, row.span_id) not in spans and all(map(pieces.__contains__, row.pieces)):
                json = b"".join([bytes.fromhex(row.hex_text), *map(pieces.__getitem__, row.pieces)])
                spans[row.trace_id, row.span_id] = _decode_span(json)
        return spans

    def _pieces(self, rows: Iterable[_SpanRow]) -> dict[int, dict[int, bytes]]:
        """The texts that these spans use, by dictionary and number."""
        wanted: dict[tuple[int, int], set[int]] = defaultdict(set)
        for row in rows:
            wanted[row.received_ms // DAY_MS, row.dictionary].update(row.pieces)
        texts: dict[int, dict[int, bytes]] = defaultdict(dict)
        for (day, dictionary), numbers in wanted.items():
            sql = f"""SELECT number, hex(span) AS hex_text FROM span_content
                PREWHERE {in_day(day)} AND dictionary = {dictionary:d} AND number IN {{numbers:Array(UInt32)}}"""
            for some in chunks(sorted(numbers), MAX_PIECES_IN_QUERY):
                for piece in self._database.rows(sql, numbers=number_array(some)):
                    texts[dictionary][piece["number"]] = bytes.fromhex(piece["hex_text"])
        return texts


def _portions(stored: Iterable[StoredSpan]) -> Iterator[list[StoredSpan]]:
    """A span that is larger than a portion makes one by itself."""
    portion: list[StoredSpan] = []
    size = 0
    for span in stored:
        if portion and (size + span.size > PORTION_BYTES or len(portion) == MAX_IDS):
            yield portion
            portion, size = [], 0
        portion.append(span)
        size += span.size
    if portion:
        yield portion
