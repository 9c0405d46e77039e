"""The encoded spans that wait to be sent. They are kept in memory only, up to a limit in bytes."""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence

from loopwatch.sdk import native
from loopwatch.sdk.encoding import EncodedSpan, Origin
from loopwatch.sdk.losses import LossLog
from loopwatch_collector.model.facts import Dropped

BUFFER_FULL = "the spans that waited filled LOOPWATCH_BUFFER_MB"


class Backlog:
    """A queue of encoded spans, oldest first.

    When it is full, the oldest spans are reduced to their facts. Spans are dropped only when none has content left.
    """

    def __init__(self, max_bytes: int, strip: Callable[[EncodedSpan], list[EncodedSpan]]) -> None:
        self._max_bytes, self._strip = max_bytes, strip
        self.log = LossLog()
        self._facts_only: deque[EncodedSpan] = deque()
        self._with_content: deque[EncodedSpan] = deque()
        self._lock = native.new_lock()
        self._lost_spans: Counter[Origin] = Counter()  # by origin
        self._lost_content: Counter[Origin] = Counter()
        self._notices = 0  # loss notices in the queue
        self.size = 0  # with the spans that are taken and not yet settled
        self.added = self.settled = 0
        self.reserved = 0  # bytes of the limit that are kept for spans not yet encoded

    def add(self, spans: Iterable[EncodedSpan]) -> None:
        for span in spans:
            with self._lock:
                (self._with_content if span.has_content else self._facts_only).append(span)
                self.size, self.added = self.size + span.size, self.added + 1
                self._shrink()

    def count_loss(self, origin: Origin, cause: str, *, spans: int = 0, content: int = 0) -> None:
        with self._lock:
            self._lost_spans += Counter({origin: spans})
            self._lost_content += Counter({origin: content})
        self.log.add(cause, spans=spans, content=content)

    def take(self, max_bytes: int, max_spans: int) -> list[EncodedSpan]:
        """Removes a batch, of at least one span if any waits. The caller must then `settle` it or `put_back`."""
        taken: list[EncodedSpan] = []
        with self._lock:
            while (queue := self._facts_only or self._with_content) and len(taken) < max_spans:
                max_bytes -= queue[0].size
                if taken and max_bytes < 0:
                    break
                taken.append(queue.popleft())
        return taken

    def put_back(self, spans: Sequence[EncodedSpan], last: bool = False) -> None:
        with self._lock:
            for span in spans if last else reversed(spans):
                queue = self._with_content if span.has_content else self._facts_only
                (queue.append if last else queue.appendleft)(span)
            self._shrink()

    def settle(self, spans: Sequence[EncodedSpan]) -> None:
        with self._lock:
            self.size -= sum(span.size for span in spans)
            notices = sum(span.notice is not None for span in spans)
            self.settled, self._notices = self.settled + len(spans) - notices, self._notices - notices

    def reduce(self, span: EncodedSpan, cause: str) -> None:
        """Puts a taken span back as its facts, or drops it if it has only facts already."""
        with self._lock:
            facts = self._strip(span) if span.has_content else []
            if span.notice:
                self._lost_spans[span.origin] += span.notice.spans
                self._lost_content[span.origin] += span.notice.content
            else:
                self.count_loss(span.origin, cause, spans=0 if facts else 1, content=1 if facts else 0)
            if facts:
                self._facts_only += facts
                self.size += sum(stripped.size for stripped in facts) - span.size
            else:
                self.settle([span])

    @property
    def has_losses(self) -> bool:
        """Whether there are losses that the server has not been told of."""
        return bool(self._lost_spans or self._lost_content or self._notices)

    def report_losses(self, notice_of: Callable[[Origin, Dropped], EncodedSpan]) -> None:
        with self._lock:
            for origin in self._lost_spans + self._lost_content:
                notice = notice_of(origin, Dropped(self._lost_spans[origin], self._lost_content[origin]))
                self._facts_only.appendleft(notice)
                self.size, self._notices = self.size + notice.size, self._notices + 1
            self._lost_spans.clear()
            self._lost_content.clear()

    def _shrink(self) -> None:
        while self.size + self.reserved > self._max_bytes and (queue := self._with_content or self._facts_only):
            self.reduce(queue.popleft(), BUFFER_FULL)
