"""Sends spans to the server in the background. One thread encodes them into the backlog, and another posts it."""

import logging
import os
import random
import sys
import time
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from opentelemetry.proto.trace.v1.trace_pb2 import Span as SpanMessage
from opentelemetry.sdk.trace import ReadableSpan

from loopwatch.sdk import native, private
from loopwatch.sdk.backlog import Backlog
from loopwatch.sdk.encoding import EncodedSpan, Origin, request_of
from loopwatch.sdk.spans import as_span, facts_only
from loopwatch.sdk.transport import Destination, GrpcTransport, HttpTransport, SendResponse, SendResult, session_class
from loopwatch_collector.extract.no_content import LOSS_NOTICE, facts_attribute
from loopwatch_collector.identity.hashing import Hasher
from loopwatch_collector.internal_errors import report_internal_error
from loopwatch_collector.model.facts import ContentFacts, Dropped

logger = logging.getLogger("loopwatch")
MEBIBYTE = 2**20
MAX_REQUEST_BYTES, MAX_REQUEST_SPANS = 3 * MEBIBYTE, 2048  # a gRPC Collector takes 4 MiB
MAX_BACKPRESSURE_WAIT = 0.1  # seconds that an ending span waits for the encoder to catch up
SPAN_OBJECT_BYTES = 2000
STALL_TIMEOUT = 2  # seconds that a flush waits with no span getting through
MIN_RETRY_DELAY, MAX_RETRY_DELAY = 0.25, 5.0
MAX_RETRY_AFTER = 60  # seconds; a proxy's maintenance page may ask for an hour
SMALL_SPAN_BYTES = 2**15  # its facts would take hardly less
ENCODER_BEHIND = "they ended faster than they could be encoded"
Encode = Callable[[Sequence[ReadableSpan]], list[EncodedSpan]]


class QueuedSpan(NamedTuple):
    """A span that waits to be encoded."""

    span: ReadableSpan
    encode: Encode
    size: int
    lost_its_content: bool = False


