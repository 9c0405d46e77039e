"""The spans that wait for the server: in memory only, and bounded in bytes."""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache

from msgspec import Struct
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import ResourceSpans, ScopeSpans
from opentelemetry.sdk.trace import ReadableSpan

from loopwatch.sdk import private
from loopwatch.sdk.losses import LossLog
from loopwatch_collector.model.facts import Dropped

OVERHEAD = 120  # bytes that Python takes to hold one encoded span
BUFFER_FULL = "the spans that waited filled LOOPWATCH_BUFFER_MB"


class Encoded(Struct, frozen=True, gc=False):
    """One span as OTLP protobuf."""

    origin: bytes  # a ResourceSpans with its scope and no span, shared by the spans of a batch
    body: bytes
    has_content: bool
    notice: Dropped | None = None  # the losses that it tells of

    @property
    def size(self) -> int:
        return len(self.body) + OVERHEAD


def encode(spans: Sequence[ReadableSpan], has_content: bool) -> list[Encoded]:
    encoded = []
    for group in encode_spans(spans).resource_spans:
        for scoped in group.scope_spans:
            origin = _shared(
                ResourceSpans(resource=group.resource, scope_spans=[ScopeSpans(scope=scoped.scope)]).SerializeToString()
            )
            encoded += [Encoded(origin, span.SerializeToString(), has_content) for span in scoped.spans]
    return encoded


@lru_cache(maxsize=256)
def _shared(origin: bytes) -> bytes:
    """One copy serves all the spans that wait."""
    return origin


def request_of(spans: Iterable[Encoded]) -> bytes:
    request, scopes = ExportTraceServiceRequest(), {}
    for span in spans:
        if span.origin not in scopes:
            group = request.resource_spans.add()
            group.MergeFromString(span.origin)
            scopes[span.origin] = group.scope_spans[0]
        scopes[span.origin].spans.add().MergeFromString(span.body)
    return request.SerializeToString()


class Backlog:
    """Oldest first. Past the bound, the oldest spans give up their content, and only then are any dropped."""

    def __init__(self, most_bytes: int, strip: Callable[[Encoded], list[Encoded]]) -> None:
        self._most_bytes, self._strip = most_bytes, strip
        self.log = LossLog()
        self._facts: deque[Encoded] = deque()
        self._whole: deque[Encoded] = deque()
        self._lock = private.native_lock()
        self._lost_spans: Counter[bytes] = Counter()  # by origin
        self._lost_content: Counter[bytes] = Counter()
        self._notices = 0  # that wait
        self.size = 0  # with the spans that are taken and not yet settled
        self.added = self.settled = 0
        self.reserved = 0  # of the bound, for spans that are not yet encoded

    def add(self, spans: Iterable[Encoded]) -> None:
        for span in spans:
            with self._lock:
                (self._whole if span.has_content else self._facts).append(span)
                self.size, self.added = self.size + span.size, self.added + 1
                self._shrink()

    def count_loss(self, origin: bytes, cause: str, *, spans: int = 0, content: int = 0) -> None:
        with self._lock:
            self._lost_spans += Counter({origin: spans})
            self._lost_content += Counter({origin: content})
        self.log.add(cause, spans=spans, content=content)

    def take(self, most_bytes: int, most_spans: int) -> list[Encoded]:
        """At least one span, if any waits. The caller then settles them or puts them back."""
        taken: list[Encoded] = []
        with self._lock:
            while (queue := self._facts or self._whole) and len(taken) < most_spans:
                most_bytes -= queue[0].size
                if taken and most_bytes < 0:
                    break
                taken.append(queue.popleft())
        return taken

    def put_back(self, spans: Sequence[Encoded], last: bool = False) -> None:
        with self._lock:
            for span in spans if last else reversed(spans):
                queue = self._whole if span.has_content else self._facts
                (queue.append if last else queue.appendleft)(span)
            self._shrink()

    def settle(self, spans: Sequence[Encoded]) -> None:
        with self._lock:
            self.size -= sum(span.size for span in spans)
            notices = sum(span.notice is not None for span in spans)
            self.settled, self._notices = self.settled + len(spans) - notices, self._notices - notices

    def reduce(self, span: Encoded, cause: str) -> None:
        """A span that was taken comes back as its facts. One that has only those is dropped."""
        with self._lock:
            facts = self._strip(span) if span.has_content else []
            if span.notice:
                self._lost_spans[span.origin] += span.notice.spans
                self._lost_content[span.origin] += span.notice.content
            else:
                self.count_loss(span.origin, cause, spans=0 if facts else 1, content=1 if facts else 0)
            if facts:
                self._facts += facts
                self.size += sum(each.size for each in facts) - span.size
            else:
                self.settle([span])

    @property
    def has_losses(self) -> bool:
        """That the server has not heard of."""
        return bool(self._lost_spans or self._lost_content or self._notices)

    def report_losses(self, notice_of: Callable[[bytes, Dropped], Encoded]) -> None:
        with self._lock:
            for origin in self._lost_spans + self._lost_content:
                notice = notice_of(origin, Dropped(self._lost_spans[origin], self._lost_content[origin]))
                self._facts.appendleft(notice)
                self.size, self._notices = self.size + notice.size, self._notices + 1
            self._lost_spans.clear()
            self._lost_content.clear()

    def _shrink(self) -> None:
        while self.size + self.reserved > self._most_bytes and (queue := self._whole or self._facts):
            self.reduce(queue.popleft(), BUFFER_FULL)
