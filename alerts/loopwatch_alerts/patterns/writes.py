"""Groups a run's writes into sets of duplicates: the times that one job did, or may have done, the same thing."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple, Protocol

from loopwatch_alerts.patterns.effects import is_safe_to_retry
from loopwatch_alerts.patterns.jobs import Job, Jobs
from loopwatch_alerts.patterns.repeated_writes import MAX_STEPS, Repeat, can_be_duplicate, judge_repeat, unseen_action
from loopwatch_alerts.patterns.responses import responses_of
from loopwatch_alerts.patterns.steps import LoopLimits, ToolStep
from loopwatch_alerts.patterns.tool_names import adds, undoes
from loopwatch_collector.identity.hashing import without_fields
from loopwatch_collector.identity.sketches import minhashes
from loopwatch_collector.model.facts import SpanFacts
from loopwatch_collector.model.run import Call, Run
from loopwatch_collector.runs.resuming import runs_through

MIN_SENTENCE_WORDS = 3  # fewer may be only an id, which differs each time


class Traits(Protocol):
    """The settings of a tool that matter here."""

    @property
    def writes(self) -> bool: ...
    @property
    def polls(self) -> bool: ...
    @property
    def ignore_arguments(self) -> tuple[str, ...]: ...


class Write(NamedTuple):
    """One execution of a write that succeeded, or may have."""

    call: Call
    span: SpanFacts
    unclear: bool  # it ended in an error, such as a timeout, but may have succeeded
    response: int | None  # shared by the calls of one response


@dataclass(eq=False)
class SameWrites:
    """A write and its duplicates, if any."""

    job: Job
    arguments: str  # their hash, without the ignored ones
    target: str  # the same without their prose; empty if they have no prose, or nothing else
    calls: Sequence[Call]  # all of the job's
    writes: list[Write] = field(default_factory=list)
    is_undone: bool = False  # the job went on to remove something
    position: int = 0  # the number of the job's calls up to and including the last of these

    @property
    def call(self) -> Call:
        return self.writes[0].call


def same_writes(run: Run, traits_of: Callable[[str], Traits]) -> list[SameWrites]:
    traits = {name: traits_of(name) for name in {call.name for call in run.calls}}
    if not any(tool.writes for tool in traits.values()):
        return []
    jobs, responses, found = Jobs(run), responses_of(run), []
    latest: dict[tuple[Job, object], SameWrites] = {}
    calls_of: dict[Job, list[Call]] = defaultdict(list)
    undone_at: dict[Job, int] = {}

    @cache
    def step_of(call: Call) -> ToolStep:
        own = traits[call.name]
        step = ToolStep.of(
            call.name,
            call.arguments,
            call.turn_number,
            LoopLimits(),
            writes=own.writes,
            polls=own.polls,
            ignored=own.ignore_arguments,
        )
        step.outcome, step.hands_off = call.outcome, step.hands_off or call in jobs.delegations
        return step

    for call in (call for call in run.calls if call.runs):
        calls = calls_of[job := jobs.of(call)]
        calls.append(call)
        if not traits[call.name].writes or not (writes := list(_writes_of(call, responses.get(call)))):
            continue
        if can_be_duplicate(step := step_of(call)):
            same = latest.get((job, step.call))
            if same is None or not _is_duplicate(same, calls, step_of):
                found.append(same := SameWrites(job, step.arguments or "", _target_of(call, traits[call.name]), calls))
                latest[job, step.call] = same
            same.writes += writes
            same.position = len(calls)
        if undoes(call.name):
            undone_at[job] = call.turn_number
    for same in found:
        same.is_undone = not undoes(same.call.name) and same.writes[-1].call.turn_number < undone_at.get(same.job, 0)
    return found


def _target_of(call: Call, traits: Traits) -> str:
    arguments = call.arguments
    if not (arguments and 0 < len(arguments.prose) < len(arguments.fields or ())):
        return ""
    return without_fields(arguments, traits.ignore_arguments, arguments.prose)


def _is_duplicate(same: SameWrites, calls: Sequence[Call], step_of: Callable[[Call], ToolStep]) -> bool:
    """Whether the last of a job's calls so far repeats these writes for no reason."""
    first, again = same.writes[-1], calls[-1]
    since = calls[max(same.position, len(calls) - MAX_STEPS) :]
    # A read in the same response had no result yet, so it can't have prompted the repeat.
    between = [step_of(call) for call in since[:-1] if call.turn_number < again.turn_number or not step_of(call).looks]
    between += [unseen_action() for call in since if call.after_gap]
    if adds(again.name) and started_over(first.call, again):  # the model knows nothing of what it did since
        between = [step for step in between if undoes(step.tool)]
    before = [step_of(call) for call in calls[max(same.position - MAX_STEPS, 0) : same.position]] if between else []
    repeat = judge_repeat(step_of(again), before, between, is_in_doubt=first.unclear)
    if repeat is Repeat.AFTER_NEWS:
        return not _ended_differently(first.call, again)
    return repeat is Repeat.NOTHING_NEW


def started_over(first: Call, again: Call) -> bool:
    """The prompt that led to the second call is no further on than the one that led to the first."""
    one, other = first.turn, again.turn
    if not (one and other) or one is other or one.user_turn != other.user_turn:
        return False
    before, after = one.model.prompt, other.model.prompt
    return bool(before and after and after.size <= before.size and after.answers == before.answers)


def _ended_differently(first: Call, again: Call) -> bool:
    """Two successes read alike, so results with no word in common are a success and a decline, in any language."""
    one, other = (minhashes(call.outcome.words if call.outcome else b"") for call in (first, again))
    return len(one) >= MIN_SENTENCE_WORDS and bool(other) and one.isdisjoint(other)


def _writes_of(call: Call, response: int | None) -> Iterator[Write]:
    """The call's attempts that may have succeeded, up to the first that certainly did."""
    attempts = runs_through(call)
    for attempt in attempts:
        outcomes = [attempt.tool.outcome, call.outcome] if attempt is attempts[-1] else [attempt.tool.outcome]
        errors = [outcome for outcome in outcomes if outcome and outcome.failed]
        span = attempt.span if attempt.is_traced else call.span
        if not errors:
            yield Write(call, span, unclear=False, response=response)
            return
        if any(error.unclear for error in errors) and not is_safe_to_retry(call.name, call.arguments):
            yield Write(call, span, unclear=True, response=response)
