"""The guard for the OpenAI Agents SDK: `Runner.run(guarded(agent), task)`."""

import copy
import inspect
import weakref
from typing import Any, TypeVar

from agents import Agent, FunctionTool, FunctionToolResult, RunContextWrapper, ToolsToFinalOutputResult
from agents.models import get_default_model
from agents.tool_context import ToolContext

from loopwatch.guard.guard import Guard, RunStopped
from loopwatch.guard.runs import Guards

__all__ = ["guarded"]
Context = TypeVar("Context")
GO_ON = ToolsToFinalOutputResult(is_final_output=False)


def guarded(agent: Agent[Context], guard: Guard | None = None) -> Agent[Context]:
    """A copy of the agent with its function tools guarded. A stopped run's final output is the reason."""
    runs = _Runs(agent, guard)
    tools = [runs.wrap(tool) if isinstance(tool, FunctionTool) else tool for tool in agent.tools]
    return agent.clone(tools=tools, tool_use_behavior=runs.after_tools)


class _Runs:
    def __init__(self, agent: Agent[Any], guard: Guard | None) -> None:
        self._guards, self._behavior = Guards(guard), agent.tool_use_behavior
        self._model = str(getattr(agent.model, "model", agent.model) or get_default_model())
        self._counted: dict[int, int] = {}

    def wrap(self, tool: FunctionTool) -> FunctionTool:
        async def invoke(context: ToolContext[Any], arguments: str) -> Any:
            async with self._guard(context).attempt(tool.name, arguments, context.tool_call_id) as attempt:
                return (
                    attempt.finish(await tool.on_invoke_tool(context, arguments)) if attempt.may_run else attempt.text
                )

        wrapped = copy.copy(tool)
        wrapped.on_invoke_tool = invoke
        return wrapped

    async def after_tools(
        self, context: RunContextWrapper[Any], results: list[FunctionToolResult]
    ) -> ToolsToFinalOutputResult:
        """The SDK asks this whether to call the model again."""
        own = await self._own_decision(context, results)
        try:
            if not own.is_final_output:
                self._guard(context).before_model_call()
        except RunStopped as reason:
            return ToolsToFinalOutputResult(is_final_output=True, final_output=str(reason))
        return own

    async def _own_decision(
        self, context: RunContextWrapper[Any], results: list[FunctionToolResult]
    ) -> ToolsToFinalOutputResult:
        behavior = self._behavior
        if callable(behavior):
            decision = behavior(context, results)
            return await decision if inspect.isawaitable(decision) else decision
        for result in results if behavior != "run_llm_again" else ():
            if not isinstance(behavior, dict) or result.tool.name in behavior["stop_at_tool_names"]:
                return ToolsToFinalOutputResult(is_final_output=True, final_output=result.output)
        return GO_ON

    def _guard(self, context: RunContextWrapper[Any]) -> Guard:
        """Each run has one usage object, which all its contexts share."""
        run, entries = id(context.usage), context.usage.request_usage_entries
        guard = self._guards.of(run)
        if run not in self._counted:
            self._counted[run] = 0
            weakref.finalize(context.usage, self._forget, run)
            guard.before_model_call()  # the call that asked for the first tools
        for entry in entries[self._counted[run] :]:
            cached = entry.input_tokens_details.cached_tokens or 0
            guard.record_usage(self._model, entry.input_tokens, entry.output_tokens, cached)
        self._counted[run] = len(entries)
        return guard

    def _forget(self, run: int) -> None:
        self._guards.forget(run)
        self._counted.pop(run, None)
