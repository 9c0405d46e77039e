"""Finds which framework is calling a model client, so that a call which the framework traces is not traced twice."""

import sys
import traceback
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

import wrapt

from loopwatch.sdk import private
from loopwatch.sdk.guarded_runs import ExpectedCall, handed_back
from loopwatch.sdk.integrations.hidden_spans import module_of
from loopwatch.sdk.scopes import scope_methods
from loopwatch_collector.internal_errors import report_internal_error

# The model calls of these reach Loopwatch with no instrumentor.
SELF_TRACING = (
    "autogen_ext.models.",
    "strands.models.",
    "google.adk.models.",
    "agent_framework_openai",
    "agent_framework_anthropic",
)
# These make a request in a task of its own, whose stack doesn't show them: the class, its coroutine and its stream.
CALL_FROM_A_TASK = {
    "autogen_ext.models.openai": ("BaseOpenAIChatCompletionClient", "create", "create_stream"),
    "autogen_ext.models.anthropic": ("BaseAnthropicChatCompletionClient", "create", "create_stream"),
    "langchain_openai.chat_models.base": ("BaseChatOpenAI", "", "_astream"),
    "langchain_anthropic.chat_models": ("ChatAnthropic", "", "_astream"),
}

_call: ContextVar["_TaskModelCall | None"] = ContextVar("loopwatch_call_from_a_task", default=None)


def calling_modules() -> set[str]:
    call = _call.get()
    return {call.module if call else "", *(module_of(frame) for frame, _ in traceback.walk_stack(sys._getframe()))}


def calling_span() -> Any:
    """The span of the model call in progress, for instrumentors that don't make it the current span."""
    call = _call.get()
    return private.calling_span() or (call.span if call else None)


def watch_calls_from_tasks() -> None:
    for module in CALL_FROM_A_TASK:
        wrapt.register_post_import_hook(_watch, module)


def _watch(module: Any) -> None:
    try:
        kind, coroutine, stream = CALL_FROM_A_TASK[module.__name__]
        scope_methods(getattr(module, kind), lambda *_, **__: _TaskModelCall(module.__name__), coroutine, stream)
    except Exception:
        report_internal_error(f"tell the model calls of {module.__name__} from others")


class _TaskModelCall:
    """A scope that carries a framework's module and span into the task that makes its request."""

    def __init__(self, module: str) -> None:
        self.module, self.span = module, private.calling_span()
        self._expected: list[ExpectedCall] = []

    def __enter__(self) -> None:
        self._tokens = _call.set(self), handed_back.set(self._expected)

    def __exit__(self, *details: object) -> None:
        with suppress(ValueError):  # an abandoned coroutine is closed in another context
            _call.reset(self._tokens[0])
            handed_back.reset(self._tokens[1])

    def close(self, error: BaseException | None = None) -> None:
        pass
