"""Gives Loopwatch's copy of a span its true parent, where that parent is hidden from the application.

To the application's exporters, a span that starts inside a hidden one has an outer parent or begins a new trace.
Loopwatch's copy goes under the hidden span, and the rest of such a new trace moves with it.
"""

import weakref
from collections import OrderedDict
from typing import Any

from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.trace import SpanContext

from loopwatch.sdk import private

MAX_MOVED_TRACES = 10_000  # a trace is remembered past its root's end, since a background task can outlive that

_parents: dict[int, tuple[int, int]] = {}  # by the id of an open span: the trace id and span id of its new parent
_traces: OrderedDict[int, int] = OrderedDict()  # from the application's trace id to Loopwatch's, oldest first


def move_under(span: Any, parent: Any) -> None:
    """Makes `parent` the parent of Loopwatch's copy. Call it when the span starts."""
    own, trace_id = span.get_span_context(), place_of(parent)[0]
    _parents[own.span_id] = trace_id, parent.get_span_context().span_id
    weakref.finalize(span, _parents.pop, own.span_id, None).atexit = False
    if span.parent is None:
        _traces[own.trace_id] = trace_id
        if len(_traces) > MAX_MOVED_TRACES:
            _traces.popitem(last=False)


def place_of(span: Any) -> tuple[int, int, int, int]:
    """The trace id, the parent's id, the start and the end of Loopwatch's copy."""
    trace_id, parent_id, start, end = private.place_of(span)
    return *(_parents.get(span.context.span_id) or (_traces.get(trace_id, trace_id), parent_id)), start, end


def placed(span: ReadableSpan) -> ReadableSpan:
    """Loopwatch's copy of a span that has just ended, or the span itself if it has not moved."""
    if not (_parents or _traces) or (place := place_of(span)) == private.place_of(span):
        return span
    trace_id, parent_id, _, _ = place
    own = SpanContext(trace_id, span.context.span_id, False, span.context.trace_flags, span.context.trace_state)
    return private.copy_with_ids(span, own, SpanContext(trace_id, parent_id, False) if parent_id else None)
