"""The guard for the OpenAI Agents SDK: `Runner.run(guarded(agent), task)`."""

import copy
import dataclasses
import inspect
import weakref
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar

from agents import (
    Agent,
    AgentHooks,
    FunctionTool,
    FunctionToolResult,
    Handoff,
    RunContextWrapper,
    ToolOutputFileContent,
    ToolOutputImage,
    ToolOutputText,
    ToolsToFinalOutputResult,
)
from agents.lifecycle import AgentHooksBase
from agents.models import get_default_model
from agents.tool_context import ToolContext

from loopwatch.guard.adapters import openai_errors
from loopwatch.guard.adapters.openai_final import FinalAnswer
from loopwatch.guard.adapters.openai_turns import closed_when, record_reply, stand_in_for
from loopwatch.guard.adapters.openai_views import InvokerProxy, MappedList
from loopwatch.guard.attempt import ResultFormat
from loopwatch.guard.ending import RunStopped
from loopwatch.guard.guard import Guard
from loopwatch.guard.large.json_writer import is_plain_json
from loopwatch.guard.prompts import prompt_of
from loopwatch.sdk import private

__all__ = ["guarded"]
Context = TypeVar("Context")
NOT_FINAL = ToolsToFinalOutputResult(is_final_output=False)
_turn: "ContextVar[weakref.ref[_GuardedRunState] | None]" = ContextVar("loopwatch_openai_agents_turn", default=None)


def guarded(agent: Agent[Context], guard: Guard | None = None) -> Agent[Context]:
    """A guarded copy of the agent, whose hand-offs are guarded too. A stopped run's final output is the reason."""
    private.replace_openai_agents_model(_final_answer)
    own = agent.loopwatch_original if isinstance(agent, _AgentView) else agent
    view: Agent[Context] = _AgentTeam(guard or Guard()).view(own.clone(tools=list(own.tools)))
    return view


class _GuardedRunState:
    """The guard and the pending work of one `Runner.run`."""

    def __init__(
        self,
        guard: Guard,
        ending: "weakref.WeakSet[_GuardedRunState]",
        context: RunContextWrapper[Any],
        agent: Agent[Any],
    ) -> None:
        self.guard, self._ending = guard, ending
        self.model_override: Any = None
        self.notice: str | None = None
        self.final: tuple[object, FinalAnswer] | None = None  # an agent, and what answers in place of its model
        # A resumed run has already spent. An agent that is run as a tool shares its caller's usage.
        spent = () if isinstance(context, ToolContext) else context.usage.request_usage_entries
        self.unrecorded: list[tuple[Any, Any]] = [(agent.model, usage) for usage in spent]

    def record_usage(self) -> None:
        """Records earlier model calls. That is done late, since only a tool's context shows a model set by the run's
        config."""
        for own_model, usage in self.unrecorded:
            model = self.model_override or own_model
            name = str(getattr(model, "model", model) or get_default_model())
            cached = usage.input_tokens_details.cached_tokens or 0
            self.guard.record_usage(name, usage.input_tokens, usage.output_tokens, cached)
        self.unrecorded = []
        if self.guard.is_ending:
            self._ending.add(self)

    def begin_turn(self, agent: Any) -> None:
        """Unlike a hook, this runs in the task that goes on to call the model."""
        _turn.set(weakref.ref(self))
        if self.guard.obey():
            self.final = agent, FinalAnswer(self.guard.stopped or "")
        else:
            self.guard.orders.expect("model")

    def look_for_circles(self, agent: Agent[Any]) -> None:
        self.notice = self.guard.detector.notice(agent.name)
        if self.guard.stopped:
            self._ending.add(self)

    def wrap(self, tool: FunctionTool) -> FunctionTool:
        wrapped = copy.copy(tool)
        openai_errors.listen_to(wrapped.on_invoke_tool, tool)
        wrapped.on_invoke_tool = InvokerProxy(wrapped.on_invoke_tool, partial(self._invoke, tool))
        return wrapped

    async def _invoke(self, tool: FunctionTool, invoke: Any, context: Any, arguments: str) -> Any:
        config, call_id = getattr(context, "run_config", None), getattr(context, "tool_call_id", None)
        if config:
            self.model_override = config.model
            self.guard.learn_conversation(config.group_id)
        async with self.guard.attempt(tool.name, arguments, call_id, _Results(tool)) as attempt:
            self.record_usage()
            if attempt.refused:
                private.skip_openai_agents_output_schema(context)
                return attempt.refusal_text
            if not attempt.may_run:
                return attempt.answer
            with openai_errors.reporting_to(attempt, tool):
                return attempt.finish(await invoke(context, arguments))


