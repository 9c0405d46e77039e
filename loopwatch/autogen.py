"""The guard for AutoGen: `AssistantAgent("support", **guarded(model_client, tools))`.

Raising in a tool, or cancelling, hangs an AutoGen agent. So the workbench refuses, and the model client then ends
the run with a final text.
"""

import asyncio
import inspect
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from typing import Any, TypedDict

from autogen_agentchat.base import TerminatedException, TerminationCondition
from autogen_agentchat.messages import BaseAgentEvent, BaseChatMessage, StopMessage, TextMessage
from autogen_core import CancellationToken, ComponentModel
from autogen_core.models import ChatCompletionClient, CreateResult, LLMMessage, ModelInfo, RequestUsage
from autogen_core.tools import (
    BaseTool,
    FunctionTool,
    StaticStreamWorkbench,
    TextResultContent,
    ToolResult,
    ToolSchema,
    Workbench,
)

from loopwatch.guard.adapters import autogen_errors
from loopwatch.guard.adapters.autogen_messages import read_message, record_reply, with_notice
from loopwatch.guard.adapters.autogen_tasks import AgentTasks, speaking
from loopwatch.guard.adapters.autogen_usage import expect_usage, usage_of_call
from loopwatch.guard.attempt import ResultFormat
from loopwatch.guard.ending import STOP_PREFIX, RunStopped
from loopwatch.guard.guard import Guard
from loopwatch.guard.prompts import PromptView
from loopwatch.sdk.private import autogen_model_name

__all__ = ["GuardTermination", "guarded"]
Tools = Sequence[BaseTool[Any, Any] | Callable[..., Any]]


class GuardedParts(TypedDict):
    """The keyword arguments for an `AssistantAgent`."""

    model_client: ChatCompletionClient
    workbench: Workbench


def guarded(model_client: ChatCompletionClient, tools: Tools | Workbench, guard: Guard | None = None) -> GuardedParts:
    """The `model_client` and `workbench` of an agent. `guard` gives the settings; each task gets a fresh count."""
    tasks = AgentTasks(guard or Guard())
    if not isinstance(tools, Workbench):
        listed = [tool if isinstance(tool, BaseTool) else FunctionTool(tool, tool.__doc__ or "") for tool in tools]
        if len({tool.name for tool in listed}) < len(listed):
            raise ValueError(f"Tool names must be unique: {[tool.name for tool in listed]}")
        tools = StaticStreamWorkbench(listed)
    return {"model_client": _GuardedClient(model_client, tasks), "workbench": _GuardedWorkbench(tools, tasks)}


class GuardTermination(TerminationCondition):
    """Ends a team's run when the guard stops one of its agents. Combine it with your own condition by `|`."""

    _terminated = False

    @property
    def terminated(self) -> bool:
        return self._terminated

    async def __call__(self, messages: Sequence[BaseAgentEvent | BaseChatMessage]) -> StopMessage | None:
        if self._terminated:
            raise TerminatedException("The guard has already ended this run")
        for message in messages:
            if isinstance(message, TextMessage) and message.content.startswith(STOP_PREFIX):
                self._terminated = True
                return StopMessage(content=message.content, source="loopwatch")
        return None

    async def reset(self) -> None:
        self._terminated = False


class _Results(ResultFormat):
    """Reads and stores AutoGen's `ToolResult`."""

    def read(self, result: ToolResult) -> tuple[Any, bool]:
        return result.to_text(), result.is_error

    def to_json(self, result: ToolResult) -> Any:
        return result.model_dump(mode="json")

    def from_json(self, stored: Any) -> ToolResult:
        return ToolResult.model_validate(stored)


