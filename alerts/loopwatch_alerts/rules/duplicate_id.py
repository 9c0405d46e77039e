"""One requested call ran more than once."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice, pairwise

from loopwatch_alerts.rules.rule import Cause, Context, Finding, Rule, ToolCounter
from loopwatch_collector.identity.call_ids import is_random
from loopwatch_collector.identity.hashing import differ
from loopwatch_collector.model.run import Call, Run
from loopwatch_collector.runs.cached_answers import is_cached
from loopwatch_collector.runs.inner_spans import is_mcp_request
from loopwatch_collector.runs.resuming import Ran, runs_through, without_pauses

DUPLICATE_WINDOW_NS = 24 * 3600 * 10**9
CAUSES = {
    "tool_registered_twice": Cause("The tool definitions name the tool twice.", "Register the tool once."),
    "model_repeated_id": Cause(
        "One response holds the id twice.", "De-duplicate the model's tool calls by id before executing them."
    ),
    "concurrent_workers": Cause(
        "The executions overlap, in different processes.",
        "Take a lock on the conversation id, so that one worker runs it at a time.",
    ),
    "replayed": Cause(
        "It ran again in another trace, or the same id was issued again.",
        "Record the ids of handled calls, and resume from a checkpoint instead of replaying the history.",
    ),
    "double_executor": Cause(
        "One request, in one trace.",
        "Two layers execute tools, such as the framework and your own loop. Let one do it.",
    ),
    "unknown": Cause(
        "The model's output can't be seen.",
        "Capture the model's output to learn the cause. Until then, skip a call whose id was already executed.",
    ),
}


def judge(runs: Sequence[Run], context: Context) -> Iterator[Finding]:
    incidents: dict[tuple[str, str, str], list[list[Ran]]] = defaultdict(list)
    for service, same_id in _sharing_an_id(runs, context):
        if context.policy.tuning(service, same_id[0][0].name).is_on(RULE.name):
            for duplicates in _duplicates(same_id):
                # A replayed history repeats many calls, and is one incident.
                incidents[service, duplicates[0][1].span.trace_id, _cause(duplicates)].append(duplicates)
    traces = (trace for run in runs for trace in run.traces if trace.turns) if incidents else ()
    last_turns = {trace.trace_id: trace.turns[-1].span.start for trace in traces}
    for (service, _, cause), sets in incidents.items():
        yield _finding(service, cause, sets, context, last_turns)


def reusing_ids(runs: Sequence[Run]) -> set[str]:
    """The services that gave one random-looking id to different calls."""
    first: dict[tuple[str, str], Call] = {}
    found = set()
    for run in runs:
        for call in run.calls:
            service = call.service
            earlier = first.setdefault((service, call.call_id), call)
            is_other = earlier is not call and (earlier.name != call.name or differ(earlier.args_hash, call.args_hash))
            if is_other and call.requested and earlier.requested and is_random(call.call_id, call.name):
                found.add(service)
    return found


def _sharing_an_id(runs: Sequence[Run], context: Context) -> Iterator[tuple[str, list[Ran]]]:
    by_id: dict[tuple[str, str, str], list[Ran]] = defaultdict(list)
    executions = Counter([call.call_id for run in runs for call in run.calls for _ in call.executions])
    for run in runs:
        before_gaps = {turn.previous for turn in run.turns if turn.after_gap}
        for call in run.calls:
            if executions[call.call_id] < 2:
                continue
            service = call.service
            # A response cache gives every caller the same call ids, so a repeated read is expected.
            reads_anew = is_cached(call.turn) and not context.policy.tuning(service, call.name).writes
            if service not in context.reusing_ids and is_random(call.call_id, call.name) and not reads_anew:
                by_id[service, call.name, call.call_id] += [(call, execution) for execution in call.executions]
            elif 0 < call.requested < len(runs_through(call)) and call.turn not in before_gaps:
                trace_id = call.executions[0].span.trace_id
                yield service, [(call, run) for run in call.executions if call.call_id or run.span.trace_id == trace_id]
    yield from ((service, same_id) for (service, _, _), same_id in by_id.items() if len(same_id) > 1)


def _duplicates(same_id: list[Ran]) -> Iterator[list[Ran]]:
    """Each execution that did not fail, with those that repeat it."""
    open_sets: dict[str | None, list[Ran]] = {}
    found = []
    for ran in without_pauses(sorted(same_id, key=lambda ran: (ran[1].span.start, ran[1].span.span_id))):
        execution = ran[1]
        key = execution.args_hash
        if key not in open_sets:  # unknown arguments, or those sealed with another key, match anything
            key = next((other for other in islice(reversed(open_sets), 8) if not differ(other, key)), key)
        earlier = open_sets.get(key)
        if earlier and execution.span.start - earlier[-1][1].span.start <= DUPLICATE_WINDOW_NS:
            earlier.append(ran)
        elif not execution.failed:
            open_sets[key] = [ran]
            found.append(open_sets[key])
    yield from (duplicates for duplicates in found if len(duplicates) > 1)


def _cause(duplicates: list[Ran]) -> str:
    calls = list(dict.fromkeys(call for call, _ in duplicates))
    spans = [execution.span for _, execution in duplicates]
    requests = [call for call in calls if call.requested]
    evidence = {
        "tool_registered_twice": any(call.turn and call.name in call.turn.model.tools_listed_twice for call in calls),
        "model_repeated_id": any(call.requested > 1 for call in calls),
        "concurrent_workers": any(b.start < a.end and a.process != b.process for a, b in pairwise(spans)),
        "replayed": len({span.trace_id for span in spans}) > 1 or len(requests) > 1,
        "double_executor": len(requests) == 1,
    }
    return next((cause for cause, holds in evidence.items() if holds), "unknown")


def _finding(service: str, cause: str, sets: list[list[Ran]], context: Context, last_turns: dict[str, int]) -> Finding:
    worst = max(sets, key=lambda same: (context.policy.tuning(service, same[0][0].name).writes, len(same)))
    call = worst[0][0]
    others = f", and {len(sets) - 1} more calls ran again with it" if len(sets) > 2 else ""
    others = ", and so did one more call" if len(sets) == 2 else others
    asked_again = (again.turn for same in sets for again, _ in same if again.requested and again is not same[0][0])
    return Finding(
        RULE.name,
        service,
        f"One call to {call.name} ran {len(worst)} times{others}.",
        [execution.span for same in (worst, *(s for s in sets if s is not worst)) for _, execution in same],
        call.name,
        len(worst),
        cause,
        wasted=list(dict.fromkeys(filter(None, asked_again))),
        tentative=all(_may_be_disproved(same, service, context, last_turns) for same in sets),
        call_id=call.call_id or None,
    )


def _may_be_disproved(duplicates: list[Ran], service: str, context: Context, last_turns: dict[str, int]) -> bool:
    """A late model span may hold a second request, or a late span may show that one execution wraps the other."""
    (call, first), (_, last) = duplicates[0], duplicates[-1]
    if service in context.reusing_ids or not is_random(call.call_id, call.name):
        return True
    if any(is_mcp_request(execution.span) for _, execution in duplicates):  # its tool's span may come from elsewhere
        return True
    outer, inner = first.span, last.span
    if outer.trace_id == inner.trace_id and inner.end <= outer.end and inner.parent_id != outer.parent_id:
        return True
    # That request might also give the same id to other arguments.
    are_known = all(e.tool.arguments or e.tool.stamped_hash or len(c.executions) <= c.requested for c, e in duplicates)
    return not are_known and last_turns.get(inner.trace_id, 0) < inner.start


RULE = Rule(
    "duplicate_id",
    "Duplicate execution",
    "A call that the model asked for once ran twice within 24 hours.",
    "critical",
    judge,
    causes=CAUSES,
    per_tool=True,
    counter=ToolCounter("duplicate_calls", "Calls found to have run more than once."),
    count_label="Executions",
    mark="duplicate",
    chart="duplicates",
    is_trouble=True,
    find_reusing_ids=reusing_ids,
)