def _final_answer(agent: object) -> FinalAnswer | None:
    run = (turn := _turn.get()) and turn()
    return run.final[1] if run and run.final and run.final[0] is agent else None


class _AgentTeam:
    """A guarded agent and those that it hands off to. In a run, they share one count and one budget."""

    def __init__(self, template: Guard) -> None:
        self._template = template
        self._runs: weakref.WeakKeyDictionary[RunContextWrapper[Any], _GuardedRunState] = weakref.WeakKeyDictionary()
        self.ending: weakref.WeakSet[_GuardedRunState] = weakref.WeakSet()
        # The SDK knows an agent by its identity, so each has one view.
        self._views: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def run(self, context: RunContextWrapper[Any], agent: Agent[Any]) -> _GuardedRunState:
        if context not in self._runs:
            self._runs[context] = _GuardedRunState(self._template.for_run(), self.ending, context, agent)
        return self._runs[context]

    def notice(self, context: RunContextWrapper[Any]) -> str | None:
        return self._runs[context].notice if context in self._runs else None

    def end(self, context: RunContextWrapper[Any]) -> None:
        if run := self._runs.pop(context, None):
            self.ending.discard(run)
            run.final = None

    def view(self, target: Any) -> Any:
        if isinstance(target, Handoff):
            return self._handoff(target)
        if isinstance(target, _AgentView) or not isinstance(target, Agent):
            return target
        view: Any = self._views.get(id(target))
        if view is None:
            view = object.__new__(_view_class(type(target)))
            vars(view).update(loopwatch_original=target, loopwatch_team=self)
            self._views[id(target)] = view
        return view

    def view_until_stopped(self, target: Any) -> Any:
        return closed_when(
            self.view(target), lambda context: context in self._runs and bool(self._runs[context].guard.stopped)
        )

    def _handoff(self, handoff: Handoff[Any, Any]) -> Any:
        async def invoke(context: RunContextWrapper[Any], arguments: str) -> Any:
            return self.view(await handoff.on_invoke_handoff(context, arguments))

        wrapped: Any = copy.copy(handoff)
        wrapped.on_invoke_handoff = invoke
        wrapped.loopwatch_target = private.redirect_handoff(wrapped, self.view)  # the reference is weak
        return wrapped


class _AgentView:
    """An agent as a guarded run sees it. Its fields are those of the original, also when they change later."""

    loopwatch_original: Agent[Any]
    loopwatch_team: _AgentTeam
    loopwatch_handoffs: MappedList

    def __new__(cls, **fields: Any) -> Any:
        """Builds a view of a new agent, for `dataclasses.replace`."""
        if not fields:
            return object.__new__(cls)
        hooks = fields.get("hooks")
        team = hooks.team if isinstance(hooks, _CountingHooks) else _AgentTeam(Guard())
        return team.view(cls.__bases__[1](**{name: _unguarded(value) for name, value in fields.items()}))

    def __init__(self, **fields: Any) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "loopwatch_original"), name)

    def __eq__(self, other: object) -> bool:
        original = other.loopwatch_original if isinstance(other, _AgentView) else other
        return self.loopwatch_original is original or self.loopwatch_original == original

    def clone(self, **changes: Any) -> Any:
        own = {name: _unguarded(value) for name, value in changes.items()}
        return self.loopwatch_team.view(self.loopwatch_original.clone(**own))

    async def get_all_tools(self, run_context: RunContextWrapper[Any]) -> list[Any]:
        """The SDK asks on each turn, and this includes the tools of MCP servers."""
        run = self.loopwatch_team.run(run_context, self.loopwatch_original)
        tools = await super().get_all_tools(run_context)  # type: ignore[misc]
        run.begin_turn(self)
        run.look_for_circles(self.loopwatch_original)
        if run.guard.stopped:
            tools = [*tools, *map(stand_in_for, self.loopwatch_original.handoffs)]
        return [run.wrap(tool) if isinstance(tool, FunctionTool) else tool for tool in tools]

    async def get_system_prompt(self, run_context: RunContextWrapper[Any]) -> str | None:
        """Instructions are the one part of a request that no session or server-side conversation keeps."""
        own: str | None = await super().get_system_prompt(run_context)  # type: ignore[misc]
        notice = self.loopwatch_team.notice(run_context)
        return f"{own or ''}\n\n{notice}".lstrip() if notice else own


_view_classes: dict[type, type] = {}


