"""What HTTP and gRPC share: admit a request, read it, store it and say what became of it."""

import hmac
import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Literal

from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceResponse
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from loopwatch_collector.hashing import Hasher, encoded
from loopwatch_collector.no_content import without_content
from loopwatch_collector.otlp import from_json, from_protobuf
from loopwatch_collector.otlp.batch import LARGEST_REQUEST, MOST_SPANS_IN_TRACE, BadRecord, Batch
from loopwatch_collector.reading import read_facts
from loopwatch_collector.store.errors import StoreError
from loopwatch_collector.store.spans import encode
from loopwatch_collector.store.writer import Writer

Signal = Literal["traces", "logs"]
Response = ExportTraceServiceResponse | ExportLogsServiceResponse
READERS: dict[tuple[Signal, bool], Callable[[bytes], Batch]] = {
    ("traces", False): from_protobuf.read_traces,
    ("traces", True): from_json.read_traces,
    ("logs", False): from_protobuf.read_logs,
    ("logs", True): from_json.read_logs,
}
MOST_BYTES_AT_ONCE = LARGEST_REQUEST + LARGEST_REQUEST // 2  # a request takes several times its size to read
COUNTED_TRACES = 20_000


class Overloaded(StoreError):
    pass


def has_token(authorization: str, token: str) -> bool:
    scheme, _, given = authorization.strip().partition(" ")
    return scheme.lower() == "bearer" and hmac.compare_digest(encoded(given.strip()), encoded(token))


class Receiver:
    def __init__(self, writer: Writer, hasher: Hasher, keep_content: bool = True, token: str | None = None) -> None:
        self._writer, self._hasher, self._keep_content, self._token = writer, hasher, keep_content, token
        self._lock = threading.Lock()
        self._bytes_held = 0
        self._spans_in: OrderedDict[str, int] = OrderedDict()
        self.counts: Counter[str] = Counter()

    def admits(self, authorization: str) -> bool:
        return self._token is None or has_token(authorization, self._token)

    @contextmanager
    def holding(self) -> Iterator[Callable[[int], None]]:
        """Yields a function that claims memory for one request, and raises Overloaded when there is none."""
        claimed = 0

        def claim(size: int) -> None:
            nonlocal claimed
            with self._lock:
                if self._bytes_held + size > MOST_BYTES_AT_ONCE:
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

    def receive(self, signal: Signal, body: bytes, is_json: bool) -> tuple[Response, Future[None] | None]:
        """The response holds only once the future has succeeded."""
        batch = READERS[signal, is_json](body)
        sizes = self._refuse_endless_traces(batch)
        stored = None
        if batch.spans:
            facts = read_facts(self._hasher, batch.spans)
            spans = batch.spans if self._keep_content else list(map(without_content, batch.spans, facts))
            stored = self._writer.submit(encode(spans, facts))
            stored.add_done_callback(lambda done: None if done.exception() else self._count(signal, sizes))
        self.counts["rejected"] += batch.rejected
        response = ExportTraceServiceResponse() if signal == "traces" else ExportLogsServiceResponse()
        if batch.rejected:
            field = "rejected_spans" if signal == "traces" else "rejected_log_records"
            setattr(response.partial_success, field, batch.rejected)
            response.partial_success.error_message = batch.first_problem
        return response, stored

    def _refuse_endless_traces(self, batch: Batch) -> Counter[str]:
        sizes = Counter([span.trace_id for span in batch.spans])
        full = {trace_id for trace_id in sizes if self._spans_in.get(trace_id, 0) >= MOST_SPANS_IN_TRACE}
        if full:
            batch.spans = [span for span in batch.spans if span.trace_id not in full]
            batch.reject(BadRecord(f"a trace may hold at most {MOST_SPANS_IN_TRACE:,} spans and log records"))
            batch.rejected += sum(sizes.pop(trace_id) for trace_id in full) - 1
        return sizes

    def _count(self, signal: Signal, sizes: Counter[str]) -> None:
        self.counts[signal] += sizes.total()
        for trace_id, size in sizes.items():
            self._spans_in[trace_id] = self._spans_in.get(trace_id, 0) + size
            self._spans_in.move_to_end(trace_id)
        while len(self._spans_in) > COUNTED_TRACES:
            self._spans_in.popitem(last=False)
