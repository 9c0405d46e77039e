"""Turns AutoGen's own events into model spans, so that it needs no instrumentor. The spans hold facts only."""

import logging
import sys
import time
import weakref
from collections import deque
from contextvars import ContextVar
from functools import cache
from types import FrameType
from typing import Any

from opentelemetry import trace
from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor

from loopwatch.sdk import private
from loopwatch.sdk.private import live_attributes
from loopwatch.sdk.spans import as_span
from loopwatch_collector.extract.dialects import recognise
from loopwatch_collector.extract.dialects.dialect import ModelContent
from loopwatch_collector.extract.messages import read_messages
from loopwatch_collector.extract.no_content import facts_attribute
from loopwatch_collector.extract.replies import highest_usage, read_reply, read_usage, tool_names, usage_of
from loopwatch_collector.extract.span_facts import content_of, model_facts
from loopwatch_collector.identity.hashing import Hasher
from loopwatch_collector.internal_errors import report_internal_error
from loopwatch_collector.model.facts import ContentFacts

LOGGER = "autogen_core.events"
MODEL_EVENTS = ("LLMCallEvent", "LLMStreamStartEvent", "LLMStreamEndEvent")
JUST_BEFORE = 2 * 10**9  # an instrumentor's span of the same call ended no longer ago than this

_stream: ContextVar[tuple[int, Any] | None] = ContextVar("loopwatch_stream", default=None)
_listeners: weakref.WeakValueDictionary[int, "AutoGenEvents"] = weakref.WeakValueDictionary()  # oldest first


@cache
def _listen() -> None:
    """Reads each event on its way into the logger. Its level, filters and handlers stay as they are, so the
    application's logs see exactly what they saw before."""
    logger = logging.getLogger(LOGGER)
    log = logger.info

    def info(event: object, *args: Any, stacklevel: int = 1, **options: Any) -> None:
        if type(event).__name__ in MODEL_EVENTS:
            try:
                # One call is one span, in the provider that traces its agent.
                tracing = [each for each in private.processors_of(trace.get_current_span()) if id(each) in _listeners]
                for each in (tracing or list(_listeners.values()))[-1:]:
                    _listeners[id(each)].read(type(event).__name__, getattr(event, "kwargs", {}), sys._getframe(1))
            except Exception:
                report_internal_error("read an AutoGen event")
        log(event, *args, stacklevel=stacklevel + 1, **options)

    logger.info = info  # type: ignore[method-assign, assignment]


class AutoGenEvents(SpanProcessor):
    def __init__(self, provider: trace.TracerProvider, hasher: Hasher) -> None:
        self._tracer, self._hasher = provider.get_tracer("loopwatch.autogen"), hasher
        self._recent: deque[ReadableSpan] = deque(maxlen=32)  # model spans of instrumentors
        _listeners[id(self)] = self
        _listen()

    def on_end(self, span: ReadableSpan) -> None:
        try:
            if "autogen_core" in sys.modules and (found := recognise(live_attributes(span))) and found[1] == "model":
                self._recent.append(span)
        except Exception:
            report_internal_error("read an ended span")

    def shutdown(self) -> None:
        _listeners.pop(id(self), None)

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        return True

    def read(self, kind: str, event: dict[str, Any], client_frame: FrameType) -> None:
        now = time.time_ns()
        if kind == "LLMStreamStartEvent":
            _stream.set((now, event.get("messages")))
            return
        began, messages = now, event.get("messages")
        if kind == "LLMStreamEndEvent":
            began, messages = _stream.get() or (now, None)
            _stream.set(None)
        reply = read_reply(event.get("response"))
        model, response_id, usage = private.autogen_stream_details(client_frame) if not reply.model else ("", "", None)
        response_id = reply.response_id or response_id
        duplicate, seen = self._traced_already(response_id, now)
        if duplicate and seen and seen.input and seen.output and seen.usage and not duplicate.dropped_attributes:
            return
        counted = usage_of(event.get("prompt_tokens"), event.get("completion_tokens"))
        content = ModelContent(
            reply.model or model,
            next((name for name in ("ollama", "llama_cpp") if name in client_frame.f_code.co_filename), ""),
            response_id,
            highest_usage([reply.usage, counted, read_usage(usage) if usage else None]),
            read_messages(messages),
            reply.output,
            tool_names(event.get("tools")),
        )
        # Under the instrumentor's span, the two count as one call whatever ids the provider gives.
        parent = (
            trace.set_span_in_context(trace.NonRecordingSpan(duplicate.context))
            if duplicate and duplicate.context
            else None
        )
        span = self._tracer.start_span(f"model call {content.model}".strip(), parent, start_time=began)
        if span.is_recording():
            # Past the SDK's length limit, which would cut the JSON.
            live_attributes(span).update(facts_attribute(ContentFacts(model=model_facts(self._hasher, [content])[0])))
        span.end(now)

    def _traced_already(self, response_id: str, now: int) -> tuple[ReadableSpan | None, ModelContent | None]:
        """An instrumentor's span of the call that just ended."""
        parent = trace.get_current_span().get_span_context().span_id
        for span in reversed(tuple(self._recent)):
            if (span.parent.span_id if span.parent else 0) == parent and now - (span.end_time or 0) < JUST_BEFORE:
                seen = content_of(as_span(span))
                if not isinstance(seen, ModelContent) or not span.status.is_ok:
                    continue
                if response_id in ("", seen.response_id or response_id) and span in self._recent:
                    self._recent.remove(span)
                    return span, seen
        return None, None
