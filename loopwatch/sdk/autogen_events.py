"""Turns AutoGen's own events into model spans, so that it needs no instrumentor.

The spans hold facts only. Their content, and that of AutoGen's tool spans, is added to Loopwatch's copy alone.
"""

import logging
import sys
import time
import weakref
from collections import deque
from collections.abc import Callable
from functools import cache, partial
from types import FrameType, ModuleType
from typing import Any

import wrapt
from msgspec.structs import replace
from opentelemetry import trace
from opentelemetry.sdk.trace import ReadableSpan, Span, SpanProcessor

from loopwatch.sdk import autogen_runs, private
from loopwatch.sdk.autogen_calls import ClientCall, current_call
from loopwatch.sdk.content_attributes import error_attributes, model_attributes, tool_attributes
from loopwatch.sdk.export import exports_of, warn_once
from loopwatch.sdk.private import live_attributes
from loopwatch.sdk.scopes import scope_methods
from loopwatch.sdk.spans import as_span
from loopwatch_collector.extract.dialects import recognise
from loopwatch_collector.extract.dialects.dialect import ModelContent
from loopwatch_collector.extract.messages import read_messages
from loopwatch_collector.extract.no_content import facts_attribute
from loopwatch_collector.extract.outcomes import is_permanent
from loopwatch_collector.extract.replies import (
    definitions_of,
    highest_usage,
    read_reply,
    read_usage,
    tool_names,
    usage_of,
)
from loopwatch_collector.extract.span_facts import content_of, model_facts
from loopwatch_collector.identity.hashing import Hasher
from loopwatch_collector.internal_errors import report_internal_error
from loopwatch_collector.model.facts import ContentFacts, ModelCall

LOGGER = "autogen_core.events"
MODEL_EVENTS = ("LLMCallEvent", "LLMStreamStartEvent", "LLMStreamEndEvent")
NO_CONTENT = "Loopwatch alerts on AutoGen, but its pages get no prompts, arguments or results"
MAX_DUPLICATE_AGE_NS = 2 * 10**9  # an instrumentor's span of the same call has ended within this time

_listeners: weakref.WeakValueDictionary[int, "AutoGenEvents"] = weakref.WeakValueDictionary()  # oldest first


def _listener() -> "AutoGenEvents | None":
    """The listener of the provider that traces the current agent, or else the newest, so that a call gets one span."""
    tracing = [
        processor for processor in private.processors_of(trace.get_current_span()) if id(processor) in _listeners
    ]
    return next((_listeners[id(processor)] for processor in reversed(tracing or list(_listeners.values()))), None)


def _on_failure(call: ClientCall, error: Exception) -> None:
    if listener := _listener():
        listener.read_failure(call, error)


def _watch_clients(module: Any) -> None:
    scope_methods(module.ChatCompletionClient, partial(ClientCall, _on_failure), "create", "create_stream")


@cache
def _watch_classes() -> None:
    """Patches each AutoGen module when the application imports it."""

    def safely(watch: Callable[[Any], None], module: ModuleType) -> None:
        try:
            watch(module)
        except Exception:
            report_internal_error(f"trace {module.__name__}")

    for module, watch in (
        ("autogen_core", autogen_runs.watch_runtime),
        ("autogen_core.models", _watch_clients),
        ("autogen_agentchat.agents", autogen_runs.watch_agents),
        ("autogen_agentchat.teams", autogen_runs.watch_teams),
    ):
        wrapt.register_post_import_hook(partial(safely, watch), module)


@cache
def _listen() -> None:
    """Reads each event on its way into the logger. Its level, filters and handlers stay as they are, so the
    application's logs see exactly what they saw before."""
    logger = logging.getLogger(LOGGER)
    log = logger.info

    def info(event: object, *args: Any, stacklevel: int = 1, **options: Any) -> None:
        if type(event).__name__ in MODEL_EVENTS:
            try:
                if listener := _listener():
                    listener.read(type(event).__name__, getattr(event, "kwargs", {}), sys._getframe(1))
            except Exception:
                report_internal_error("read an AutoGen event")
        log(event, *args, stacklevel=stacklevel + 1, **options)

    logger.info = info  # type: ignore[method-assign, assignment]


