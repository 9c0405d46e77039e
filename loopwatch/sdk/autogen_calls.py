"""Tracks a call of an AutoGen model client from its start. AutoGen logs an event only when a call has succeeded."""

import time
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

from opentelemetry import trace

from loopwatch.sdk import open_calls, private
from loopwatch.sdk.export import exports_of
from loopwatch_collector.internal_errors import report_internal_error

current_call: ContextVar["ClientCall | None"] = ContextVar("loopwatch_model_call", default=None)
OnFailure = Callable[["ClientCall", Exception], None]


class ClientCall:
    """A model call in progress. It keeps what AutoGen's final event lacks: the start time, and a stream's prompt."""

    def __init__(
        self, on_failure: OnFailure | None = None, client: Any = None, messages: Any = (), /, *_: Any, **options: Any
    ) -> None:
        self.began = 0
        self.client = client
        self.logged_messages: Any = None
        self._on_failure, self._messages = on_failure, options.get("messages", messages)
        self._has_begun = self._is_reported = False
        self._open: open_calls.OpenSpan | None = None

    def __enter__(self) -> None:
        self.began = self.began or time.time_ns()
        if not self._has_begun:
            self._has_begun = True
            try:
                self._begin()
            except Exception:
                report_internal_error("note that an AutoGen model call has started")
        self._tokens = current_call.set(self), open_calls.enclosing.set(self._open)

    def __exit__(self, *details: object) -> None:
        with suppress(ValueError):  # an abandoned coroutine is closed in another context
            current_call.reset(self._tokens[0])
            open_calls.enclosing.reset(self._tokens[1])

    def close(self, error: BaseException | None = None) -> None:
        try:
            # The guard stops a run before any request is made.
            is_failure = not self._is_reported and not type(error).__module__.startswith("loopwatch.")
            if isinstance(error, Exception) and is_failure and self._on_failure:
                self._on_failure(self, error)
            self.finish()
        except Exception:
            report_internal_error("trace a failed AutoGen model call")

    def finish(self) -> None:
        self.began, self.logged_messages, self._messages, self._is_reported = 0, None, (), True
        if self._open:
            open_calls.call_ended(self._open)

    def prompt(self) -> Any:
        """The request's messages, in the form in which the OpenAI client logs them."""
        return self.logged_messages or [logged for message in self._messages for logged in _as_logged(message)]

    def _begin(self) -> None:
        if wrapper := current_call.get():  # such as a cache; the inner client reports the request
            wrapper._is_reported = True
        parent = trace.get_current_span()
        for export in exports_of(parent)[-1:]:
            description = open_calls.CallDescription("model", private.autogen_model_name(self.client))
            self._open = open_calls.call_started(parent, export, description)


def _as_logged(message: Any) -> list[dict[str, Any]]:
    kind, content = message.type, message.content
    if kind == "FunctionExecutionResultMessage":
        return [{"role": "tool", "tool_call_id": result.call_id, "content": result.content} for result in content]
    if kind == "AssistantMessage" and not isinstance(content, str):
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in content
        ]
        return [{"role": "assistant", "content": message.thought, "tool_calls": calls}]
    if not isinstance(content, str):
        content = [{"type": "text", "text": part} for part in content if isinstance(part, str)]
    if kind == "UserMessage":
        return [{"role": "user", "name": message.source, "content": content}]
    return [{"role": "assistant" if kind == "AssistantMessage" else "system", "content": content}]
