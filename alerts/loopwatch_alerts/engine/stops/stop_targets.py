"""Finds what a stop must name: the guarded runs behind an alert, and no others in the same trace.

Say two agents share a trace, as guarded runs A and B. A loops, and another worker then continues it as guarded run C.
The alert's spans give A. C runs a call that A asked for, or carries A's conversation into a new trace, so it is named
too. B is not, and neither is the run that reads the user's next message.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from loopwatch_alerts.model.alert import Alert
from loopwatch_alerts.model.orders import GuardState
from loopwatch_collector.identity.call_ids import is_random
from loopwatch_collector.model.facts import SpanFacts
from loopwatch_collector.model.orders import CALL, GUARDED_RUN, key_of
from loopwatch_collector.model.run import IDLE, Call, Execution, Run, Task, Turn, total_cost
from loopwatch_collector.runs.connected import connected

MAX_RUNS, MAX_CALLS = 50, 8  # that a stop names, the latest first; every guard of the service is sent them
RUN_STOPPED = "run_stopped"  # the reason that a guard gives for refusing a call after it has ended the run
QUIET_PERIOD = 30  # seconds; by then, a call that began after a refused tool has ended or been reported as open
Spans = Sequence[SpanFacts]


@dataclass(frozen=True)
class CallsSince:
    """What a run did after its guard ended it. Some frameworks hand a guard's exception to the model, and go on."""

    model_calls: int = 0
    tool_calls: int = 0
    cost_usd: float | None = None  # None where no model call has a price

    def __bool__(self) -> bool:
        return bool(self.model_calls or self.tool_calls)


@dataclass(frozen=True)
class StopTarget:
    """The guarded runs that a stop applies to, and what their spans show of them."""

    run_keys: tuple[str, ...]  # empty where the agent has no guard
    call_keys: tuple[str, ...]  # by these, a worker that takes over recognizes the run before it has sent a span
    guard: GuardState
    obeyed: bool  # a guard has ended one of the runs because of an order
    is_ended_by_guards: bool  # each run's guard has ended it, for an order or by its own limits
    calls_since: CallsSince | None  # since a guard last ended one; None if none has
    may_go_on: bool  # a guard has refused a tool, and nothing shows yet what the framework did about that
    is_finished: bool  # it has answered, failed or been ended
    seems_finished: bool  # it may still resume, as after an approval

    @property
    def keys(self) -> tuple[str, ...]:
        return *self.run_keys, *self.call_keys

    @property
    def would_obey(self) -> bool:
        """Whether a guard would act on a stop that came now."""
        return self.guard in ("enforces", "tools_only") and not (self.is_finished or self.is_ended_by_guards)


def run_key(span: SpanFacts) -> str:
    return key_of(GUARDED_RUN, span.guarded_run)


def spans_of(task: Task) -> Iterator[SpanFacts]:
    return (span for trace in task.traces for span in trace.spans.values())


def target_of(alert: Alert, runs: Sequence[Run], tasks: Mapping[str, Task], now: float) -> StopTarget | None:
    """None when the alert's spans are gone. Where an alert compares two tasks, the later one is the target."""
    traces = {trace.trace_id: trace for run in runs for trace in run.traces}
    refs = (ref for ref in alert.evidence.spans if ref.trace_id in traces)
    evidence = [span for ref in refs if (span := traces[ref.trace_id].spans.get(ref.span_id))]
    if not evidence:
        return None
    task = tasks[max(evidence, key=lambda span: span.start).trace_id]
    run = next(run for run in runs if task in run.tasks)
    return target_around([span for span in evidence if tasks[span.trace_id] is task], run, task, now)


def target_around(seeds: Collection[SpanFacts], run: Run, task: Task, now: float) -> StopTarget:
    """The target made of the task's spans that are the work of the same run as one of `seeds`."""
    # Which spans are the target's.
    trace_ids = {trace.trace_id for trace in task.traces}
    calls = [call for call in run.calls if call.span.trace_id in trace_ids]
    spans = sorted(spans_of(task), key=lambda span: span.start)
    groups, seed_ids = _group_by_run(task, calls, spans), set(map(_id, seeds))
    own_ids = {_id(span) for group in groups if not seed_ids.isdisjoint(map(_id, group)) for span in group}
    own = [span for span in spans if _id(span) in own_ids]
    # What names it.
    guarded_runs = list({span.guarded_run: span for span in reversed(own) if span.guarded_run}.values())[:MAX_RUNS]
    call_ids = [call.call_id for call in calls if _id(call.span) in own_ids and is_random(call.call_id, call.name)]
    # What its guard did, and what came after.
    has_other_guards = any(span.guarded_run and _id(span) not in own_ids for span in spans)
    guard = _guard_state(own, own if has_other_guards else spans, has_turns=bool(task.turns))
    ending = next((span for span in reversed(own) if _is_ending(span, guard)), None)
    if ending and guard == "tools_only":  # its model calls carry no guard's id, so any in its process count
        unguarded = (group for group in groups if not any(span.guarded_run for span in group))
        own_ids |= {_id(span) for group in unguarded for span in group if span.process == ending.process}
    since = _calls_since(ending, task.turns, calls, own_ids) if ending else None
    ended_runs = {span.guarded_run for span in _last_steps(own) if span.guard == "stopped"}
    is_ended_by_guards = bool(guarded_runs) and all(span.guarded_run in ended_runs for span in guarded_runs)
    # Whether it is over. With no root span around it, a model call may be one turn of a chat, or one of many tries.
    last = max(task.traces, key=lambda trace: trace.end)
    closed_root = last.root if last.root and not last.root.model and last.looks_finished() else None
    has_answered = bool(last.turns) and last.turns[-1].model.requests == ()
    may_go_on = bool(ending and guard == "tools_only" and not closed_root and not _is_quiet_since(ending, spans, now))
    is_finished = bool(closed_root and (has_answered or closed_root.failed))
    is_finished |= is_ended_by_guards and not since and not may_go_on
    is_idle = now - max(span.received for span in spans if _id(span) in own_ids) > IDLE
    return StopTarget(
        run_keys=tuple(map(run_key, guarded_runs)),
        call_keys=tuple(key_of(CALL, call_id) for call_id in dict.fromkeys(call_ids[-MAX_CALLS:])),
        guard=guard,
        obeyed=any(span.obeyed and span.guard == "stopped" for span in own),
        is_ended_by_guards=is_ended_by_guards,
        calls_since=since,
        may_go_on=may_go_on,
        is_finished=is_finished,
        seems_finished=is_finished or last.looks_finished() or is_idle,
    )


