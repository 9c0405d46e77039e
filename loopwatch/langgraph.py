"""The guard for LangGraph: as middleware for `create_agent`, or around the nodes of a graph of your own."""

import base64
import functools
import inspect
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any, TypeVar, cast

from langchain_core.messages import AIMessage, BaseMessage, ToolMessage
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.errors import GraphBubbleUp
from langgraph.prebuilt import ToolNode
from langgraph.prebuilt.tool_node import ToolCallRequest
from langgraph.types import Command

from loopwatch.guard.adapters.langgraph_runs import GraphRuns, NodeLocation
from loopwatch.guard.adapters.langgraph_tools import watched
from loopwatch.guard.adapters.langgraph_turns import ModelTurn
from loopwatch.guard.attempt import Attempt, ResultFormat
from loopwatch.guard.guard import Guard
from loopwatch.guard.large.json_writer import base64_text
from loopwatch_collector.extract.replies import highest_usage, read_usage
from loopwatch_collector.extract.values import dict_of

__all__ = ["GraphGuard"]
F = TypeVar("F", bound=Callable[..., Any])


class GraphGuard:
    """Guards a graph, for any number of runs at once. A run is the work on one human message, also across
    interrupts."""

    def __init__(self, guard: Guard | None = None, messages_key: str = "messages") -> None:
        self._runs, self._messages_key = GraphRuns(guard or Guard()), messages_key
        self._results = _Results(messages_key)

    def middleware(self) -> Any:
        """For `create_agent(model, tools, middleware=[GraphGuard().middleware()])`."""
        from langchain.agents.middleware import AgentMiddleware

        graph = self

        class LoopwatchGuard(AgentMiddleware):
            def wrap_model_call(self, request: Any, handler: Any) -> Any:
                turn = graph._begin(request.state, request.messages)
                return turn.final or graph._count(turn, handler(turn.request(request)))

            async def awrap_model_call(self, request: Any, handler: Any) -> Any:
                turn = graph._begin(request.state, request.messages)
                return turn.final or graph._count(turn, await handler(turn.request(request)))

            def wrap_tool_call(self, request: Any, handler: Any) -> Any:
                return graph._run_tool(request, handler)

            async def awrap_tool_call(self, request: Any, handler: Any) -> Any:
                return await graph._run_tool_async(request, handler)

        return LoopwatchGuard()

    def tool_node(self, tools: Sequence[Any], **options: Any) -> ToolNode:
        def run_tool(request: ToolCallRequest, run: Any) -> Any:
            with past_error_handling():
                return self._run_tool(request, run)

        async def run_tool_async(request: ToolCallRequest, run: Any) -> Any:
            with past_error_handling():
                return await self._run_tool_async(request, run)

        past_error_handling = _carrying_errors if "handle_tool_errors" in options else nullcontext
        hooks: dict[str, Any] = {"wrap_tool_call": run_tool, "awrap_tool_call": run_tool_async}
        return _ToolNode(tools, messages_key=self._messages_key, **hooks, **options)

    def model_node(self, node: F) -> F:
        """Wraps the node that calls the model. Once the run is stopped, it answers with the reason instead."""
        key = self._messages_key

        def guarded(state: Any, *args: Any, **kwargs: Any) -> Any:
            turn = self._begin(state, _messages(state, key))
            if turn.final:
                return {key: [turn.final]}
            return self._count(turn, turn.without_notice(node(turn.state(state, key), *args, **kwargs)))

        async def guarded_async(state: Any, *args: Any, **kwargs: Any) -> Any:
            turn = self._begin(state, _messages(state, key))
            if turn.final:
                return {key: [turn.final]}
            return self._count(turn, turn.without_notice(await node(turn.state(state, key), *args, **kwargs)))

        is_async = inspect.iscoroutinefunction(node) or inspect.iscoroutinefunction(type(node).__call__)
        return cast(F, functools.wraps(node)(guarded_async if is_async else guarded))

    def _begin(self, state: Any, sent: list[Any]) -> ModelTurn:
        messages, place = _messages(state, self._messages_key), NodeLocation.here()
        run = self._runs.of(messages, place, calls_model=True)
        return ModelTurn(run.guard, run.agent(place, len(messages)), sent)

    def _count(self, turn: ModelTurn, response: Any) -> Any:
        produced = getattr(response, "result", None) or _messages(response, self._messages_key)
        for message in [reply for reply in produced if isinstance(reply, AIMessage)][-1:]:
            turn.record(message)
            usage: Any = message.usage_metadata or {}
            if usage.get("total_cost") == 0:  # how LangChain marks an answer from its cache
                continue
            about = message.response_metadata  # it has the tier, and may have the provider's own counts
            model = about.get("model_name") or about.get("model", "")
            reports = (read_usage(dict_of(report), model, about) for report in (usage, about.get("usage")))
            turn.guard.spend(model, highest_usage(reports))
        return response

    def _run_tool(self, request: ToolCallRequest, run: Callable[[ToolCallRequest], Any]) -> Any:
        attempt, answers_first = self._attempt(request)
        with attempt:
            is_first = answers_first()
            if not attempt.may_run:
                return self._answer(attempt, request, is_first)
            return attempt.finish(run(watched(request, attempt)))

    async def _run_tool_async(self, request: ToolCallRequest, run: Callable[[ToolCallRequest], Awaitable[Any]]) -> Any:
        attempt, answers_first = self._attempt(request)
        async with attempt:
            is_first = answers_first()
            if not attempt.may_run:
                return self._answer(attempt, request, is_first)
            return attempt.finish(await run(watched(request, attempt)))

    def _attempt(self, request: ToolCallRequest) -> tuple[Attempt, Callable[[], bool]]:
        call, place, messages = request.tool_call, NodeLocation.here(), _messages(request.state, self._messages_key)
        run = self._runs.of(messages, place, calls_model=False)
        scope = place.step if run.is_ambiguous and run.guard.identity.conversation is None else place.subgraph
        shares = scope == place.subgraph and (not scope or not _reads_state(request.tool))
        attempt = run.guard.attempt(call["name"], call["args"], call["id"], self._results, scope, shares_writes=shares)
        return attempt, functools.partial(run.answers_first, call["id"], messages, place)

    def _answer(self, attempt: Attempt, request: ToolCallRequest, is_first: bool) -> Any:
        call = request.tool_call
        if attempt.refused:
            return ToolMessage(attempt.refusal_text, tool_call_id=call["id"], name=call["name"], status="error")

        def with_new_id(message: BaseMessage) -> BaseMessage:
            """Under its old id, `add_messages` would take the answer for an edit of the first."""
            if isinstance(message, ToolMessage) and message.tool_call_id == call["id"]:
                return ToolMessage(**{name: value for name, value in message if name != "id"})
            return message

        answer = attempt.answer if is_first else self._results.message(attempt.answer) or attempt.answer
        return _with_messages(answer, with_new_id)