def _view_class(kind: type[Agent[Any]]) -> type:
    def field(name: str) -> property:
        def read(view: _AgentView) -> Any:
            team, agent = view.loopwatch_team, view.loopwatch_original
            if name == "handoffs":
                view.loopwatch_handoffs = MappedList(agent.handoffs, team.view)  # keeps their views alive
                is_stopping = any(run.guard.stopped for run in team.ending)
                return MappedList(agent.handoffs, team.view_until_stopped) if is_stopping else view.loopwatch_handoffs
            if name == "output_type" and _final_answer(view):
                return None
            if name == "hooks":
                return _CountingHooks(team, agent)
            # Only then, as the SDK treats sessions and paused runs differently once this is a function.
            if name == "tool_use_behavior" and team.ending:
                return _AfterTools(team, agent)
            return getattr(agent, name)

        return property(read, lambda view, value: setattr(view.loopwatch_original, name, _unguarded(value)))

    if kind not in _view_classes:
        fields = {declared.name: field(declared.name) for declared in dataclasses.fields(kind) if declared.init}
        _view_classes[kind] = type(kind.__name__, (_AgentView, kind), fields)
    return _view_classes[kind]


def _unguarded(value: Any) -> Any:
    return value.own if isinstance(value, _CountingHooks | _AfterTools) else value


class _CountingHooks(AgentHooks[Any]):
    """Counts model calls, and passes everything on to the agent's own hooks."""

    def __init__(self, team: _AgentTeam, agent: Agent[Any]) -> None:
        self.team, self.own = team, agent.hooks
        self._next = agent.hooks or AgentHooks()
        for name in vars(AgentHooksBase):
            if name.startswith("on_") and name not in vars(_CountingHooks):
                setattr(self, name, getattr(self._next, name))

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_next"), name)

    async def on_llm_start(self, context: Any, agent: Any, system_prompt: Any, input_items: Any) -> None:
        guard = self.team.run(context, agent).guard
        guard.orders.take_over_task(prompt := prompt_of(input_items))
        guard.detector.read_prompt(agent.name, prompt)
        with suppress(RunStopped):  # the run can only be ended after its next tools, which are refused
            guard.count_model_call()
        await self._next.on_llm_start(context, agent, system_prompt, input_items)

    async def on_llm_end(self, context: Any, agent: Any, response: Any) -> None:
        run = self.team.run(context, agent)
        run.record_usage()
        run.unrecorded.append((agent.model, response.usage))
        record_reply(run.guard, response, agent.name)
        if response.output and all(item.type in ("message", "reasoning") for item in response.output):
            self.team.end(context)  # a program may pass the same context to its next run
        await self._next.on_llm_end(context, agent, response)


class _AfterTools:
    """The agent's `tool_use_behavior`: the SDK asks it whether to call the model again."""

    def __init__(self, team: _AgentTeam, agent: Agent[Any]) -> None:
        self._team, self._agent, self.own = team, agent, agent.tool_use_behavior

    async def __call__(
        self, context: RunContextWrapper[Any], results: list[FunctionToolResult]
    ) -> ToolsToFinalOutputResult:
        decision, run = await self._own_decision(context, results), self._team.run(context, self._agent)
        if not decision.is_final_output:
            run.record_usage()
            run.guard.check_budget()
            if run.guard.stopped:
                decision = ToolsToFinalOutputResult(is_final_output=True, final_output=run.guard.stopped)
        if decision.is_final_output:
            self._team.end(context)
        return decision

    async def _own_decision(
        self, context: RunContextWrapper[Any], results: list[FunctionToolResult]
    ) -> ToolsToFinalOutputResult:
        if callable(self.own):
            decision = self.own(context, results)
            return await decision if inspect.isawaitable(decision) else decision
        for result in results if self.own != "run_llm_again" else ():
            names = {result.tool.name, result.tool.qualified_name}
            if not isinstance(self.own, dict) or names & set(self.own.get("stop_at_tool_names", ())):
                return ToolsToFinalOutputResult(is_final_output=True, final_output=result.output)
        return NOT_FINAL


class _Results(ResultFormat):
    """Reads and stores the result of a function tool."""

    def __init__(self, tool: FunctionTool) -> None:
        self._tool = tool

    def read(self, result: Any) -> tuple[Any, bool]:
        """An MCP tool's text comes in a block, where its error would go unread."""
        is_text_block = isinstance(result, dict) and result.keys() == {"type", "text"}
        return result["text"] if is_text_block else result, False

    def is_final(self, result: Any) -> bool:
        """An agent that is run as a tool returns nothing while it waits for an approval."""
        return not (openai_errors.is_agent(self._tool) and result in (None, ""))

    def to_json(self, result: Any) -> Any:
        """The SDK takes its own output types as dicts too, and shows the model `str()` of any other object."""
        parts = result if isinstance(result, list | tuple) else [result]
        is_typed = all(isinstance(part, ToolOutputText | ToolOutputImage | ToolOutputFileContent) for part in parts)
        if is_typed or self._tool.output_json_schema:
            return result
        with suppress(RecursionError):
            if is_plain_json(result):
                return result
        return str(result)
