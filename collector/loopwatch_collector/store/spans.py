"""Stores and finds spans: their facts in one table, their content in another that expires sooner."""

import logging
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

import msgspec

from loopwatch_collector.model.facts import SpanFacts
from loopwatch_collector.model.span import MAX_SPANS_IN_TRACE, NOTICE_SPAN_ID, Span
from loopwatch_collector.store.content import ContentStore
from loopwatch_collector.store.content_deletions import count_deletions
from loopwatch_collector.store.database import DAY_MS, Database, chunks, halves, ms
from loopwatch_collector.store.erasures import ErasureLog
from loopwatch_collector.store.errors import InsertTooLarge
from loopwatch_collector.store.pieces import PieceDictionary
from loopwatch_collector.store.rows import (
    EncodedSpans,
    Stamp,
    content_block,
    content_rows,
    facts_block,
    facts_rows,
    shortened,
)
from loopwatch_collector.store.span_tables import OF_TRACES

R = TypeVar("R")
logger = logging.getLogger("loopwatch")
ROWS_IN_BLOCK = 256  # so that the columns of one block are built within the CPU's cache
_FACTS = """concat('{"received":', toString(received_ms), 'e-3,', if(imported, '"imported":true,', ''),
    substring(facts, 2))"""

_facts_decoder = msgspec.json.Decoder(SpanFacts)


class SpanStore:
    """Inserts into `span_facts` and `span_content`, and reads them by trace."""

    def __init__(self, database: Database, erasures: ErasureLog) -> None:
        self._database, self.erasures = database, erasures
        self._content_thread = ThreadPoolExecutor(1, "loopwatch-content")
        self._inserts = 0
        # The engine is handed the facts of each insert, with its time in milliseconds, so that it need not read them.
        self.on_insert: Callable[[int, Sequence[EncodedSpans]], None] | None = None

    @property
    def changes(self) -> int | None:
        """A number that grows with each insert, or None when other processes insert too."""
        return self._inserts if self._database.folder else None

    def insert(self, requests: Sequence[EncodedSpans], now: float, dictionary: PieceDictionary | None = None) -> None:
        """Text that an earlier insert with this dictionary stored is not stored again."""
        facts, received_ms = facts_rows(requests), ms(now)

        def stamp(span: SpanFacts) -> int:
            return received_ms

        day, dictionary = received_ms // DAY_MS, dictionary or PieceDictionary()
        content = self._content_thread.submit(self._insert_content, requests, stamp, day, dictionary)
        try:
            self._insert_rows("span_facts", partial(facts_block, stamp), facts, shortened)
            if listener := self.on_insert:
                listener(received_ms, [request.without_content() for request in requests])
        finally:
            self._inserts += 1
            content.result()

    def insert_imported(
        self, facts: EncodedSpans, contents: EncodedSpans, stamp: Stamp, day: int, dictionary: PieceDictionary
    ) -> None:
        """Stores spans of one day in the past, of which the engine is not told."""
        self._insert_rows("span_facts", partial(facts_block, stamp, imported=True), facts_rows([facts]), shortened)
        self._insert_content([contents], stamp, day, dictionary)

    def announce_again(self, trace_ids: Sequence[str], now: float) -> None:
        """Has the engine judge these traces, by storing the facts of one span of each twice."""
        sql = f"""SELECT trace_id, span_id, is_log, service, conversation, facts FROM span_facts WHERE {OF_TRACES}
            LIMIT 1 BY trace_id"""
        rows = self._database.rows(sql, ids=list(trace_ids))
        self._database.insert("span_facts", [row | {"received_ms": ms(now)} for row in rows])
        self._inserts += 1

    def facts_of(self, trace_ids: Iterable[str], limit: int = 2 * MAX_SPANS_IN_TRACE) -> list[SpanFacts]:
        """Up to `limit` for each trace. A span that was sent twice is there twice."""
        sql = f"SELECT {_FACTS} FROM span_facts WHERE {OF_TRACES} LIMIT {limit:d} BY trace_id"
        return [span for ids in chunks(trace_ids) for span in self._database.documents(_facts_decoder, sql, ids=ids)]

    def facts_received_at(self, times_ms: Sequence[int]) -> list[SpanFacts]:
        sql = f"SELECT {_FACTS} FROM span_facts WHERE received_ms IN {{times:Array(UInt64)}} AND NOT imported"
        return self._database.documents(_facts_decoder, sql, times=list(times_ms))

    def content_of(self, trace_ids: Iterable[str], span_ids: Sequence[str] | None = None) -> list[Span]:
        """Given `span_ids`, only those spans and their log records."""
        return ContentStore(self._database).of_traces(trace_ids, span_ids)

    def count(self) -> int:
        sql = f"""SELECT count() FROM (
            SELECT 1 FROM span_facts WHERE NOT is_log AND span_id != '{NOTICE_SPAN_ID}'
            GROUP BY cityHash64(trace_id, span_id)
        ) SETTINGS max_bytes_before_external_group_by = 200000000"""
        return int(self._database.value(sql))

    def is_empty(self) -> bool:
        return not self._database.value("SELECT count() FROM span_facts")

    def close(self) -> None:
        self._content_thread.shutdown()

    def _insert_content(
        self, requests: Sequence[EncodedSpans], stamp: Stamp, day: int, dictionary: PieceDictionary
    ) -> None:
        """A deletion that began meanwhile may take pieces that these spans use, so then they are stored again."""
        to_block = partial(content_block, stamp)
        if all(isinstance(json, bytes) for request in requests for json in request.contents):
            self._insert_rows("span_content", to_block, content_rows(requests, dictionary))
            return
        state = day, count_deletions(self._database, day)
        try:
            while True:
                if dictionary.valid_for != state:
                    dictionary.clear(valid_for=state)
                self._insert_rows("span_content", to_block, content_rows(requests, dictionary))
                if (state := (day, count_deletions(self._database, day))) == dictionary.valid_for:
                    return
        except BaseException:
            dictionary.clear()  # it has numbered pieces that may not be stored
            raise

    def _insert_rows(
        self,
        table: str,
        to_block: Callable[[Sequence[R]], bytes],
        rows: Sequence[R],
        shorten: Callable[[R], R] | None = None,
    ) -> None:
        """In smaller parts if a proxy limits the size of a request, as nginx does to 1 MB."""
        try:
            if rows:
                self._database.insert_native(table, list(map(to_block, chunks(rows, ROWS_IN_BLOCK))), len(rows))
        except InsertTooLarge as refusal:
            if len(rows) > 1:
                for half in halves(rows):
                    self._insert_rows(table, to_block, half, shorten)
            elif shorten:
                logger.warning("A span is stored with the long texts and lists of its facts cut: %s", refusal)
                self._insert_rows(table, to_block, [shorten(rows[0])])
            else:
                raise
