"""Keeps one run of an AutoGen team or agent in one trace.

AutoGen has no span for a team's run, nor for a bare `on_messages()`. With no span of the application's around them,
each message and each call would begin a trace of its own.
"""

import weakref
from collections import OrderedDict
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from opentelemetry import context, trace
from opentelemetry.trace import Span, StatusCode, Tracer

from loopwatch.sdk import private
from loopwatch.sdk.scopes import scope_methods
from loopwatch_collector.internal_errors import report_internal_error

SCOPE = "loopwatch.autogen"

tracers: weakref.WeakKeyDictionary[object, Tracer] = weakref.WeakKeyDictionary()  # by listener, oldest first
_teams: dict[str, Span] = {}  # the span that each running team is under, by its id
_recently_ended: OrderedDict[str, Span] = OrderedDict()  # a run's last message can be delivered after its end
MAX_ENDED = 64


class AgentRun:
    """The scope of one `on_messages()` call. It starts a root span if no span is current."""

    def __init__(self, runner: Any, /, *_: Any, **__: Any) -> None:
        self._runner = runner
        self._has_begun = False
        self._root: Span | None = None
        self._context: context.Context | None = None

    def __enter__(self) -> None:
        if not self._has_begun:
            self._has_begun = True
            try:
                self._begin()
            except Exception:
                report_internal_error("start the span of an AutoGen run")
        self._token = None if self._context is None else context.attach(self._context)

    def __exit__(self, *details: object) -> None:
        if self._token:
            self._context = context.get_current()  # a stream may keep a span of its own open between items
            context.detach(self._token)

    def close(self, error: BaseException | None = None) -> None:
        root, self._root = self._root, None
        try:
            if root and isinstance(error, Exception):
                # Only the type: every exporter sees this span, and a message may quote the conversation.
                root.set_attribute("error.type", type(error).__name__)
                root.set_status(StatusCode.ERROR)
            if root:
                root.end()
        except Exception:
            report_internal_error("end the span of an AutoGen run")

    def _begin(self) -> None:
        if not trace.get_current_span().get_span_context().is_valid and (tracer := _tracer()):
            self._root = self._start(tracer)
            self._context = trace.set_span_in_context(self._root)

    def _start(self, tracer: Tracer) -> Span:
        """Starts the span that `agent.run()` would."""
        name = self._runner.name
        description = {"gen_ai.operation.name": "invoke_agent", "gen_ai.system": "autogen", "gen_ai.agent.name": name}
        return tracer.start_span(f"invoke_agent {name}", attributes=description)


class TeamRun(AgentRun):
    """The scope of a team's run. It records the span under which the team's messages belong."""

    _team_id = ""

    def close(self, error: BaseException | None = None) -> None:
        if span := _teams.pop(self._team_id, None):
            _recently_ended[self._team_id] = trace.NonRecordingSpan(span.get_span_context())
            if len(_recently_ended) > MAX_ENDED:
                _recently_ended.popitem(last=False)
        self._team_id = ""
        super().close(error)

    def _begin(self) -> None:
        super()._begin()
        team_id = private.autogen_team_id(self._runner)
        if team_id not in _teams:  # or it is running already, and AutoGen is about to refuse
            self._team_id, _teams[team_id] = team_id, self._root or trace.get_current_span()

    def _start(self, tracer: Tracer) -> Span:
        return tracer.start_span(f"run {self._runner.name}")


def _tracer() -> Tracer | None:
    """AutoGen's own spans go to the global provider, so their parent does too if there is one."""
    if not (joined := list(tracers.values())):
        return None
    provider = trace.get_tracer_provider()
    is_unset = isinstance(provider, trace.ProxyTracerProvider | trace.NoOpTracerProvider)
    return joined[-1] if is_unset else provider.get_tracer(SCOPE)


def watch_agents(module: Any) -> None:
    scope_methods(module.BaseChatAgent, AgentRun, "on_messages", "on_messages_stream")


def watch_teams(module: Any) -> None:
    scope_methods(module.BaseGroupChat, TeamRun, stream="run_stream")


def watch_runtime(module: Any) -> None:
    private.around_autogen_deliveries(module.SingleThreadedAgentRuntime, _under_its_team)


def _under_its_team(team_id: str) -> AbstractContextManager[object]:
    """Makes the team's span current. A runtime that the application started delivers messages in its own context."""
    span, current = _teams.get(team_id), trace.get_current_span()
    if span is None and not current.get_span_context().is_valid:
        span = _recently_ended.get(team_id)
    if span is None or span.get_span_context().trace_id == current.get_span_context().trace_id:
        return nullcontext()
    return trace.use_span(span, record_exception=False, set_status_on_exception=False)
