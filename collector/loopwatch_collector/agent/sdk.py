"""The OpenTelemetry SDK's private parts that Loopwatch relies on. They are the same in 1.45 and 1.46."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor

from loopwatch_collector.span import Event, Span

SDK_ATTRIBUTE_LIMIT = 128
ATTRIBUTE_LIMIT = 10_000  # OpenInference takes seven attributes a turn
LIMIT_VARIABLES = ("OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT", "OTEL_ATTRIBUTE_COUNT_LIMIT")


def live_attributes(span: Any) -> dict[str, Any]:
    """The span's own dict. It is ten times as quick to read as the public view, and on 1.45 the only way to write
    to a span that is ending."""
    attributes: dict[str, Any] | None = getattr(span._attributes, "_dict", span._attributes)
    return {} if attributes is None else attributes


def place_of(span: Any) -> tuple[int, int, int, int]:
    """The trace id, the parent's id, the start and the end."""
    parent = span._parent
    return span._context.trace_id, parent.span_id if parent else 0, span._start_time or 0, span._end_time or 0


def as_span(span: ReadableSpan) -> Span:
    """As the server would read it, without the ids and the resource."""
    return Span(
        "",
        "",
        name=span.name,
        attributes=live_attributes(span).copy(),
        status=span.status.status_code.value,
        status_message=span.status.description or "",
        events=tuple(Event(event.name, event.timestamp, dict(event.attributes or {})) for event in span.events),
        dropped_attributes=span.dropped_attributes,
    )


def processors_of(provider: Any) -> tuple[SpanProcessor, ...]:
    return tuple(getattr(getattr(provider, "_active_span_processor", None), "_span_processors", ()))


def lift_attribute_limit(provider: Any) -> None:
    """The default limit drops a model span's calls and tokens from about turn 15, just when an agent loops."""
    limits = getattr(provider, "_span_limits", None)
    was_chosen = any(os.environ.get(name) for name in LIMIT_VARIABLES)
    if limits and limits.max_span_attributes == SDK_ATTRIBUTE_LIMIT and not was_chosen:
        limits.max_span_attributes = ATTRIBUTE_LIMIT


def log_processors_of(provider: Any) -> tuple[Any, ...]:
    return tuple(getattr(getattr(provider, "_multi_log_record_processor", None), "_log_record_processors", ()))


def server_of(exporter: Any) -> str:
    return server_at(str(getattr(exporter, "_endpoint", "")))


def server_at(endpoint: str) -> str:
    """Without the scheme and the signal's path, and with one spelling for loopback."""
    address = re.sub(r"^https?://|/v1/(?:traces|logs)/?$|/$", "", endpoint.lower())
    return re.sub(r"^(?:127\.0\.0\.1|\[::1\]|0\.0\.0\.0)(?=[:/]|$)", "localhost", address)


def exporters_sending_to(processors: Iterable[Any], server: str) -> Iterator[tuple[Any, str]]:
    """What holds each such exporter, and under which attribute."""
    for processor in processors:
        holder = getattr(processor, "_batch_processor", processor)
        for attribute in ("_exporter", "span_exporter") if server else ():
            if server_of(vars(holder).get(attribute)) == server:
                yield holder, attribute


def hurry(batcher: Any, delay: float) -> None:
    if hasattr(batcher, "_schedule_delay"):
        batcher._schedule_delay = min(batcher._schedule_delay, delay)
        batcher._worker_awaken.set()


def drain(batcher: Any, keep_waiting: Callable[[], bool]) -> bool:
    """The SDK's own shutdown, with a wait that the caller can extend. False when it was already shut down."""
    if batcher._shutdown:
        return False
    batcher._shutdown = True
    batcher._worker_awaken.set()
    while batcher._worker_thread.is_alive() and keep_waiting():
        batcher._worker_thread.join(0.05)
    batcher._shutdown_timeout_exceeded = True
    return True
