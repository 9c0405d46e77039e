"""Reads all the content of a run, a bounded portion at a time."""

from collections.abc import Iterable, Iterator

import msgspec
from msgspec import Struct

from loopwatch_collector.model.span import Span
from loopwatch_collector.store.database import MAX_IDS, Database, chunks

PORTION_BYTES = 4 * 2**20  # on its way out, a portion is in memory several times over

_decoder = msgspec.json.Decoder(Span)


class StoredSpan(Struct, frozen=True, gc=False):
    """Where the first copy of a span or log record is, and how large it is."""

    trace_id: str
    span_id: str
    is_log: bool
    received_ms: int
    size: int


class ContentStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def list_of(self, trace_ids: Iterable[str]) -> list[StoredSpan]:
        """Each once, in the order received. Sorted here, so that the database never holds content to sort it."""
        sql = """SELECT trace_id, span_id, is_log, received_ms, length(span) AS size
            FROM span_content WHERE (received_ms, trace_id) IN (
                SELECT received_ms, trace_id FROM span_facts WHERE trace_id IN {ids:Array(String)})"""
        rows = [row for ids in chunks(trace_ids) for row in self._database.rows(sql, ids=ids)]
        first: dict[tuple[str, str], StoredSpan] = {}
        for each in sorted(msgspec.convert(rows, list[StoredSpan]), key=lambda each: each.received_ms):
            first.setdefault((each.trace_id, each.span_id), each)
        return list(first.values())

    def read(self, stored: Iterable[StoredSpan]) -> Iterator[list[Span]]:
        """In the order given. A span that has expired or been erased since is left out."""
        sql = """SELECT span FROM span_content
            PREWHERE received_ms IN {times:Array(UInt64)} AND trace_id IN {traces:Array(String)}
                AND span_id IN {spans:Array(String)}
            ORDER BY received_ms LIMIT 1 BY trace_id, span_id"""
        for portion in _portions(stored):
            times, traces = list({each.received_ms for each in portion}), list({each.trace_id for each in portion})
            span_ids = [each.span_id for each in portion]
            spans = self._database.documents(_decoder, sql, times=times, traces=traces, spans=span_ids)
            found = {(span.trace_id, span.span_id): span for span in spans}
            yield [span for each in portion if (span := found.get((each.trace_id, each.span_id)))]


def _portions(stored: Iterable[StoredSpan]) -> Iterator[list[StoredSpan]]:
    """A span that is larger than a portion makes one by itself."""
    portion: list[StoredSpan] = []
    size = 0
    for each in stored:
        if portion and (size + each.size > PORTION_BYTES or len(portion) == MAX_IDS):
            yield portion
            portion, size = [], 0
        portion.append(each)
        size += each.size
    if portion:
        yield portion
