"""Finds what a stop must name: the guarded runs behind an alert, and none of their neighbours.

Two agents share a trace, as guarded runs A and B. A loops, and is then taken up by another worker as guarded run C.
The alert's spans give A. C runs a call that A asked for, or carries A's conversation into a new trace, so it is named
too. B is not, and neither is the run that reads the user's next message.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from loopwatch_alerts.engine.lifecycle.incidents import IDLE, looks_finished
from loopwatch_alerts.engine.stops.calls_since import CallsSince, calls_since
from loopwatch_alerts.model.alert import Alert
from loopwatch_alerts.model.orders import GuardState
from loopwatch_collector.identity.call_ids import is_random
from loopwatch_collector.model.facts import SpanFacts
from loopwatch_collector.model.orders import CALL, GUARDED_RUN, key_of
from loopwatch_collector.model.run import Call, Execution, Run, Task, Turn
from loopwatch_collector.runs.connected import connected

MAX_RUNS, MAX_CALLS = 50, 8  # the latest; every guard of the service is sent them
RUN_STOPPED = "run_stopped"  # why a guard refuses a call once it has ended the run
QUIET_PERIOD = 30  # seconds; by then, a call that began after a refused tool has ended or been reported as open


@dataclass(frozen=True)
class Target:
    run_keys: tuple[str, ...]  # none where the agent has no guard
    call_keys: tuple[str, ...]  # by these, a worker knows the run before it has sent a span
    guard: GuardState
    obeyed: bool  # a guard has ended one of its runs for an order
    is_ended_by_guards: bool  # each of its guards has, for an order or of its own accord
    calls_since: CallsSince | None  # since a guard last did; None if none has
    may_go_on: bool  # a guard has refused a tool, and nothing shows yet what the framework made of that
    is_finished: bool  # it has answered, failed or been ended
    seems_finished: bool  # it may yet go on, as after an approval

    @property
    def keys(self) -> tuple[str, ...]:
        return *self.run_keys, *self.call_keys

    @property
    def would_obey(self) -> bool:
        """Whether a guard would act on a stop that came now."""
        return self.guard in ("enforces", "tools_only") and not (self.is_finished or self.is_ended_by_guards)


def run_key(span: SpanFacts) -> str:
    return key_of(GUARDED_RUN, span.guarded_run)


def target_of(alert: Alert, runs: Sequence[Run], tasks: Mapping[str, Task], now: float) -> Target | None:
    """None when its spans are gone. Of an alert that compares two tasks, the later one is the target."""
    traces = {trace.trace_id: trace for run in runs for trace in run.traces}
    refs = (ref for ref in alert.evidence.spans if ref.trace_id in traces)
    evidence = [span for ref in refs if (span := traces[ref.trace_id].spans.get(ref.span_id))]
    if not evidence:
        return None
    task = tasks[max(evidence, key=lambda span: span.start).trace_id]
    run = next(run for run in runs if task in run.tasks)
    return target_around([span for span in evidence if tasks[span.trace_id] is task], run, task, now)


def target_around(seeds: Collection[SpanFacts], run: Run, task: Task, now: float) -> Target:
    own = {trace.trace_id for trace in task.traces}
    calls = [call for call in run.calls if call.span.trace_id in own]
    spans = sorted((span for trace in task.traces for span in trace.spans.values()), key=lambda span: span.start)
    groups, wanted = _groups(spans, _ties(task, calls, spans)), set(map(_place, seeds))
    places = {_place(span) for group in groups if not wanted.isdisjoint(map(_place, group)) for span in group}
    members = [span for span in spans if _place(span) in places]
    latest = list({span.guarded_run: span for span in reversed(members) if span.guarded_run}.values())[:MAX_RUNS]
    call_ids = [c.call_id for c in calls if _place(c.span) in places and is_random(c.call_id, c.name)]
    has_neighbours = any(span.guarded_run and _place(span) not in places for span in spans)
    guard = _guard_of(members, members if has_neighbours else spans, has_turns=bool(task.turns))
    last = max(task.traces, key=lambda trace: trace.end)
    has_answered = bool(last.turns) and last.turns[-1].model.requests == ()
    # With no span around it, a model call that answers or fails may be one turn of a talk, or one of many tries.
    around = last.root if last.root and not last.root.model else None
    is_closed = bool(around and looks_finished(last))
    mark = _last_mark(members, guard)
    if mark and guard == "tools_only":
        places |= _unclaimed(groups, mark.process)
    since = calls_since(mark.start, task.turns, calls, lambda span: _place(span) in places) if mark else None
    may_go_on = bool(mark and guard == "tools_only" and not is_closed and not _is_quiet_since(mark, spans, now))
    ended = {span.guarded_run for span in _last_steps(members) if span.guard == "stopped"}
    is_ended_by_guards = bool(latest) and all(span.guarded_run in ended for span in latest)
    is_over = is_closed and (has_answered or bool(around and around.failed))
    is_finished = is_over or (is_ended_by_guards and not since and not may_go_on)
    last_heard = max(span.received for span in spans if _place(span) in places)
    return Target(
        run_keys=tuple(map(run_key, latest)),
        call_keys=tuple(key_of(CALL, call_id) for call_id in dict.fromkeys(call_ids[-MAX_CALLS:])),
        guard=guard,
        obeyed=any(span.obeyed and span.guard == "stopped" for span in members),
        is_ended_by_guards=is_ended_by_guards,
        calls_since=since,
        may_go_on=may_go_on,
        is_finished=is_finished,
        seems_finished=is_finished or looks_finished(last) or now - last_heard > IDLE,
    )


def _guard_of(members: Sequence[SpanFacts], with_marks: Sequence[SpanFacts], *, has_turns: bool) -> GuardState:
    """The marks of a guard that observes name no run, so they are looked for in `with_marks`."""
    if any(span.guard in ("observed", "observes") for span in with_marks):
        return "observes"
    if not any(span.guarded_run for span in members):
        return "none"
    if {span.guard for span in _last_steps(members)} == {"not_listening"}:
        return "not_listening"
    return "tools_only" if has_turns and not any(span.model and span.guarded_run for span in members) else "enforces"


def _last_steps(members: Sequence[SpanFacts]) -> Collection[SpanFacts]:
    """Of each guarded run, the last call that its guard let through, or the mark that it has ended the run."""
    steps = (span for span in members if span.guarded_run and not span.open_call and not _prevented(span))
    return {span.guarded_run: span for span in steps}.values()


def _last_mark(members: Sequence[SpanFacts], guard: GuardState) -> SpanFacts | None:
    """OpenAI Agents can be ended only after a tool, so its run ends with the refusal that follows the guard's mark."""
    for span in reversed(members):
        if span.guard == "stopped" or (guard == "enforces" and _prevented(span) == RUN_STOPPED):
            return span
    return None


