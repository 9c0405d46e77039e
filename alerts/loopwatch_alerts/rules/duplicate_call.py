"""One response asks for the same call more than once, under different ids, and the copies run."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise

from pydantic import Field

from loopwatch_alerts.patterns.effects import has_random_result, is_incremental, makes_media
from loopwatch_alerts.patterns.jobs import Callers, Job, Jobs
from loopwatch_alerts.patterns.responses import responses_of
from loopwatch_alerts.patterns.tool_names import delegates, may_repeat, sets_state, undoes
from loopwatch_alerts.rules.rule import Cause, Context, Finding, Rule, ToolCounter
from loopwatch_alerts.rules.tuning import RuleSettings, Tuning
from loopwatch_collector.identity.hashing import without_fields
from loopwatch_collector.model.run import Call, Run, Turn
from loopwatch_collector.runs.resuming import runs_through


class DuplicateCallSettings(RuleSettings):
    copies: int = Field(2, ge=2)  # including the original


CAUSES = {
    "every_call_twice": Cause(
        "In several responses, each call is there exactly twice.",
        "Something between the model and your code doubles the calls. Check the proxy and the code that joins a "
        "stream's pieces, and drop calls with the same name and arguments before running them.",
    ),
    "repeated_batch": Cause(
        "One response holds several different calls, each more than once.",
        "The model repeats its own list. Drop calls with the same name and arguments before running them, and limit "
        "the calls of one response.",
    ),
    "repeated_call": Cause(
        "One response holds one call more than once.",
        "Drop calls with the same name and arguments before running them, or turn parallel tool calls off.",
    ),
}
MIN_LIST_LENGTH = 3  # different calls
Copies = list[Call]


def judge(runs: Sequence[Run], context: Context) -> Iterator[Finding]:
    for run in runs:
        if found := _duplicates(run, context):
            jobs, inner_turns = Jobs(run), _turns_inside(run)
            incidents: dict[Job, list[Copies]] = defaultdict(list)
            for copies in found:
                incidents[jobs.of(copies[0])].append(copies)
            sizes = Counter(call.turn_number for call in run.calls)
            yield from (_finding(run, sets, sizes, inner_turns, context) for sets in incidents.values())


def _duplicates(run: Run, context: Context) -> list[Copies]:
    responses: dict[int, list[Call]] = defaultdict(list)
    for call, response in responses_of(run).items():
        responses[response].append(call)
    sure: list[Copies] = []
    equal: list[Copies] = []
    agreement: Counter[str] = Counter()  # by tool: sets of copies with equal results, minus those with different ones
    for calls in (calls for calls in responses.values() if len(calls) > 1):
        sets = list(_copies(calls, calls[0].service, context))
        is_repeated_list = _is_repeated_list([copies for copies, _ in sets], calls)
        for copies, tuning in sets:
            name, results = copies[0].name, {_result(call) for call in copies}
            if _writes(copies[0], tuning) and not makes_media(name):
                sure.append(copies)
            elif is_incremental(name) or has_random_result(name):
                continue
            elif is_repeated_list and not makes_media(name):
                sure.append(copies)
            elif len(results - {None}) > 1:
                agreement[name] -= 1
            elif None not in results:
                agreement[name] += 1
                equal.append(copies)
    found = sure + [copies for copies in equal if agreement[copies[0].name] > 0]
    return sorted(found, key=lambda copies: copies[0].turn_number)


def _result(call: Call) -> str | None:
    """Media is compared by its full hash, since the stable hash drops ids and two images may differ only in those."""
    outcome = call.outcome
    if not outcome or outcome.unrecorded:
        return None
    return outcome.hash if makes_media(call.name) else outcome.stable_hash


def _is_repeated_list(sets: list[Copies], calls: list[Call]) -> bool:
    """Whether the model emitted its whole list of calls again, as in `a b c a b c`.

    Those are duplicates even if their results differ. A model that wants several tries asks for `a a b b c c`.
    """
    if len(sets) < (2 if all(delegates(copies[0].name) for copies in sets) else MIN_LIST_LENGTH):
        return False
    position = {call: at for at, call in enumerate(calls)}
    return max(position[copies[0]] for copies in sets) < min(position[copies[1]] for copies in sets)


def _copies(calls: list[Call], service: str, context: Context) -> Iterator[tuple[Copies, Tuning]]:
    """The calls of one response that ran with the same arguments."""
    tunings = {call.name: context.policy.tuning(service, call.name) for call in calls}
    ran = [(call, call.arguments) for call in calls if call.arguments and _ran(call)]
    keys = [(call.name, without_fields(arguments, tunings[call.name].ignore_arguments)) for call, arguments in ran]
    times = Counter(keys)
    same: dict[object, Copies] = defaultdict(list)
    changes = removals = 0
    for key, (call, _) in zip(keys, ran, strict=True):
        tuning = tunings[call.name]
        if times[key] > 1:
            # Repeating a read or a setting is fine after any change. Repeating a creation is fine only after a removal.
            is_lasting = _writes(call, tuning) and not sets_state(call.name) and not undoes(call.name)
            same[key, removals if is_lasting else changes].append(call)
        elif tuning.writes or is_incremental(call.name):
            changes, removals = changes + 1, removals + undoes(call.name)
    for copies in same.values():
        tuning = tunings[copies[0].name]
        are_enough = len(copies) >= tuning.settings(RULE.name, DuplicateCallSettings).copies
        are_apart = all(later.requested or later.call_id != earlier.call_id for earlier, later in pairwise(copies))
        if tuning.is_on(RULE.name) and are_enough and are_apart:
            yield copies, tuning


def _ran(call: Call) -> bool:
    """Whether the call really ran.

    If the request was not captured, a failed call is skipped: the next may be a retry.
    """
    return bool(runs_through(call)) and bool(call.requested or not (call.outcome and call.outcome.failed))


def _writes(call: Call, tuning: Tuning) -> bool:
    return tuning.writes and not may_repeat(call.name, call.arguments)


def _turns_inside(run: Run) -> dict[Call, list[Turn]]:
    """The model calls that each tool call made, as a sub-agent does, at any depth."""
    callers = Callers(run)
    inside: dict[Call, list[Turn]] = defaultdict(list)
    for turn in run.turns:
        caller = callers.of(turn.span)
        while caller and turn not in inside[caller][-1:]:
            inside[caller].append(turn)
            caller = callers.of(caller.span)
    return inside


def _finding(
    run: Run, sets: list[Copies], sizes: Counter[int], inner_turns: dict[Call, list[Turn]], context: Context
) -> Finding:
    def writes(copies: Copies) -> bool:
        return _writes(copies[0], context.policy.tuning(copies[0].service, copies[0].name))

    calls = [call for copies in sets for call in copies]
    worst = max(sets, key=lambda copies: (writes(copies), len(copies)))
    tool = f"the write {worst[0].name}" if writes(worst) else worst[0].name
    several = f"{len(calls)} calls ran beside a copy of themselves in the same response, among them {tool}."
    return Finding(
        RULE.name,
        worst[0].service,
        several if len(sets) > 1 else f"One response asked for {tool} {len(calls)} times, and every copy ran.",
        [call.span for call in calls],
        worst[0].name,
        len(calls),
        _cause(sets, sizes),
        wasted=list({turn: None for copies in sets for call in copies[1:] for turn in inner_turns.get(call, ())}),
        # A late model span may show separate responses, and a copy that is still running may return something else.
        tentative=not any(all(call.requested and call.shown for call in copies) for copies in sets),
    )


def _cause(sets: list[Copies], sizes: Counter[int]) -> str:
    sets_in = Counter(copies[0].turn_number for copies in sets)
    only_pairs = all(len(copies) == 2 for copies in sets)
    if only_pairs and sum(2 * pairs == sizes[response] for response, pairs in sets_in.items()) > 1:
        return "every_call_twice"
    return "repeated_batch" if max(sets_in.values()) > 1 else "repeated_call"


RULE = Rule(
    "duplicate_call",
    "Duplicate call",
    "One response asks for the same call more than once, and the copies run.",
    "warning",
    judge,
    causes=CAUSES,
    settings=DuplicateCallSettings,
    per_tool=True,
    counter=ToolCounter("copied_calls", "Calls found to have run as copies within one response."),
    count_label="Calls",
    mark="duplicate",
    chart="duplicates",
    is_trouble=True,
)
