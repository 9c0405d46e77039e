"""Spans that the application can't see.

An instrumentor makes its span the current one. The application's spans would then get a parent that its exporters
never receive, its logs and `traceparent` headers would name that parent, and what it sets on "the current span" would
be lost. So `get_current_span()` gives a hidden span only to the instrumentor that made it, and gives everyone else the
span that was current before. `nesting.py` gives Loopwatch's copies of their spans the true parent.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, NamedTuple

from opentelemetry import trace
from opentelemetry.context import Context

from loopwatch.sdk import private
from loopwatch.sdk.integrations.outlets import current_outlet
from loopwatch_collector.extract.dialects import recognise
from loopwatch_collector.extract.dialects.dialect import Kind
from loopwatch_collector.internal_errors import report_internal_error

MARK = "loopwatch_hidden"  # an attribute of the span object, since instrumentors wrap it in proxies


class _HiddenMark(NamedTuple):
    """What is attached to a hidden span."""

    owner: str  # the instrumentor's package
    visible: trace.Span  # what the application sees in its place
    muted_under: trace.Span | None  # for a span that isn't recorded, the parent that its children take


class HiddenProvider(trace.TracerProvider):
    """The tracer provider that Loopwatch gives an instrumentor. While `is_muted()`, its spans are not recorded."""

    def __init__(self, owner: str, is_muted: Callable[[], bool]) -> None:
        self.owner, self.is_muted = owner, is_muted

    def get_tracer(self, name: str, version: str | None = None, *_: Any, **__: Any) -> trace.Tracer:  # type: ignore[override]
        return _HiddenTracer(self, name, version)


class _HiddenTracer(trace.Tracer):
    """A tracer whose spans are hidden from the application."""

    def __init__(self, provider: HiddenProvider, name: str, version: str | None) -> None:
        self._provider, self._scope = provider, (name, version)

    def start_span(self, name: str, context: Context | None = None, *args: Any, **options: Any) -> trace.Span:
        parent, span = innermost_span(context), None
        try:
            if not self._provider.is_muted() and (outlet := current_outlet()):
                running = private.langchain_running_span()  # it is never the current span
                if hides_behind(running, parent.get_span_context().span_id) and running.is_recording():
                    parent = running
                context = trace.set_span_in_context(trace.NonRecordingSpan(parent.get_span_context()), context)
                span = outlet.tracer(*self._scope).start_span(name, context, *args, **options)
        except Exception:
            report_internal_error("start a span")
        hidden = _HiddenMark(self._provider.owner, trace.get_current_span(), None if span else parent)
        span = span or trace.NonRecordingSpan(parent.get_span_context())
        setattr(span, MARK, hidden)
        return span

    @contextmanager
    def start_as_current_span(  # type: ignore[override]
        self, *args: Any, end_on_exit: bool = True, **options: Any
    ) -> Iterator[trace.Span]:
        on_error = {name: options[name] for name in ("record_exception", "set_status_on_exception") if name in options}
        with trace.use_span(self.start_span(*args, **options), end_on_exit, **on_error) as span:
            yield span


def is_hidden(span: trace.Span) -> bool:
    return isinstance(getattr(span, MARK, None), _HiddenMark)


def innermost_span(context: Context | None = None) -> trace.Span:
    """The current span, hidden or not."""
    span = private.span_in(context)
    hidden = getattr(span, MARK, None)
    return hidden.muted_under if isinstance(hidden, _HiddenMark) and hidden.muted_under else span


def current_call_span(kind: Kind) -> trace.Span | None:
    """The innermost span, if it is a call of this kind."""
    span = innermost_span()
    found = recognise(private.live_attributes(span)) if hasattr(span, "attributes") else None
    return span if found and found[1] == kind else None


def hides_behind(span: Any, visible_id: int) -> bool:
    """Whether the span is hidden and recorded, and the application sees the one with that id in its place."""
    if not is_hidden(span) or not hasattr(span, "start_time"):
        return False
    return bool(getattr(span, MARK).visible.get_span_context().span_id == visible_id)


@functools.cache
def can_hide_spans() -> bool:
    return private.filter_current_span(_as_seen_by)


def _as_seen_by(span: Any, caller: FrameType) -> Any:
    hidden = getattr(span, MARK, None)
    if not isinstance(hidden, _HiddenMark) or module_of(caller).startswith((hidden.owner, "loopwatch.guard")):
        return span
    return hidden.visible


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