def _unclaimed(groups: Iterable[Sequence[SpanFacts]], process: str) -> set[tuple[str, str]]:
    """A guard that sees only tools puts its id on no model call, so those that no other guard claims are its run's."""
    unguarded = (group for group in groups if not any(span.guarded_run for span in group))
    return {_place(span) for group in unguarded for span in group if span.process == process}


def _is_quiet_since(mark: SpanFacts, spans: Sequence[SpanFacts], now: float) -> bool:
    is_in_call = any(span.open_call and span.start > mark.start for span in spans)
    return not is_in_call and now - max(span.received for span in spans) > QUIET_PERIOD


def _prevented(span: SpanFacts) -> str:
    return span.tool.outcome.prevented if span.tool and span.tool.outcome else ""


def _groups(spans: list[SpanFacts], ties: Iterable[Sequence[SpanFacts]]) -> Sequence[Sequence[SpanFacts]]:
    index = {_place(span): at for at, span in enumerate(spans)}
    tied = ([index[place] for span in tie if (place := _place(span)) in index] for tie in ties)
    return connected(spans, ((tie[0], other) for tie in tied for other in tie[1:]))


def _ties(task: Task, calls: Sequence[Call], spans: Sequence[SpanFacts]) -> Iterator[Sequence[SpanFacts]]:
    """Sets of spans that are the work of one run."""
    first: dict[str, SpanFacts] = {}
    yield from ((first.setdefault(span.guarded_run, span), span) for span in spans if span.guarded_run)
    steps: list[Turn | Execution] = [*task.turns, *(each for trace in task.traces for each in trace.executions)]
    yield from ((step.span, *step.duplicate_spans) for step in steps)
    for turn in task.turns:
        before = turn.previous
        if before and before.segment == turn.segment and _may_be_one_run(before.span, turn.span):
            yield before.span, turn.span
    yield from ((before.span, turn.span) for before, turn in pairwise(task.turns) if _takes_up(turn, before))
    for call in calls:
        for each in (*call.executions, *call.blocked):
            # Neighbours may both count their ids from `call_0`.
            if call.turn and (is_random(call.call_id, call.name) or _may_be_one_run(call.turn.span, each.span)):
                yield call.turn.span, each.span


def _takes_up(turn: Turn, before: Turn) -> bool:
    """In a new trace, it reads the results that `before` asked for. Ids such as `call_0` give it no `previous`."""
    if turn.previous or turn.span.trace_id == before.span.trace_id or turn.user_turn != before.user_turn:
        return False
    answered = {answer.call_id for answer in turn.model.prompt.answers} if turn.model.prompt else set()
    return any(request.call_id in answered for request in before.model.requests or ())


def _may_be_one_run(one: SpanFacts, other: SpanFacts) -> bool:
    """Two guarded runs in one trace and process are neighbours."""
    is_elsewhere = (one.trace_id, one.process) != (other.trace_id, other.process)
    return is_elsewhere or len({one.guarded_run, other.guarded_run} - {""}) < 2


def _place(span: SpanFacts) -> tuple[str, str]:
    return span.trace_id, span.span_id
