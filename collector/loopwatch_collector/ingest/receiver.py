"""What HTTP and gRPC share: admit a request, read it, store it and say what became of it."""

import hmac
import logging
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import NamedTuple

from cachetools import LRUCache, TTLCache
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceResponse
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from loopwatch_collector.identity.hashing import encoded
from loopwatch_collector.ingest.readers import WORTH_A_PROCESS, ReaderPool, RequestReader, Signal
from loopwatch_collector.ingest.screening import ScreenedRequest
from loopwatch_collector.ingest.writer import Writer
from loopwatch_collector.model.span import MAX_SPANS_IN_TRACE
from loopwatch_collector.otlp.batch import MAX_REQUEST_BYTES
from loopwatch_collector.redaction.masker import Redaction
from loopwatch_collector.store.errors import StoreError
from loopwatch_collector.store.rows import EncodedSpans

logger = logging.getLogger("loopwatch")
Response = ExportTraceServiceResponse | ExportLogsServiceResponse
MAX_BYTES_AT_ONCE = MAX_REQUEST_BYTES + MAX_REQUEST_BYTES // 2  # a request takes several times its size to read
COUNTED_TRACES = 20_000
LOG_INTERVAL, MAX_LOGGED_CAUSES = 60, 20  # each cause is logged once in that many seconds
ERASED = "these belong to a trace, conversation or service that was erased"
WITHOUT_CONTENT = "content was not stored, since it may repeat an erased part of its conversation"


class Overloaded(StoreError):
    """The requests in progress hold all the memory that they may."""


class Receipt(NamedTuple):
    """A request that has been read, and waits for its insert."""

    signal: Signal
    response: Response
    spans_by_trace: Counter[str]
    stored: Future[list[ScreenedRequest]] | None  # None if it has nothing to store
    place: int  # in that list


def has_token(authorization: str, token: str) -> bool:
    scheme, _, given = authorization.strip().partition(" ")
    return scheme.lower() == "bearer" and hmac.compare_digest(encoded(given.strip()), encoded(token))


class Receiver:
    """Takes OTLP requests from any thread, within limits on memory and on the size of a trace."""

    def __init__(self, writer: Writer, reader: RequestReader, token: str | None = None) -> None:
        self._writer, self._readers, self._token = writer, ReaderPool(reader), token
        self._full_traces: frozenset[str] = frozenset()
        self._lock = threading.Lock()
        self._bytes_held = 0
        self._spans_in: LRUCache[str, int] = LRUCache(COUNTED_TRACES)
        self._logged_causes: TTLCache[str, bool] = TTLCache(MAX_LOGGED_CAUSES, LOG_INTERVAL)
        self.counts: Counter[str] = Counter()

    @property
    def budgeted(self) -> tuple[str, ...]:
        return self._readers.reader.budgeted

    def apply(self, budgeted: tuple[str, ...], redaction: Redaction | None) -> None:
        self._readers.reader = replace(self._readers.reader, budgeted=budgeted, redaction=redaction)

    def admits(self, authorization: str) -> bool:
        return self._token is None or has_token(authorization, self._token)

    @contextmanager
    def holding(self) -> Iterator[Callable[[int], None]]:
        """Yields a function that claims memory for one request, and raises Overloaded when there is none."""
        claimed = 0

        def claim(size: int) -> None:
            nonlocal claimed
            with self._lock:
                if self._bytes_held + size > MAX_BYTES_AT_ONCE:
                    raise Overloaded("too many spans are waiting to be stored")
                self._bytes_held += size
                claimed += size

        try:
            yield claim
        except StoreError:
            self.counts["unavailable"] += 1
            raise
        finally:
            with self._lock:
                self._bytes_held -= claimed

    def receive(self, signal: Signal, body: bytes, is_json: bool) -> Receipt:
        """Reads a request, and hands its spans to the writer."""
        with self._writer.expecting() if len(body) >= WORTH_A_PROCESS else nullcontext():
            request = self._readers.read(signal, body, is_json, self._full_traces)
            if request.loss_notices:
                self._writer.submit(request.loss_notices)
            stored, place = self._writer.submit(request.rows) if request.rows.count else (None, 0)
        response = ExportTraceServiceResponse() if signal == "traces" else ExportLogsServiceResponse()
        if request.rejected:
            self._reject(response, request.rejected, request.first_problem)
        return Receipt(signal, response, request.spans_by_trace, stored, place)

    def read_imported(self, body: bytes) -> EncodedSpans:
        """Masks and reads the spans as it does all others, and stores nothing."""
        with self.holding() as claim:
            claim(len(body))
            return self._readers.read("imported", body, True, ()).rows

    def respond(self, receipt: Receipt) -> Response:
        """Waits until the spans are stored, or raises a StoreError."""
        if receipt.stored:
            screened = receipt.stored.result()[receipt.place]
            self._count(receipt.signal, receipt.spans_by_trace, screened.refused)
            if screened.refused:
                self._reject(receipt.response, screened.refused, ERASED)
            elif screened.without_content:  # with nothing rejected, OTLP takes the message as a warning
                self._reject(receipt.response, 0, WITHOUT_CONTENT)
        return receipt.response

    def note_refusal(self, cause: str) -> None:
        """Of a whole request. Most exporters drop it, and tell only their own log."""
        with self._lock:
            self.counts["refused"] += 1
        self._log("A request was refused", cause)

    def close(self) -> None:
        self._readers.close()

    def _log(self, what: str, cause: str) -> None:
        with self._lock:
            if cause in self._logged_causes or len(self._logged_causes) >= MAX_LOGGED_CAUSES:
                return
            self._logged_causes[cause] = True
        logger.warning("%s: %r", what, cause)

    def _reject(self, response: Response, count: int, cause: str) -> None:
        with self._lock:
            self.counts["rejected"] += count
        if count:
            self._log(f"{count:,} spans or log records were rejected", cause)
        if isinstance(response, ExportTraceServiceResponse):
            response.partial_success.rejected_spans += count
        else:
            response.partial_success.rejected_log_records += count
        earlier = response.partial_success.error_message
        response.partial_success.error_message = f"{earlier}; {cause}" if earlier else cause

    def _count(self, signal: Signal, sizes: Counter[str], refused: int) -> None:
        with self._lock:
            self.counts[signal] += sizes.total() - refused
            for trace_id, size in sizes.items():
                self._spans_in[trace_id] = total = self._spans_in.get(trace_id, 0) + size
                if total >= MAX_SPANS_IN_TRACE:
                    self._full_traces |= {trace_id}
