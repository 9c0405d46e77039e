"""The OpenTelemetry SDK's private parts that Loopwatch relies on. They are the same in 1.45 and 1.46."""

import os
from collections.abc import Callable, Iterator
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


def batchers_sending_to(provider: Any, exporter: Any) -> Iterator[Any]:
    """The provider's batch processors whose exporter has the same endpoint."""
    for processor in processors_of(provider):
        batcher = getattr(processor, "_batch_processor", None)
        if batcher and getattr(batcher._exporter, "_endpoint", None) == exporter._endpoint:
            yield batcher


def hurry(batcher: Any, delay: float) -> None:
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
