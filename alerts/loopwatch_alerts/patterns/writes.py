"""Sorts a run's writes into sets: the times that one job did, or may have done, the same thing."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from loopwatch_alerts.patterns.effects import is_safe_to_retry, looks_into
from loopwatch_alerts.patterns.jobs import Job, Jobs
from loopwatch_alerts.patterns.responses import responses_of
from loopwatch_alerts.patterns.tool_names import may_repeat, sets_state, undoes
from loopwatch_collector.identity.hashing import without_fields
from loopwatch_collector.model.facts import SpanFacts
from loopwatch_collector.model.run import Call, Run
from loopwatch_collector.runs.resuming import runs_through

CALLS_BEFORE_RETRY = 16  # among which a check is looked for


class Traits(Protocol):
    @property
    def writes(self) -> bool: ...
    @property
    def ignore_arguments(self) -> tuple[str, ...]: ...


class Write(NamedTuple):
    call: Call
    span: SpanFacts
    unclear: bool  # it ended in an error that leaves open whether it went through
    response: int | None  # shared by the calls of one response


@dataclass(eq=False)
class SameWrites:
    job: Job
    arguments: str  # their hash, without the ignored ones
    writes: list[Write] = field(default_factory=list)
    is_undone: bool = False  # the job went on to remove something
    position: int = 0  # of the last among the run's calls

    @property
    def call(self) -> Call:
        return self.writes[0].call


def same_writes(run: Run, traits_of: Callable[[str], Traits]) -> list[SameWrites]:
    traits = {name: traits_of(name) for name in {call.name for call in run.calls}}
    if not any(each.writes for each in traits.values()):
        return []
    jobs, responses, found = Jobs(run), responses_of(run), []
    latest: dict[tuple[Job, str, str], SameWrites] = {}
    last_write: dict[Job, Call] = {}
    undone_at: dict[Job, int] = {}

    def is_undone(same: SameWrites) -> bool:
        """What was taken away may rightly be made again."""
        return not undoes(same.call.name) and same.writes[-1].call.turn_number < undone_at.get(same.job, 0)

    for position, call in enumerate(run.calls):
        if not traits[call.name].writes or not (writes := list(_writes_of(call, responses.get(call)))):
            continue
        job = jobs.of(call)
        if call.arguments and not may_repeat(call.name, call.arguments):
            key = job, call.name, without_fields(call.arguments, traits[call.name].ignore_arguments)
            same = latest.get(key)
            if same and same.writes[-1].unclear:
                between = run.calls[max(same.position + 1, position - CALLS_BEFORE_RETRY) : position]
                same = None if _checked([each for each in between if not traits[each.name].writes], call) else same
            if same and sets_state(call.name) and (call.after_gap or last_write[job] is not same.writes[-1].call):
                same = None
            if same is None or is_undone(same):
                found.append(same := SameWrites(job, key[2]))
                latest[key] = same
            same.writes += writes
            same.position = position
        last_write[job] = call
        if undoes(call.name):
            undone_at[job] = call.turn_number
    for same in found:
        same.is_undone = is_undone(same)
    return found


def _writes_of(call: Call, response: int | None) -> Iterator[Write]:
    """Its attempts that may have gone through, up to the first that did."""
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


def _checked(reads: Sequence[Call], retry: Call) -> bool:
    """The agent looked whether the first had gone through, and knew the answer when it tried again."""
    answered = (read for read in reads if read.turn_number < retry.turn_number and read.runs)
    clear = (read for read in answered if not (read.outcome and read.outcome.unclear))
    return any(looks_into(read.name, read.arguments, retry.name, retry.arguments) for read in clear)
