"""The guard for AutoGen: `AssistantAgent("support", **guarded(model_client, tools))`.

Raising in a tool, or cancelling, hangs an AutoGen agent. So the workbench refuses, and the model client then ends
the run with a final text.
"""

import inspect
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from typing import Any, TypedDict

from autogen_agentchat.base import TerminatedException, TerminationCondition
from autogen_agentchat.messages import BaseAgentEvent, BaseChatMessage, StopMessage, TextMessage
from autogen_core import CancellationToken
from autogen_core.models import ChatCompletionClient, CreateResult, LLMMessage, ModelInfo, RequestUsage, UserMessage
from autogen_core.tools import (
    BaseTool,
    FunctionTool,
    StaticStreamWorkbench,
    TextResultContent,
    ToolResult,
    ToolSchema,
    Workbench,
)

from loopwatch.guard.guard import STOP_PREFIX, Guard, RunStopped

__all__ = ["GuardTermination", "guarded"]
Tools = Sequence[BaseTool[Any, Any] | Callable[..., Any]]


class Guarded(TypedDict):
    model_client: ChatCompletionClient
    workbench: Workbench


def guarded(model_client: ChatCompletionClient, tools: Tools | Workbench, guard: Guard | None = None) -> Guarded:
    """The `model_client` and `workbench` of one agent. `guard` gives the settings; each task gets a fresh count."""
    task = _Task(guard or Guard())
    if not isinstance(tools, Workbench):
        listed = [tool if isinstance(tool, BaseTool) else FunctionTool(tool, tool.__doc__ or "") for tool in tools]
        if len({tool.name for tool in listed}) < len(listed):
            raise ValueError(f"Tool names must be unique: {[tool.name for tool in listed]}")
        tools = StaticStreamWorkbench(listed)
    return {"model_client": _Client(model_client, task), "workbench": _Workbench(tools, task)}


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


class _Task:
    """The guard of the task in hand."""

    def __init__(self, template: Guard) -> None:
        self._template, self.guard = template, template.fresh()
        self._users = {"user"}
        self._latest: UserMessage | None = None

    def follow(self, messages: Sequence[LLMMessage]) -> None:
        """Teammates also speak in user messages, under their own names. The first speaker is always the user."""
        said = [message for message in messages if isinstance(message, UserMessage)]
        if said and self._latest is None:
            self._users.add(said[0].source)
        latest = next((message for message in reversed(said) if message.source in self._users), self._latest)
        if latest is not self._latest:
            self._latest, self.guard = latest, self._template.fresh()


class _Workbench(StaticStreamWorkbench):
    """AutoGen streams a tool's events only from this class."""

    def __init__(self, inner: Workbench, task: _Task) -> None:
        super().__init__([])
        self._inner, self._task = inner, task

    async def call_tool_stream(
        self,
        name: str,
        arguments: Mapping[str, Any] | None = None,
        cancellation_token: CancellationToken | None = None,
        call_id: str | None = None,
    ) -> AsyncGenerator[Any | ToolResult, None]:
        async with self._task.guard.attempt(name, dict(arguments or {}), call_id) as attempt:
            if not attempt.may_run:
                result = ToolResult(
                    name=name, result=[TextResultContent(content=attempt.text)], is_error=attempt.refused
                )
            elif isinstance(self._inner, StaticStreamWorkbench):
                async for event in self._inner.call_tool_stream(name, arguments, cancellation_token, call_id):
                    if isinstance(event, ToolResult):
                        result = event
                    else:
                        yield event
            else:
                result = await self._inner.call_tool(name, arguments, cancellation_token, call_id)
            attempt.finish(result.to_text(), failed=result.is_error)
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


class _Client(ChatCompletionClient):
    def __init__(self, inner: ChatCompletionClient, task: _Task) -> None:
        self._inner, self._task = inner, task

    async def create(self, messages: Sequence[LLMMessage], **options: Any) -> CreateResult:
        return self._final_text(messages) or self._count(await self._inner.create(messages, **options))

    async def create_stream(
        self, messages: Sequence[LLMMessage], **options: Any
    ) -> AsyncGenerator[str | CreateResult, None]:
        if final := self._final_text(messages):
            yield str(final.content)
            yield final
            return
        if (
            self._task.guard.counts_tokens
            and "include_usage" in inspect.signature(self._inner.create_stream).parameters
        ):
            options.setdefault("include_usage", True)  # or the stream would look free
        async for chunk in self._inner.create_stream(messages, **options):
            yield self._count(chunk) if isinstance(chunk, CreateResult) else chunk

    def _final_text(self, messages: Sequence[LLMMessage]) -> CreateResult | None:
        self._task.follow(messages)
        try:
            self._task.guard.before_model_call()
        except RunStopped as reason:
            return CreateResult(finish_reason="stop", content=str(reason), usage=RequestUsage(0, 0), cached=False)
        return None

    def _count(self, result: CreateResult) -> CreateResult:
        if not result.cached:
            # The result names no model, and the client has no public word for it. A cache wraps the real client.
            settings = getattr(getattr(self._inner, "client", self._inner), "_create_args", {})
            self._task.guard.record_usage(
                settings.get("model", ""), result.usage.prompt_tokens, result.usage.completion_tokens
            )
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