class AutoGenEvents(SpanProcessor):
    """A span processor that makes model spans from AutoGen's events, and adds content to its tool spans."""

    def __init__(self, provider: trace.TracerProvider, hasher: Hasher) -> None:
        self._tracer, self._hasher = provider.get_tracer(autogen_runs.SCOPE), hasher
        self._recent: deque[ReadableSpan] = deque(maxlen=32)  # model spans of instrumentors
        _listeners[id(self)] = self
        autogen_runs.tracers[self] = self._tracer
        _listen()
        _watch_classes()

    def _on_ending(self, span: Span) -> None:
        try:
            attributes = live_attributes(span)
            if attributes.get("gen_ai.system") == "autogen" and "gen_ai.tool.name" in attributes:
                _capture(span, partial(_ending_tool_content, attributes["gen_ai.tool.name"], not span.status.is_ok))
        except Exception:
            report_internal_error("read an AutoGen tool call")

    def on_end(self, span: ReadableSpan) -> None:
        try:
            if "autogen_core" in sys.modules and (found := recognise(live_attributes(span))) and found[1] == "model":
                self._recent.append(span)
        except Exception:
            report_internal_error("read an ended span")

    def shutdown(self) -> None:
        _listeners.pop(id(self), None)
        autogen_runs.tracers.pop(self, None)

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        return True

    def read(self, kind: str, event: dict[str, Any], client_frame: FrameType) -> None:
        now, call = time.time_ns(), current_call.get() or ClientCall()
        if kind == "LLMStreamStartEvent":
            call.began, call.logged_messages = call.began or now, event.get("messages")
            current_call.set(call)  # for a client that is no ChatCompletionClient
            return
        began, messages = call.began or now, event.get("messages", call.logged_messages)
        call.finish()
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
            definitions=definitions_of(event.get("tools")),
        )
        self._trace(content, began, now, duplicate, has_prompt=bool(seen and seen.input))

    def read_failure(self, call: ClientCall, error: Exception) -> None:
        now = time.time_ns()
        duplicate, seen = self._traced_already("", now, failed_since=call.began)
        if not (seen and seen.input):
            content = ModelContent(private.autogen_model_name(call.client), input=read_messages(call.prompt()))
            self._trace(content, call.began, now, duplicate, error=error)

    def _trace(
        self,
        content: ModelContent,
        began: int,
        now: int,
        duplicate: ReadableSpan | None,
        has_prompt: bool = False,
        error: Exception | None = None,
    ) -> None:
        # Under the instrumentor's span, the two count as one call whatever ids the provider gives.
        parent = (
            trace.set_span_in_context(trace.NonRecordingSpan(duplicate.context))
            if duplicate and duplicate.context
            else None
        )
        began = max(began, duplicate.start_time or 0) if duplicate else began
        span = self._tracer.start_span(f"model call {content.model}".strip(), parent, start_time=began)
        if span.is_recording():
            # Set directly, since the SDK's length limit would cut the JSON.
            live_attributes(span).update(facts_attribute(ContentFacts(model=self._facts(content, error))))
            _capture(span, lambda: model_attributes(content) | (error_attributes(error) if error else {}))
            if error:  # only its type: every exporter sees this span, and a message may quote the conversation
                span.set_attribute("error.type", type(error).__name__)
                span.set_status(trace.StatusCode.ERROR)
            for export in exports_of(span):
                if export.wants_content and export.why_no_content and not has_prompt:
                    warn_once(f"{NO_CONTENT}: {export.why_no_content}")
        span.end(now)

    def _facts(self, content: ModelContent, error: Exception | None) -> ModelCall:
        [facts] = model_facts(self._hasher, [content])
        return replace(facts, refused=is_permanent(f"{type(error).__name__} {error}")) if error else facts

    def _traced_already(
        self, response_id: str, now: int, failed_since: int = 0
    ) -> tuple[ReadableSpan | None, ModelContent | None]:
        """Finds an instrumentor's span of the call that just ended. For a failed call, pass its start time."""
        parent = trace.get_current_span().get_span_context().span_id
        for span in reversed(tuple(self._recent)):
            if (span.parent.span_id if span.parent else 0) == parent and now - (
                span.end_time or 0
            ) < MAX_DUPLICATE_AGE_NS:
                seen = content_of(as_span(span))
                ended_alike = span.status.is_ok != bool(failed_since) and (span.start_time or 0) >= failed_since
                if not isinstance(seen, ModelContent) or not ended_alike:
                    continue
                if response_id in ("", seen.response_id or response_id) and span in self._recent:
                    self._recent.remove(span)
                    return span, seen
        return None, None


def _capture(span: Any, read_content: Callable[[], dict[str, str]]) -> None:
    try:
        for export in exports_of(span):
            export.capture(span, read_content)
    except Exception:  # the span still leaves with its facts
        report_internal_error("capture an AutoGen call's content")


def _ending_tool_content(name: str, has_failed: bool) -> dict[str, str]:
    call = private.autogen_ending_tool_call(name, has_failed)
    return tool_attributes(*call) if call else {}
