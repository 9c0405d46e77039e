"""Some gateways and stream readers record `{}` for every call. Taken at their word, all calls would be equal."""

from collections import defaultdict, deque
from collections.abc import Sequence

from loopwatch_collector.model.facts import Arguments
from loopwatch_collector.model.run import Call, Turn


def correct_blank_arguments(calls: Sequence[Call]) -> None:
    """Takes the real arguments from the next prompt. Where they were lost for good, they become unknown."""
    blank = [call for call in calls if call.arguments and call.arguments.is_empty and not _ran_with_its_own(call)]
    if not blank:
        return
    in_prompts = _in_next_prompts(calls)
    recovered = {call: found for call in blank if (found := in_prompts.get(call)) and not found.is_empty}
    nothing_has_arguments = all(
        not call.executions and (not call.arguments or call.arguments.is_empty) for call in calls
    )
    by_tool: dict[str, list[Call]] = defaultdict(list)
    for call in blank:
        by_tool[call.name].append(call)
    for same_tool in by_tool.values():
        is_disproved = not recovered.keys().isdisjoint(same_tool)
        if is_disproved or _had_arguments(same_tool, nothing_has_arguments):
            for call in same_tool:
                call.arguments, call.was_blank = recovered.get(call), True
                for execution in (*call.executions, *call.blocked):
                    execution.args_hash = call.args_hash


def _ran_with_its_own(call: Call) -> bool:
    return any(execution.tool.arguments for execution in call.executions)


def _in_next_prompts(calls: Sequence[Call]) -> dict[Call, Arguments | None]:
    """Requests that share a name and an id are matched in order."""
    listed: dict[Turn, dict[tuple[str, str], deque[Arguments | None]]] = {}
    found = {}
    for call in calls:
        if (reader := call.read_by) and (prompt := reader.model.prompt) and prompt.requests:
            if reader not in listed:
                listed[reader] = defaultdict(deque)
                for request in prompt.requests:
                    listed[reader][request.name, request.call_id].append(request.arguments)
            if same := listed[reader][call.name, call.call_id] or listed[reader][call.name, ""]:
                found[call] = same.popleft()
    return found


def _had_arguments(same_tool: Sequence[Call], nothing_has_arguments: bool) -> bool:
    outcomes = [outcome for call in same_tool if (outcome := call.outcome) and not outcome.prevented]
    needs = {call.needs_arguments for call in same_tool}
    if True in needs:
        # A model can really leave out what is required, and then every such call fails.
        return not outcomes or not all(outcome.failed for outcome in outcomes)
    # With no schema and no tool span, only the results can tell: the same call would not always bring news.
    results = [outcome.stable_hash for outcome in outcomes if outcome.stable_hash and not outcome.waiting]
    return nothing_has_arguments and needs == {None} and 1 < len(results) == len(set(results))