class _GuardedWorkbench(StaticStreamWorkbench):
    """A workbench that passes each call through the guard. AutoGen streams a tool's events only from this base
    class."""

    def __init__(self, inner: Workbench, tasks: AgentTasks) -> None:
        super().__init__([])
        self._inner, self._tasks = inner, tasks
        autogen_errors.listen_to(inner)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_inner"), name)

    def dump_component(self) -> ComponentModel:
        return self._inner.dump_component()

    async def call_tool_stream(
        self,
        name: str,
        arguments: Mapping[str, Any] | None = None,
        cancellation_token: CancellationToken | None = None,
        call_id: str | None = None,
    ) -> AsyncGenerator[Any | ToolResult, None]:
        guard, scope = self._tasks.of_tool_call(cancellation_token)
        given = dict(arguments) if isinstance(arguments, Mapping) else arguments or {}  # a model may send a list
        async with guard.attempt(name, given, call_id, _Results(), scope) as attempt:
            autogen_errors.report_to(attempt, self._inner)
            if attempt.refused:
                result = ToolResult(name=name, result=[TextResultContent(content=attempt.refusal_text)], is_error=True)
            elif not attempt.may_run:
                result = attempt.answer
            elif cancellation_token and cancellation_token.is_cancelled():  # as while the ledger was asked
                attempt.has_begun = False
                raise asyncio.CancelledError
            elif isinstance(self._inner, StaticStreamWorkbench):
                async for event in self._inner.call_tool_stream(name, arguments, cancellation_token, call_id):
                    if isinstance(event, ToolResult):
                        result = event
                    else:
                        yield event
            else:
                result = await self._inner.call_tool(name, arguments, cancellation_token, call_id)
            attempt.finish(result)
        yield result

    async def call_tool(
        self,
        name: str,
        arguments: Mapping[str, Any] | None = None,
        cancellation_token: CancellationToken | None = None,
        call_id: str | None = None,
    ) -> ToolResult:
        events = [event async for event in self.call_tool_stream(name, arguments, cancellation_token, call_id)]
        result: ToolResult = events[-1]
        return result

    async def list_tools(self) -> list[ToolSchema]:
        return await self._inner.list_tools()

    async def start(self) -> None:
        await self._inner.start()

    async def stop(self) -> None:
        await self._inner.stop()

    async def reset(self) -> None:
        await self._inner.reset()

    async def save_state(self) -> Mapping[str, Any]:
        return await self._inner.save_state()

    async def load_state(self, state: Mapping[str, Any]) -> None:
        await self._inner.load_state(state)


class _GuardedClient(ChatCompletionClient):
    """A model client that checks and counts each call, and answers for a run that has been stopped."""

    def __init__(self, inner: ChatCompletionClient, tasks: AgentTasks) -> None:
        self._inner, self._tasks = inner, tasks

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_inner"), name)

    def dump_component(self) -> ComponentModel:
        return self._inner.dump_component()

    async def create(self, messages: Sequence[LLMMessage], **options: Any) -> CreateResult:
        guard = self._begin(messages, options)
        sent = _to_send(guard, messages, options)
        return sent if isinstance(sent, CreateResult) else self._count(guard, await self._inner.create(sent, **options))

    async def create_stream(
        self, messages: Sequence[LLMMessage], **options: Any
    ) -> AsyncGenerator[str | CreateResult, None]:
        guard = self._begin(messages, options)
        sent = _to_send(guard, messages, options)
        if isinstance(sent, CreateResult):
            yield str(sent.content)
            yield sent
            return
        if (
            guard.counts_tokens
            and "stream_options" not in options.get("extra_create_args", {})
            and "include_usage" in inspect.signature(self._inner.create_stream).parameters
        ):
            options.setdefault("include_usage", True)  # or the stream would look free
        async for chunk in self._inner.create_stream(sent, **options):
            yield self._count(guard, chunk) if isinstance(chunk, CreateResult) else chunk

    def _begin(self, messages: Sequence[LLMMessage], options: Mapping[str, Any]) -> Guard:
        guard = self._tasks.of_model_call(messages, options.get("cancellation_token"))
        if guard.counts_tokens:
            expect_usage()
        return guard

    def _count(self, guard: Guard, result: CreateResult) -> CreateResult:
        if guard.counts_tokens and not result.cached:
            guard.spend(autogen_model_name(self._inner), usage_of_call(result.usage))
        record_reply(guard, result, speaking.get())
        return result

    async def close(self) -> None:
        await self._inner.close()

    def actual_usage(self) -> RequestUsage:
        return self._inner.actual_usage()

    def total_usage(self) -> RequestUsage:
        return self._inner.total_usage()

    def count_tokens(self, messages: Sequence[LLMMessage], **options: Any) -> int:
        return self._inner.count_tokens(messages, **options)

    def remaining_tokens(self, messages: Sequence[LLMMessage], **options: Any) -> int:
        return self._inner.remaining_tokens(messages, **options)

    @property
    def capabilities(self) -> Any:
        return self._inner.capabilities

    @property
    def model_info(self) -> ModelInfo:
        return self._inner.model_info


def _to_send(
    guard: Guard, messages: Sequence[LLMMessage], options: Mapping[str, Any]
) -> Sequence[LLMMessage] | CreateResult:
    """The messages for the model, or the final text of a run that has been stopped."""
    try:
        notice = guard.begin_turn(speaking.get(), PromptView(messages, read_message))
    except RunStopped as reason:
        if options.get("json_output"):  # the reason would fail to parse, and be lost
            raise
        return CreateResult(finish_reason="stop", content=str(reason), usage=RequestUsage(0, 0), cached=False)
    return with_notice(messages, notice) if notice else messages
