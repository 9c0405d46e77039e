"""Stores and finds spans: their facts in one table, their content in another that expires sooner."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from operator import attrgetter

import msgspec

from loopwatch_collector.model.facts import SpanFacts
from loopwatch_collector.model.span import MAX_SPANS_IN_TRACE, NOTICE_SPAN_ID, Span
from loopwatch_collector.store.database import Database, chunks, halves, ms
from loopwatch_collector.store.erasures import ErasureLog
from loopwatch_collector.store.errors import InsertTooLarge
from loopwatch_collector.store.rows import Encoded

logger = logging.getLogger("loopwatch")
# The projection finds when a trace's spans arrived, and the table's order then finds the spans.
_OF_TRACES = """(received_ms, trace_id) IN (
    SELECT received_ms, trace_id FROM span_facts WHERE trace_id IN {ids:Array(String)})"""
_FACTS = """concat('{"received":', toString(received_ms), 'e-3,', substring(facts, 2))"""

_facts_decoder = msgspec.json.Decoder(SpanFacts)
_span_decoder = msgspec.json.Decoder(Span)


class SpanStore:
    def __init__(self, database: Database, erasures: ErasureLog) -> None:
        self._database, self.erasures = database, erasures
        self._beside = ThreadPoolExecutor(1, "loopwatch-content")
        self._inserts = 0
        # The engine is handed the facts of each insert, with its time in milliseconds, so that it need not read them.
        self.on_insert: Callable[[int, Sequence[Encoded]], None] | None = None

    @property
    def changes(self) -> int | None:
        """A number that grows with each insert, or None when other processes insert too."""
        return self._inserts if self._database.folder else None

    def insert(self, requests: Sequence[Encoded], now: float) -> None:
        with_content = [request for request in requests if request.content]
        content = self._beside.submit(self._insert, "span_content", with_content, now) if with_content else None
        try:
            self._insert("span_facts", requests, now)
            if listener := self.on_insert:
                listener(ms(now), requests)
        finally:
            self._inserts += 1
            if content:
                content.result()

    def announce_again(self, trace_ids: Sequence[str], now: float) -> None:
        """Has the engine judge these traces, by storing the facts of one span of each twice."""
        sql = f"""SELECT trace_id, span_id, is_log, service, conversation, facts FROM span_facts WHERE {_OF_TRACES}
            LIMIT 1 BY trace_id"""
        rows = self._database.rows(sql, ids=list(trace_ids))
        self._database.insert("span_facts", [row | {"received_ms": ms(now)} for row in rows])
        self._inserts += 1

    def traces_received_at(self, times_ms: Sequence[int]) -> dict[str, int]:
        sql = """SELECT trace_id, min(received_ms) AS at FROM span_facts WHERE received_ms IN {times:Array(UInt64)}
            GROUP BY trace_id ORDER BY at"""
        return {row["trace_id"]: row["at"] for row in self._database.rows(sql, times=list(times_ms))}

    def facts_of(self, trace_ids: Iterable[str], most: int = 2 * MAX_SPANS_IN_TRACE) -> list[SpanFacts]:
        """At most so many of each trace, with those that were sent twice."""
        sql = f"SELECT {_FACTS} FROM span_facts WHERE {_OF_TRACES} LIMIT {most:d} BY trace_id"
        return [span for ids in chunks(trace_ids) for span in self._database.documents(_facts_decoder, sql, ids=ids)]

    def facts_since(self, since: Mapping[str, float], most: int) -> list[SpanFacts]:
        """Of each trace, those that were received from its time on. Its earlier spans are not read."""
        sql = f"""SELECT {_FACTS} FROM span_facts
            WHERE received_ms >= arrayMin({{times:Array(UInt64)}}) AND trace_id IN {{ids:Array(String)}}
                AND received_ms >= transform(trace_id, {{ids:Array(String)}}, {{times:Array(UInt64)}}, toUInt64(0))
            LIMIT {most:d} BY trace_id"""
        return [
            span
            for ids in chunks(since)
            for span in self._database.documents(_facts_decoder, sql, ids=ids, times=[ms(since[each]) for each in ids])
        ]

    def content_of(self, trace_ids: Iterable[str], span_ids: Sequence[str] | None = None) -> list[Span]:
        """Given `span_ids`, only those spans and their log records."""
        chosen = """AND (is_log OR span_id IN {spans:Array(String)}) AND (span_id IN {spans:Array(String)}
            OR (is_log AND JSONExtractString(span, 'parent_id') IN {spans:Array(String)}))"""
        sql = f"""SELECT span FROM span_content WHERE {_OF_TRACES} {"" if span_ids is None else chosen}
            ORDER BY received_ms LIMIT 1 BY trace_id, span_id"""
        return [
            span
            for ids in chunks(trace_ids)
            for span in self._database.documents(_span_decoder, sql, ids=ids, spans=list(span_ids or ()))
        ]

    def count(self) -> int:
        sql = f"""SELECT count() FROM (
            SELECT 1 FROM span_facts WHERE NOT is_log AND span_id != '{NOTICE_SPAN_ID}'
            GROUP BY cityHash64(trace_id, span_id)
        ) SETTINGS max_bytes_before_external_group_by = 200000000"""
        return int(self._database.value(sql))

    def is_empty(self) -> bool:
        return not self._database.value("SELECT count() FROM span_facts")

    def close(self) -> None:
        self._beside.shutdown()

    def _insert(self, table: str, requests: Sequence[Encoded], now: float) -> None:
        """In smaller parts if a proxy limits the size of a request, as nginx does to 1 MB."""
        is_content, count = table == "span_content", sum(each.count for each in requests)
        columns = attrgetter("content" if is_content else "facts")
        pieces = [piece for each in requests for piece in (each.opening(ms(now)), columns(each))]
        try:
            self._database.insert_native(table, pieces, count)
        except InsertTooLarge as refusal:
            if len(requests) > 1:
                smaller = list(halves(requests))
            elif count > 1:
                smaller = [[requests[0].only(indexes, is_content)] for indexes in halves(range(count))]
            elif len(columns(shortened := requests[0].shortened())) < len(columns(requests[0])):
                logger.warning("A span is stored with its long texts and lists cut: %s", refusal)
                smaller = [[shortened]]
            elif is_content:
                logger.warning("A span is stored with no content: %s", refusal)
                smaller = []
            else:
                raise
            for part in smaller:
                self._insert(table, part, now)
