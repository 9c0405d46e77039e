"""Finds what a stop must name: the guarded runs behind an alert, and none of their neighbours.

Two agents share a trace, as guarded runs A and B. A loops, and is then taken up by another worker as guarded run C.
The alert's spans give A. C runs a call that A asked for, or carries A's conversation into a new trace, so it is named
too. B is not, and neither is the run that reads the user's next message.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from loopwatch_alerts.engine.incidents import IDLE, looks_finished
from loopwatch_alerts.model.alert import Alert
from loopwatch_collector.identity.call_ids import is_random
from loopwatch_collector.model.facts import SpanFacts
from loopwatch_collector.model.orders import CALL, GUARDED_RUN, key_of
from loopwatch_collector.model.run import Call, Execution, Run, Task, Turn
from loopwatch_collector.runs.connected import connected

MOST_RUNS, MOST_CALLS = 50, 8  # the latest; every guard of the service is sent them


@dataclass(frozen=True)
class Target:
    run_keys: tuple[str, ...]  # none where the agent has no guard
    call_keys: tuple[str, ...]  # by these, a worker knows the run before it has sent a span
    only_observes: bool
    ended_by_guard: bool
    obeyed: bool  # a guard ended it for an order
    is_finished: bool  # it has answered, failed or been ended
    seems_finished: bool  # it may yet go on, as after an approval

    @property
    def keys(self) -> tuple[str, ...]:
        return *self.run_keys, *self.call_keys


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
    members = _members(seeds, spans, _ties(task, calls, spans))
    places = set(map(_place, members))
    latest = list({span.guarded_run: span for span in reversed(members) if span.guarded_run}.values())[:MOST_RUNS]
    call_ids = [c.call_id for c in calls if _place(c.span) in places and is_random(c.call_id, c.name)]
    stopped = {span.guarded_run for span in members if span.guard == "stopped"}
    ended_by_guard = bool(latest) and all(span.guarded_run in stopped for span in latest)
    has_neighbours = any(span.guarded_run and _place(span) not in places for span in spans)
    last = max(task.traces, key=lambda trace: trace.end)
    has_answered = bool(last.turns) and last.turns[-1].model.requests == ()
    # With no span around it, a model call that answers or fails may be one turn of a talk, or one of many tries.
    around = last.root if last.root and not last.root.model else None
    is_finished = ended_by_guard or bool(around and looks_finished(last) and (has_answered or around.failed))
    return Target(
        run_keys=tuple(map(run_key, latest)),
        call_keys=tuple(key_of(CALL, call_id) for call_id in dict.fromkeys(call_ids[-MOST_CALLS:])),
        only_observes=any(span.guard == "observed" for span in (members if has_neighbours else spans)),
        ended_by_guard=ended_by_guard,
        obeyed=any(span.obeyed and span.guard == "stopped" for span in members),
        is_finished=is_finished,
        seems_finished=is_finished or looks_finished(last) or now - max(span.received for span in members) > IDLE,
    )


def _members(
    seeds: Collection[SpanFacts], spans: list[SpanFacts], ties: Iterable[Sequence[SpanFacts]]
) -> list[SpanFacts]:
    index = {_place(span): at for at, span in enumerate(spans)}
    tied = ([index[place] for span in tie if (place := _place(span)) in index] for tie in ties)
    groups = connected(spans, ((tie[0], other) for tie in tied for other in tie[1:]))
    wanted = set(map(_place, seeds))
    found = (span for group in groups if not wanted.isdisjoint(map(_place, group)) for span in group)
    return sorted(found, key=lambda span: span.start)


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
    for call in calls:
        for each in (*call.executions, *call.blocked):
            # Neighbours may both count their ids from `call_0`.
            if call.turn and (is_random(call.call_id, call.name) or _may_be_one_run(call.turn.span, each.span)):
                yield call.turn.span, each.span


def _may_be_one_run(one: SpanFacts, other: SpanFacts) -> bool:
    """Two guarded runs in one trace and process are neighbours."""
    is_elsewhere = (one.trace_id, one.process) != (other.trace_id, other.process)
    return is_elsewhere or len({one.guarded_run, other.guarded_run} - {""}) < 2


def _place(span: SpanFacts) -> tuple[str, str]:
    return span.trace_id, span.span_id
