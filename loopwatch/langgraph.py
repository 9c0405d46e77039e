"""The guard for LangGraph: as middleware for `create_agent`, or around the nodes of a graph of your own."""

import functools
import inspect
import uuid
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar, cast

from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langgraph.prebuilt import ToolNode
from langgraph.prebuilt.tool_node import ToolCallRequest
from langgraph.types import Command

from loopwatch.guard.attempt import Attempt
from loopwatch.guard.guard import Guard, RunStopped
from loopwatch.guard.runs import Guards

__all__ = ["GraphGuard"]
F = TypeVar("F", bound=Callable[..., Any])


class GraphGuard:
    """One serves any number of runs at once. A run is the messages since the latest human one."""

    def __init__(self, guard: Guard | None = None, messages_key: str = "messages") -> None:
        self._guards, self._messages_key = Guards(guard), messages_key

    def middleware(self) -> Any:
        """For `create_agent(model, tools, middleware=[GraphGuard().middleware()])`."""
        from langchain.agents.middleware import AgentMiddleware

        graph = self

        class LoopwatchGuard(AgentMiddleware):
            def wrap_model_call(self, request: Any, handler: Any) -> Any:
                return graph._final_answer(request.state) or graph._count(request.state, handler(request))

            async def awrap_model_call(self, request: Any, handler: Any) -> Any:
                return graph._final_answer(request.state) or graph._count(request.state, await handler(request))

            def wrap_tool_call(self, request: Any, handler: Any) -> Any:
                return graph._run_tool(request, handler)

            async def awrap_tool_call(self, request: Any, handler: Any) -> Any:
                return await graph._run_tool_async(request, handler)

        return LoopwatchGuard()

    def tool_node(self, tools: Sequence[Any], **options: Any) -> ToolNode:
        hooks: dict[str, Any] = {"wrap_tool_call": self._run_tool, "awrap_tool_call": self._run_tool_async}
        return ToolNode(tools, messages_key=self._messages_key, **hooks, **options)

    def model_node(self, node: F) -> F:
        """Wraps the node that calls the model. Once the run is stopped, it answers with the reason instead."""

        def guarded(state: Any, *args: Any, **kwargs: Any) -> Any:
            if final := self._final_answer(state):
                return {self._messages_key: [final]}
            return self._count(state, node(state, *args, **kwargs))

        async def guarded_async(state: Any, *args: Any, **kwargs: Any) -> Any:
            if final := self._final_answer(state):
                return {self._messages_key: [final]}
            return self._count(state, await node(state, *args, **kwargs))

        return cast(F, functools.wraps(node)(guarded_async if inspect.iscoroutinefunction(node) else guarded))

    def _messages(self, holder: Any) -> list[Any]:
        if isinstance(holder, list):
            return holder
        found = (
            holder.get(self._messages_key) if isinstance(holder, dict) else getattr(holder, self._messages_key, None)
        )
        return found if isinstance(found, list) else [found] if found else []

    def _guard(self, state: Any) -> Guard:
        messages = self._messages(state)
        task = next((message for message in reversed(messages) if isinstance(message, HumanMessage)), None)
        task = task or next(iter(messages), None)
        if task is not None and getattr(task, "id", "") is None:
            task.id = str(uuid.uuid4())  # as `add_messages` would have
        return self._guards.of(getattr(task, "id", None) or id(task))

    def _final_answer(self, state: Any) -> AIMessage | None:
        try:
            self._guard(state).before_model_call()
        except RunStopped as reason:
            return AIMessage(str(reason))
        return None

    def _count(self, state: Any, response: Any) -> Any:
        update = response.update if isinstance(response, Command) else response
        produced = getattr(response, "result", None) or self._messages(update)
        for message in [each for each in produced if isinstance(each, AIMessage)][-1:]:
            usage: Any = message.usage_metadata or {}
            cache = usage.get("input_token_details", {})
            self._guard(state).record_usage(
                message.response_metadata.get("model_name") or message.response_metadata.get("model", ""),
                usage.get("input_tokens", 0),
                usage.get("output_tokens", 0),
                cache.get("cache_read", 0),
                cache.get("cache_creation", 0),
            )
        return response

    def _attempt(self, request: ToolCallRequest) -> Attempt:
        call = request.tool_call
        return self._guard(request.state).attempt(call["name"], call["args"], call["id"])

    def _run_tool(self, request: ToolCallRequest, run: Callable[[ToolCallRequest], Any]) -> Any:
        with self._attempt(request) as attempt:
            return _finish(attempt, run(request)) if attempt.may_run else _answer(attempt, request)

    async def _run_tool_async(self, request: ToolCallRequest, run: Callable[[ToolCallRequest], Awaitable[Any]]) -> Any:
        async with self._attempt(request) as attempt:
            return _finish(attempt, await run(request)) if attempt.may_run else _answer(attempt, request)


def _finish(attempt: Attempt, result: Any) -> Any:
    """A tool returns a message, or a command whose update holds one."""
    update = getattr(result, "update", None)
    inside = update.get("messages", ()) if isinstance(update, dict) else ()
    message = next((each for each in (result, *inside) if isinstance(each, ToolMessage)), None)
    attempt.finish(message.content if message else str(result), failed=bool(message and message.status == "error"))
    return result


def _answer(attempt: Attempt, request: ToolCallRequest) -> ToolMessage:
    call = request.tool_call
    content = attempt.answer if isinstance(attempt.answer, list) else attempt.text
    return ToolMessage(
        content, tool_call_id=call["id"], name=call["name"], status="error" if attempt.refused else "success"
    )
