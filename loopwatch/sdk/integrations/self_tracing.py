"""Frameworks whose model calls reach Loopwatch with no instrumentor. Their use of a client is not traced again."""

from contextlib import suppress
from contextvars import ContextVar
from typing import Any

from loopwatch.sdk.scopes import scope_methods
from loopwatch_collector.internal_errors import report_internal_error

MODEL_MODULES = (
    "autogen_ext.models.",
    "strands.models.",
    "google.adk.models.",
    "agent_framework_openai",
    "agent_framework_anthropic",
)
AUTOGEN_CLIENTS = {
    "autogen_ext.models.openai": "BaseOpenAIChatCompletionClient",
    "autogen_ext.models.anthropic": "BaseAnthropicChatCompletionClient",
}

# AutoGen makes each request in a task of its own, so the stack doesn't show who is calling.
in_autogen_call: ContextVar[bool] = ContextVar("loopwatch_in_autogen_call", default=False)


class _AutoGenCall:
    def __enter__(self) -> None:
        self._token = in_autogen_call.set(True)

    def __exit__(self, *details: object) -> None:
        with suppress(ValueError):  # an abandoned coroutine is closed in another context
            in_autogen_call.reset(self._token)

    def close(self, error: BaseException | None = None) -> None:
        pass


def mark_autogen_calls(module: Any) -> None:
    """For the module of one of AutoGen's own clients, which all log their calls. Another client may not."""
    try:
        client = getattr(module, AUTOGEN_CLIENTS[module.__name__])
        scope_methods(client, lambda _: _AutoGenCall(), "create", "create_stream")
    except Exception:
        report_internal_error("tell AutoGen's model calls from others")
