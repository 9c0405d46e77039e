"""The OpenAI Agents SDK. Its own processors, and whether it traces at all, stay as the application set them."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from loopwatch.sdk import private
from loopwatch.sdk.integrations.hidden_spans import HiddenProvider, current_call_span, is_hidden
from loopwatch.sdk.integrations.integration import Integration, wrap_on_import
from loopwatch_collector.extract.values import dict_of
from loopwatch_collector.internal_errors import report_internal_error

PROCESSOR = "openinference.instrumentation.openai_agents._processor:OpenInferenceTracingProcessor"
_end_of_resumed: WeakKeyDictionary[Any, Callable[[], None]] = WeakKeyDictionary()


class OpenAIAgents(Integration):
    """The integration for the OpenAI Agents SDK, which adds a trace processor to it."""

    _provider: HiddenProvider | None = None  # while it is on
    _is_wrapped = False

    def is_library(self, module: Any) -> bool:
        """Many applications have a module of their own called `agents`."""
        return "set_trace_processors" in vars(module) and "RunConfig" in vars(module)

    def turn_on(self, provider: HiddenProvider, **options: Any) -> None:
        super().turn_on(provider, exclusive_processor=False)
        self._provider = provider
        if not self._is_wrapped:
            self._is_wrapped = True
            wrap_on_import("agents.tracing.provider:DefaultTraceProvider.set_processors", self._stay_registered)
            wrap_on_import("agents.tracing.traces:ReattachedTrace.start", self._start_resumed)
            wrap_on_import("agents.tracing.traces:ReattachedTrace.finish", self._finish_resumed)
            wrap_on_import("agents.tool_context:ToolContext.from_agent_context", _note_call_id)
            wrap_on_import(f"{PROCESSOR}.on_trace_start", _note_group)
            private.extend_openai_agents_chat_usage(_token_details)

    def turn_off(self) -> None:
        self._provider = None
        super().turn_off()

    def _stay_registered(self, set_processors: Any, _: Any, args: Any, kwargs: Any) -> None:
        """`set_trace_processors([])` is the usual way to stop the upload to OpenAI, and would stop Loopwatch too."""
        set_processors(*args, **kwargs)
        try:
            if provider := self._provider:
                self.turn_off()
                self.turn_on(provider)
        except Exception:
            report_internal_error("go on tracing OpenAI Agents")

    def _start_resumed(self, start: Any, resumed: Any, args: Any, kwargs: Any) -> None:
        """A run resumed from `RunState` announces no trace, and OpenInference drops the spans of an unknown one."""
        start(*args, **kwargs)
        try:
            if self._provider and (end := private.start_resumed_trace(self.load(), resumed)):
                _end_of_resumed[resumed] = end
        except Exception:
            report_internal_error("trace a resumed run of OpenAI Agents")

    def _finish_resumed(self, finish: Any, resumed: Any, args: Any, kwargs: Any) -> None:
        finish(*args, **kwargs)
        try:
            if end := _end_of_resumed.pop(resumed, None):
                end()
        except Exception:
            report_internal_error("end a resumed run of OpenAI Agents")


def _token_details(usage: Any) -> dict[str, int]:
    """OpenInference leaves these out for Chat Completions, so cached tokens would be priced in full."""
    of_input, of_output = (dict_of(dict_of(usage).get(f"{side}_tokens_details")) for side in ("input", "output"))
    counts = {
        "llm.token_count.prompt_details.cache_read": of_input.get("cached_tokens"),
        "llm.token_count.prompt_details.cache_write": of_input.get("cache_write_tokens"),
        "llm.token_count.completion_details.reasoning": of_output.get("reasoning_tokens"),
    }
    return {key: count for key, count in counts.items() if count is not None}


def _note_group(on_trace_start: Any, processor: Any, args: Any, kwargs: Any) -> None:
    """`group_id` is the SDK's name for a conversation, and OpenInference leaves it out."""
    on_trace_start(*args, **kwargs)
    try:
        started = (*args, *kwargs.values())[0]
        group, span = getattr(started, "group_id", None), private.openai_agents_root_span(processor, started)
        if group and span and is_hidden(span) and "session.id" not in private.live_attributes(span):
            span.set_attribute("session.id", str(group))
    except Exception:
        report_internal_error("note the group of a trace in OpenAI Agents")


def _note_call_id(make_context: Any, _: Any, args: Any, kwargs: Any) -> Any:
    """OpenInference leaves the id off a tool's span. Without it, a call that two workers resume looks like two."""
    tool_context = make_context(*args, **kwargs)
    try:
        if (span := current_call_span("tool")) and is_hidden(span) and "tool.id" not in private.live_attributes(span):
            span.set_attribute("tool.id", tool_context.tool_call_id)
    except Exception:
        report_internal_error("note the id of a tool call in OpenAI Agents")
    return tool_context


OPENAI_AGENTS = OpenAIAgents(
    "OpenAI Agents",
    "openai-agents",
    "agents",
    "openinference.instrumentation.openai_agents:OpenAIAgentsInstrumentor",
    ("agents.tracing.traces:TraceImpl.start",),  # not called while its tracing is off
    ("agents.models.", "agents.extensions.models."),
    traces_every_call=False,
)