def _guard_state(own: Spans, nearby: Spans, *, has_turns: bool) -> GuardState:
    """The spans of a guard that only observes name no run, so they are looked for in `nearby`."""
    if any(span.guard in ("observed", "observes") for span in nearby):
        return "observes"
    if not any(span.guarded_run for span in own):
        return "none"
    if {span.guard for span in _last_steps(own)} == {"not_listening"}:
        return "not_listening"
    return "tools_only" if has_turns and not any(span.model and span.guarded_run for span in own) else "enforces"


def _last_steps(spans: Spans) -> Collection[SpanFacts]:
    """For each guarded run, the last call that its guard let through, or the span that says it ended the run."""
    steps = (span for span in spans if span.guarded_run and not span.open_call and not _why_prevented(span))
    return {span.guarded_run: span for span in steps}.values()


def _is_ending(span: SpanFacts, guard: GuardState) -> bool:
    """OpenAI Agents can be ended only after a tool, so there the refused call that follows the guard's span counts."""
    return span.guard == "stopped" or (guard == "enforces" and _why_prevented(span) == RUN_STOPPED)


def _why_prevented(span: SpanFacts) -> str:
    return span.tool.outcome.prevented if span.tool and span.tool.outcome else ""


def _is_quiet_since(ending: SpanFacts, spans: Spans, now: float) -> bool:
    is_in_call = any(span.open_call and span.start > ending.start for span in spans)
    return not is_in_call and now - max(span.received for span in spans) > QUIET_PERIOD


def _calls_since(ending: SpanFacts, turns: Sequence[Turn], calls: list[Call], ids: set[tuple[str, str]]) -> CallsSince:
    """The tools that one response asked for are one step, so those asked for before the ending don't count."""
    later = [turn for turn in turns if turn.span.start > ending.start and _id(turn.span) in ids]
    asked_later = (call for call in calls if not call.turn or call.turn.span.start > ending.start)
    tools = (execution.span for call in asked_later for execution in call.executions)
    tool_count = sum(span.start > ending.start and _id(span) in ids for span in tools)
    return CallsSince(len(later), tool_count, total_cost(later))


def _group_by_run(task: Task, calls: list[Call], spans: Spans) -> Sequence[Spans]:
    index = {_id(span): at for at, span in enumerate(spans)}
    pairs = ((_id(one), _id(other)) for one, other in _same_run_pairs(task, calls, spans))
    return connected(spans, ((index[one], index[other]) for one, other in pairs if one in index and other in index))


def _same_run_pairs(task: Task, calls: list[Call], spans: Spans) -> Iterator[tuple[SpanFacts, SpanFacts]]:
    # Spans of one guarded run, and two spans of one call.
    first: dict[str, SpanFacts] = {}
    yield from ((first.setdefault(span.guarded_run, span), span) for span in spans if span.guarded_run)
    steps: list[Turn | Execution] = [*task.turns, *(step for trace in task.traces for step in trace.executions)]
    yield from ((step.span, duplicate) for step in steps for duplicate in step.duplicate_spans)
    # A turn, and the one that continues it.
    for turn in task.turns:
        before = turn.previous
        if before and before.segment == turn.segment and _may_be_one_run(before.span, turn.span):
            yield before.span, turn.span
    yield from ((before.span, turn.span) for before, turn in pairwise(task.turns) if _resumes(turn, before))
    # A turn, and the tools that it asked for. Two runs may both number their calls from `call_0`.
    for call in calls:
        for tool in (*call.executions, *call.blocked):
            if call.turn and (is_random(call.call_id, call.name) or _may_be_one_run(call.turn.span, tool.span)):
                yield call.turn.span, tool.span


def _resumes(turn: Turn, before: Turn) -> bool:
    """Whether it reads, in a new trace, the results that `before` asked for. Ids like `call_0` leave no `previous`."""
    if turn.previous or turn.span.trace_id == before.span.trace_id or turn.user_turn != before.user_turn:
        return False
    answered = {answer.call_id for answer in turn.model.prompt.answers} if turn.model.prompt else set()
    return any(request.call_id in answered for request in before.model.requests or ())


def _may_be_one_run(one: SpanFacts, other: SpanFacts) -> bool:
    """Two guarded runs in one trace and process are separate agents, and neither continues the other."""
    is_elsewhere = (one.trace_id, one.process) != (other.trace_id, other.process)
    return is_elsewhere or len({one.guarded_run, other.guarded_run} - {""}) < 2


def _id(span: SpanFacts) -> tuple[str, str]:
    return span.trace_id, span.span_id
