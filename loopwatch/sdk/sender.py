"""The way out of the agent's process. One thread encodes spans into the backlog, and another sends it."""

import logging
import os
import random
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue

from opentelemetry.proto.trace.v1.trace_pb2 import Span as SpanMessage
from opentelemetry.sdk.trace import ReadableSpan

from loopwatch.sdk import private
from loopwatch.sdk.backlog import Backlog, Encoded, request_of
from loopwatch.sdk.transport import Destination, OverGrpc, OverHttp, Verdict
from loopwatch_collector.extract.no_content import facts_attribute
from loopwatch_collector.internal_errors import report_internal_error
from loopwatch_collector.model.facts import ContentFacts, Dropped

logger = logging.getLogger("loopwatch")
MEBIBYTE = 2**20
REQUEST_BYTES, REQUEST_SPANS = 3 * MEBIBYTE, 2048  # a gRPC Collector takes 4 MiB
UNENCODED_BYTES = 8 * MEBIBYTE
SPAN_OBJECT_BYTES = 2000
PATIENCE = 2  # seconds that a flush waits with no span getting through
FIRST_PAUSE, LONGEST_PAUSE = 0.25, 5.0
Encode = Callable[[Sequence[ReadableSpan]], list[Encoded]]


class Sender:
    """`add` and `flush` hold no lock, since a signal handler may flush in the middle of either."""

    def __init__(
        self, to: Destination, strip: Callable[[Encoded], list[Encoded]], most_bytes: int, delay: float
    ) -> None:
        self._to, self._strip, self._most_bytes, self._delay = to, strip, most_bytes, delay
        self.reset()
        self._start()

    def reset(self) -> None:
        """In a forked child. What waits is the parent's to send, and its threads are gone."""
        self._unencoded: deque[tuple[ReadableSpan, Encode]] = deque()
        self._unencoded_bytes = 0
        self._backlog = Backlog(self._most_bytes, self._strip)
        self._rounds_begun = self._rounds_done = 0
        self._encode_now: SimpleQueue[None] = SimpleQueue()
        self._retry_now: SimpleQueue[None] = SimpleQueue()
        self._has_news = threading.Event()
        self._starting = threading.Lock()
        self._last_success = self._last_failure = self._gave_up = 0.0

    def add(self, span: ReadableSpan, encode: Encode) -> None:
        self._unencoded.append((span, encode))
        told = (private.live_attributes(span), *(event.attributes or {} for event in span.events))
        size = SPAN_OBJECT_BYTES + sum([len(v) for each in told for v in each.values() if type(v) is str])
        self._unencoded_bytes += size
        self._start()
        if self._unencoded_bytes > UNENCODED_BYTES:  # spans come faster than they are encoded
            self._await_encoding()

    def flush(self, timeout: float, is_final: bool = False) -> bool:
        """Waits only while spans get through, and at exit only once for a server that is down."""
        began = time.monotonic()
        if self._unencoded or self._rounds_done < self._rounds_begun:
            self._await_encoding()
        backlog, owed = self._backlog, self._backlog.added
        if self._retry_now.empty():
            self._retry_now.put(None)
        while backlog.settled < owed or (backlog.has_losses and self._last_failure < began):
            now = time.monotonic()
            if is_final and self._gave_up > max(self._last_success, now - PATIENCE):
                self._gave_up = now
                return False
            is_stuck = now > max(self._last_success, began) + PATIENCE and (is_final or self._last_failure > began)
            if is_stuck or now > began + timeout:
                if is_final:
                    self._gave_up = now
                    logger.warning("Loopwatch did not take the last %d spans", backlog.added - backlog.settled)
                return False
            time.sleep(0.005)
        return True

    def _await_encoding(self) -> None:
        begun, deadline = self._rounds_begun, time.monotonic() + PATIENCE
        self._encode_now.put(None)
        while self._rounds_done <= begun and time.monotonic() < deadline:
            time.sleep(0.001)

    def _start(self) -> None:
        if self._starting.acquire(blocking=False):
            threading.Thread(target=self._keep_encoding, name="loopwatch-encoder", daemon=True).start()
            threading.Thread(target=self._keep_sending, name="loopwatch-sender", daemon=True).start()

    def _keep_encoding(self) -> None:
        while True:
            _sleep(self._delay, self._encode_now)
            self._rounds_begun += 1
            self._unencoded_bytes = 0
            try:
                batches: dict[Encode, list[ReadableSpan]] = defaultdict(list)
                for _ in range(len(self._unencoded)):
                    span, encode = self._unencoded.popleft()
                    batches[encode].append(span)
                while batches:
                    encode, spans = batches.popitem()
                    self._backlog.add(encode(spans))
                    self._has_news.set()
            except Exception:
                report_internal_error("encode spans")
            self._rounds_done += 1

    def _keep_sending(self) -> None:
        private.keep_this_thread_untraced()
        transport: OverHttp | OverGrpc | None = None
        pause, most_spans = 0.0, REQUEST_SPANS
        while True:
            self._has_news.clear()
            if not pause:
                self._backlog.report_losses(_notice)
            if not (spans := self._backlog.take(min(REQUEST_BYTES, self._most_bytes // 4), most_spans)):
                pause = 0.0
                self._has_news.wait(LONGEST_PAUSE)
                continue
            try:
                transport = transport or (OverGrpc if self._to.is_grpc else OverHttp)(self._to)
                verdict, cause = transport.send(request_of(spans))
            except Exception as error:
                verdict, cause = Verdict.UNAVAILABLE, type(error).__name__
            if verdict is Verdict.TAKEN:
                self._backlog.settle(spans)
                self._last_success, pause, most_spans = time.monotonic(), 0.0, min(most_spans * 2, REQUEST_SPANS)
            elif verdict is Verdict.REFUSED and len(spans) > 1:
                self._backlog.put_back(spans)
                most_spans = len(spans) // 2
            elif verdict is Verdict.REFUSED:
                self._backlog.reduce(spans[0])
                pause = FIRST_PAUSE  # or a server that refuses all would be sent notice after notice
            else:
                if self._last_failure <= self._last_success:
                    logger.warning("Loopwatch can't send to %s (%s); spans wait in memory", self._to.server, cause)
                self._backlog.put_back(spans, last=verdict is Verdict.CRASHED)
                most_spans = max(1, len(spans) // 2) if verdict is Verdict.CRASHED else most_spans
                self._last_failure, pause = time.monotonic(), min(2 * pause or FIRST_PAUSE, LONGEST_PAUSE)
                _sleep(pause * random.SystemRandom().uniform(0.8, 1.2), self._retry_now)


def _sleep(seconds: float, bell: SimpleQueue[None]) -> None:
    with suppress(Empty):
        bell.get(timeout=seconds)


def _notice(origin: bytes, dropped: Dropped) -> Encoded:
    """A span that tells the server what it will never get."""
    now = time.time_ns()
    span = SpanMessage(trace_id=os.urandom(16), span_id=os.urandom(8), name="loopwatch dropped spans")
    span.start_time_unix_nano = span.end_time_unix_nano = now
    for key, text in facts_attribute(ContentFacts(dropped=dropped)).items():
        span.attributes.add(key=key).value.string_value = text
    return Encoded(origin, span.SerializeToString(), has_content=False, notice=dropped)
