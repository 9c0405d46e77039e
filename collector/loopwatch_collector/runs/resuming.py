"""An execution that waited for input or approval, and the one that took it up, are one run of the tool."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from loopwatch_collector.identity.call_ids import is_random
from loopwatch_collector.model.run import Call, Execution

# Their span of a paused tool has no sign but the missing result.
SILENT_SCOPES = ("openinference.instrumentation.openai_agents", "strands")
Ran = tuple[Call, Execution]


def mark_pauses(calls: Sequence[Call]) -> None:
    by_request: dict[object, list[Ran]] = defaultdict(list)
    for call in calls:
        if any(each.tool.paused or not each.tool.outcome for each in call.executions) or call.call_id in by_request:
            request = call.call_id if is_random(call.call_id, call.name) else call
            by_request[request] += [(call, each) for each in call.executions]
    for same_id in by_request.values():
        ran = {execution for _, execution in without_pauses(same_id)}
        for _, execution in same_id:
            execution.was_paused = execution not in ran


def without_pauses(same_id: Sequence[Ran]) -> Iterator[Ran]:
    """Takes the executions of one request, in time order."""
    with_results = {each.span.scope for _, each in same_id if each.tool.outcome and not each.failed}
    for at, (call, execution) in enumerate(same_id):
        scope = execution.span.scope
        lacks_result = not execution.tool.outcome and (scope in with_results or scope.startswith(SILENT_SCOPES))
        following = same_id[at + 1][1] if at + 1 < len(same_id) else None
        if not (execution.tool.paused or (lacks_result and following and _is_taken_up(call, execution, following))):
            yield call, execution


def _is_taken_up(call: Call, execution: Execution, following: Execution) -> bool:
    """By a later invocation of the same framework, and before the model has read a result."""
    first, later = execution.span, following.span
    was_read = call.read_by is not None and call.read_by.span.start < later.start
    is_later_invocation = first.end <= later.start and first.parent_id != later.parent_id
    return first.scope == later.scope and is_later_invocation and not was_read


def runs_through(call: Call) -> list[Execution]:
    """Each time that the tool ran to its end."""
    if len(call.executions) < 2:
        return [each for each in call.runs if not each.tool.paused]
    return [each for _, each in without_pauses([(call, each) for each in call.executions])]