def _reads_state(tool: Any) -> bool:
    """Whether the tool has parameters that the model doesn't fill. The same call may then differ between branches."""
    return tool is None or bool(getattr(tool.args_schema, "model_fields", {}).keys() - tool.args.keys())


class _UnhandledToolError(GraphBubbleUp):
    """Carries an error that `handle_tool_errors` has declined. Coming out of a hook, it would be handled after all."""


@contextmanager
def _carrying_errors() -> Iterator[None]:
    try:
        yield
    except GraphBubbleUp:
        raise
    except Exception as error:
        raise _UnhandledToolError(error) from error


class _ToolNode(ToolNode):
    """A `ToolNode` that unwraps `_UnhandledToolError`."""

    def invoke(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().invoke(*args, **kwargs)
        except _UnhandledToolError as carrier:
            error = carrier.args[0]
        raise error

    async def ainvoke(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return await super().ainvoke(*args, **kwargs)
        except _UnhandledToolError as carrier:
            error = carrier.args[0]
        raise error


class _Results(ResultFormat):
    """Reads and stores a tool's result: a message, a command whose update holds one, or a list of these."""

    pauses = (GraphBubbleUp,)

    def __init__(self, messages_key: str) -> None:
        self._messages_key, self._serializer = messages_key, JsonPlusSerializer()

    def message(self, result: Any) -> ToolMessage | None:
        """The result's last tool message, since a command may pass the whole history on."""
        parts = result if isinstance(result, list) else [result]
        inside = [item for part in parts for item in (part, *_messages(part, self._messages_key))]
        return next((item for item in reversed(inside) if isinstance(item, ToolMessage)), None)

    def read(self, result: Any) -> tuple[Any, bool]:
        message = self.message(result)
        return (message.content, message.status == "error") if message else (str(result), False)

    def copy(self, result: Any) -> Any:
        return _with_messages(result, lambda message: message.model_copy())

    def to_json(self, result: Any) -> Any:
        kind, data = self._serializer.dumps_typed(result)
        return [kind, base64_text(data)]

    def from_json(self, stored: Any) -> Any:
        return self._serializer.loads_typed((stored[0], base64.b64decode(stored[1])))


def _with_messages(result: Any, change: Callable[[BaseMessage], BaseMessage]) -> Any:
    if isinstance(result, Command):
        return replace(result, update=_with_messages(result.update, change))
    if type(result) in (list, tuple):
        return type(result)(_with_messages(item, change) for item in result)
    if type(result) is dict:
        return {key: _with_messages(value, change) for key, value in result.items()}
    return change(result) if isinstance(result, BaseMessage) else result


def _messages(holder: Any, key: str) -> list[Any]:
    if isinstance(holder, Command):
        holder = holder.update
    if isinstance(holder, list):
        return holder
    found = holder.get(key) if isinstance(holder, dict) else getattr(holder, key, None)
    return list(found) if isinstance(found, list | tuple) else [found] if found else []