class Sender:
    """The queues and threads for one server.

    `add` and `flush` hold no lock, since a signal handler may flush in the middle of either.
    """

    def __init__(
        self,
        destination: Destination,
        strip: Callable[[EncodedSpan], list[EncodedSpan]],
        max_bytes: int,
        delay: float,
        on_progress: Callable[[], None],
    ) -> None:
        self._destination, self._strip, self._max_bytes, self._delay = destination, strip, max_bytes, delay
        self._on_progress, self._max_request_bytes = on_progress, min(MAX_REQUEST_BYTES, max_bytes // 4)
        # Encoded at a time, which takes several times as much for a moment. A chunk should fit in one request.
        self._chunk_bytes = min(MAX_REQUEST_BYTES * 3 // 4, max_bytes // 16)
        self.reset()
        self._start()

    def reset(self) -> None:
        """Starts with empty queues. A forked child calls it too: the parent sends what waits, and its threads are
        gone."""
        self._unencoded: deque[QueuedSpan] = deque()
        self._unencoded_bytes = 0
        self._backlog = Backlog(self._max_bytes, self._strip)
        self._rounds_begun = self._rounds_done = 0
        self._encode_now, self._send_now, self._retry_now = (native.Wakeup() for _ in range(3))
        self._unstarted = [self._encode_forever, self._send_forever]
        self._transport: HttpTransport | GrpcTransport | None = None
        self.last_success = self._last_failure = self._gave_up_at = self._not_before = 0.0

    @property
    def is_idle(self) -> bool:
        if self._unencoded or self._rounds_done < self._rounds_begun:
            return False
        return self._backlog.settled == self._backlog.added and not self._backlog.has_losses

    @property
    def is_failing(self) -> bool:
        return self._last_failure > self.last_success and not self.is_idle

    def add(self, span: ReadableSpan, encode: Encode) -> None:
        """Queues a span. If the encoder is behind, the caller is slowed a little. If the queue still fills half the
        buffer, a large span is reduced to its facts."""
        session_class()  # in this thread: a fork in the middle of another's import would hang the child
        self._start()
        deadline = time.monotonic() + MAX_BACKPRESSURE_WAIT
        while self._is_behind() and time.monotonic() < deadline:
            time.sleep(0.001)
        size = _size_of(span)
        if has_no_room := size > SMALL_SPAN_BYTES and self._unencoded_bytes > self._max_bytes // 2:
            span = facts_only(as_span(span), Hasher.from_environment(), None)
            size = _size_of(span)
        self._unencoded_bytes += size
        self._unencoded.append(QueuedSpan(span, encode, size, has_no_room))
        # Long prompts don't wait for the delay. The next ones then reuse their memory, and new pages cost much CPU.
        fills_chunk = self._unencoded_bytes - size < self._chunk_bytes <= self._unencoded_bytes
        if fills_chunk or self._is_behind():
            self._encode_now.set()

    def _is_behind(self) -> bool:
        return self._unencoded_bytes > self._max_bytes // 8

    def flush(self, timeout: float, is_final: bool = False) -> bool:
        """Waits for delivery, but only while spans get through. At exit, it waits only once for a server that is
        down."""
        is_done = self._await_delivery(timeout, is_final)
        self._backlog.log.write(is_final=is_final)
        return is_done

    def _await_delivery(self, timeout: float, is_final: bool) -> bool:
        began = time.monotonic()
        if self._unencoded or self._rounds_done < self._rounds_begun:
            self._await_encoding()
        backlog, target = self._backlog, self._backlog.added
        if is_final:
            self._not_before = min(self._not_before, began + STALL_TIMEOUT / 2)
        self._retry_now.set()
        while backlog.settled < target or (backlog.has_losses and self._last_failure < began):
            now = time.monotonic()
            if is_final and self._gave_up_at > max(self.last_success, now - STALL_TIMEOUT):
                self._gave_up_at = now
                return False
            is_refused = is_final or self._last_failure > began or self._not_before > now
            is_stuck = is_refused and now > max(self.last_success, began) + STALL_TIMEOUT
            if is_stuck or now > began + timeout:
                if is_final:
                    if waiting := backlog.added - backlog.settled:
                        logger.warning("Loopwatch did not take the last %d spans", waiting)
                    self._gave_up_at = now
                return False
            time.sleep(0.005)
        return True

    def _await_encoding(self) -> None:
        begun, deadline = self._rounds_begun, time.monotonic() + STALL_TIMEOUT
        self._encode_now.set()
        while self._rounds_done <= begun and time.monotonic() < deadline:
            time.sleep(0.001)

    def _start(self) -> None:
        with suppress(IndexError):  # another thread was quicker
            while self._unstarted:
                native.start_thread(self._unstarted.pop())

    def _encode_forever(self) -> None:
        while True:
            self._encode_now.wait(self._delay)
            self._rounds_begun += 1
            left = len(self._unencoded)
            while left:
                left -= self._encode_chunk(left)
                if not left or self._backlog.size >= self._max_request_bytes:
                    self._send_now.set()
            self._rounds_done += 1
            self._on_progress()

    def _encode_chunk(self, max_spans: int) -> int:
        batches: dict[tuple[Encode, bool], list[ReadableSpan]] = defaultdict(list)
        count = size = 0
        while count < max_spans and size < self._chunk_bytes:
            queued = self._unencoded.popleft()
            batches[queued.encode, queued.lost_its_content].append(queued.span)
            count, size = count + 1, size + queued.size
        self._unencoded_bytes -= size
        self._backlog.reserved = min(self._unencoded_bytes, self._max_bytes // 2)
        for (encode, lost_their_content), spans in batches.items():
            try:
                for span in encode(spans):
                    if lost_their_content:
                        span = EncodedSpan(span.origin, span.body, has_content=False)
                        self._backlog.count_loss(span.origin, ENCODER_BEHIND, content=1)
                    self._backlog.add([span])
            except Exception:
                report_internal_error("encode spans")
        return count

    def _send_forever(self) -> None:
        private.keep_this_thread_untraced()
        retry_delay, max_spans = 0.0, MAX_REQUEST_SPANS
        while True:
            self._backlog.log.write()
            if not retry_delay:
                self._backlog.report_losses(_notice)
            if not (spans := self._backlog.take(self._max_request_bytes, max_spans)):
                retry_delay = 0.0
                self._on_progress()
                self._send_now.wait(MAX_RETRY_DELAY)
                continue
            response = self._send(spans)
            # A receiver that refuses even an empty request is set up wrongly, and the spans are not at fault.
            if response.result is SendResult.REFUSED and self._send([]).result is SendResult.REFUSED:
                response = replace(response, result=SendResult.CRASHED)
            if response.result is SendResult.TAKEN:
                self._settle(spans, response)
                self.last_success, retry_delay, max_spans = time.monotonic(), 0.0, min(max_spans * 2, MAX_REQUEST_SPANS)
            elif response.result is SendResult.REFUSED and len(spans) > 1:
                self._backlog.put_back(spans)
                max_spans = len(spans) // 2
            elif response.result is SendResult.REFUSED:
                self._backlog.reduce(spans[0], f"{self._destination.server} refused them ({response.cause})")
                retry_delay = MIN_RETRY_DELAY  # or a server that refuses all would be sent notice after notice
            else:
                self._backlog.put_back(spans, last=response.result is SendResult.CRASHED)
                max_spans = max(1, len(spans) // 2) if response.result is SendResult.CRASHED else max_spans
                retry_delay = min(2 * retry_delay or MIN_RETRY_DELAY, MAX_RETRY_DELAY)
                self._back_off(response, retry_delay)

    def _send(self, spans: Sequence[EncodedSpan]) -> SendResponse:
        try:
            connect = GrpcTransport if self._destination.is_grpc else HttpTransport
            self._transport = self._transport or connect(self._destination)
            return self._transport.send(request_of(spans))
        except Exception as error:
            return SendResponse(SendResult.UNAVAILABLE, type(error).__name__)

    def _settle(self, spans: Sequence[EncodedSpan], response: SendResponse) -> None:
        """OTLP forbids sending again what was taken in part, and doesn't say which spans were rejected."""
        if response.rejected > 0 and (own := [span for span in spans if not span.notice]):
            rejected, cause = (
                min(response.rejected, len(own)),
                f"{self._destination.server} rejected them ({response.cause})",
            )
            if response.is_from_loopwatch:  # it has counted them itself
                self._backlog.log.add(cause, spans=rejected)
            else:
                self._backlog.count_loss(own[0].origin, cause, spans=rejected)
        self._backlog.settle(spans)

    def _back_off(self, response: SendResponse, retry_delay: float) -> None:
        """Sleeps before a retry. A flush ends the sleep, but only the last flush at exit shortens a Retry-After."""
        if self._last_failure <= self.last_success:
            logger.warning(
                "Loopwatch can't send to %s (%s); spans wait in memory", self._destination.server, response.cause
            )
        self._last_failure = time.monotonic()
        self._not_before = self._last_failure + min(response.retry_after, MAX_RETRY_AFTER)
        self._retry_now.wait(retry_delay * random.SystemRandom().uniform(0.8, 1.2))
        while (left := self._not_before - time.monotonic()) > 0:
            self._retry_now.wait(left)


def _size_of(span: ReadableSpan) -> int:
    """Roughly the bytes of memory that a span keeps alive."""
    parts: tuple[Any, ...] = (*span.events, *span.links)
    attributes = [private.live_attributes(span), *(part.attributes for part in parts)]
    return SPAN_OBJECT_BYTES + _size_of_values([span.name, span.status.description, *attributes])


def _size_of_values(values: Any) -> int:
    size = 0
    for value in values:
        size += sys.getsizeof(value)
        if type(value) in (str, int):
            continue
        if isinstance(value, Mapping):
            size += _size_of_values(value.values())
        elif isinstance(value, list | tuple):
            size += _size_of_values(value)
    return size


def _notice(origin: Origin, dropped: Dropped) -> EncodedSpan:
    """A span that reports lost spans and content to the server."""
    now = time.time_ns()
    span = SpanMessage(trace_id=os.urandom(16), span_id=os.urandom(8), name=LOSS_NOTICE)
    span.start_time_unix_nano = span.end_time_unix_nano = now
    for key, text in facts_attribute(ContentFacts(dropped=dropped)).items():
        span.attributes.add(key=key).value.string_value = text
    return EncodedSpan(origin, span.SerializeToString(), has_content=False, notice=dropped)
