"""Holds an import's spans on disk, so that files of any size and order go out oldest first, and each span once."""

import json
import sqlite3
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import msgspec

from loopwatch.errors import UserError
from loopwatch_collector.model.span import MAX_SPANS_IN_TRACE, Span
from loopwatch_collector.otlp.batch import MAX_REQUEST_BYTES
from loopwatch_collector.otlp.span_list import MAX_TRACES_AT_ONCE

MAX_SPANS_AT_ONCE, MAX_BYTES_AT_ONCE = 4000, 8 * 2**20
MAX_PERIOD_AT_ONCE = 30 * 86_400 * 10**9  # ClickHouse refuses an insert into over 100 days
_encode = msgspec.json.Encoder().encode


class SpanBatch(NamedTuple):
    body: bytes
    spans: int


class TraceBatch(NamedTuple):
    trace_ids: list[str]
    spans: int


class Spool:
    def __init__(self) -> None:
        self._database = sqlite3.connect("")  # a temporary file with no name, which not even a kill leaves behind
        self._database.executescript(
            """PRAGMA journal_mode = OFF;
            CREATE TABLE spans (trace_id TEXT, span_id TEXT, time INTEGER, json BLOB);
            CREATE UNIQUE INDEX ids ON spans (trace_id, span_id);
            CREATE TABLE traces (time INT, trace_id TEXT, spans INT, size INT, PRIMARY KEY (time, trace_id));"""
        )

    def fill(self, spans: Iterable[Span]) -> int:
        """Returns how many distinct spans there are."""
        rows = ((span.trace_id, span.span_id, span.end or span.start or None, _as_json(span)) for span in spans)
        try:
            count = self._database.executemany("INSERT OR IGNORE INTO spans VALUES (?, ?, ?, ?)", rows).rowcount
            self._database.execute(
                "INSERT INTO traces SELECT min(time), trace_id, count(), sum(length(json)) FROM spans GROUP BY 2"
            )
        except sqlite3.OperationalError as error:
            raise UserError(f"can't write a temporary file ({error}); set TMPDIR to a folder with room") from None
        for (trace_id,) in self._database.execute("SELECT trace_id FROM traces WHERE spans > ?", [MAX_SPANS_IN_TRACE]):
            raise UserError(f"trace {trace_id} holds more than the limit of {MAX_SPANS_IN_TRACE:,} spans")
        return count

    def span_batches(self) -> Iterator[SpanBatch]:
        """A trace stays whole if it fits in one, since the server asks of each whether its agent sent it."""
        sql = """SELECT trace_id, traces.spans, size, json FROM traces CROSS JOIN spans USING (trace_id)
            ORDER BY traces.time, traces.trace_id"""
        batch: list[bytes] = []
        size, last_trace_id = 0, ""
        for trace_id, trace_spans, trace_size, text in self._database.execute(sql):
            more_spans, more_size = (1, len(text)) if trace_id == last_trace_id else (trace_spans, trace_size)
            last_trace_id = trace_id
            if batch and (size + more_size > MAX_BYTES_AT_ONCE or len(batch) + more_spans > MAX_SPANS_AT_ONCE):
                yield _joined(batch)
                batch, size = [], 0
            batch.append(text)
            size += len(text)
        if batch:
            yield _joined(batch)

    def trace_batches(self) -> Iterator[TraceBatch]:
        trace_ids: list[str] = []
        size = began = 0
        for time, trace_id, spans, _ in self._database.execute("SELECT * FROM traces ORDER BY time, trace_id"):
            is_full = size + spans > MAX_SPANS_AT_ONCE or len(trace_ids) == MAX_TRACES_AT_ONCE
            if trace_ids and (is_full or (time or 0) - began > MAX_PERIOD_AT_ONCE):
                yield TraceBatch(trace_ids, size)
                trace_ids, size = [], 0
            began = began if trace_ids else time or 0
            trace_ids.append(trace_id)
            size += spans
        if trace_ids:
            yield TraceBatch(trace_ids, size)

    def close(self) -> None:
        self._database.close()


def _joined(spans: list[bytes]) -> SpanBatch:
    return SpanBatch(b"[%b]" % b",".join(spans), len(spans))


def _as_json(span: Span) -> bytes:
    try:
        text = _encode(span)
    except UnicodeEncodeError:  # half of a surrogate pair, where a text was cut
        text = json.dumps(msgspec.to_builtins(span), ensure_ascii=False).encode(errors="replace")
    if len(text) + len("[]") > MAX_REQUEST_BYTES:
        raise UserError(f"a span of trace {span.trace_id} is over the limit of {MAX_REQUEST_BYTES // 2**20} MiB")
    return text
