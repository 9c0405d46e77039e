"""Calls that ran with no span: those of a hand-written loop, and those that the provider ran itself."""

from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from loopwatch_collector.model.facts import ToolCall
from loopwatch_collector.model.run import Call, Execution, Turn


def find_untraced(calls: Sequence[Call]) -> list[Execution]:
    """Sets `untraced` and `never_ran` of each call whose result the model was shown, and that no span traced."""
    answered = [call for call in calls if call.shown and not call.executions]
    tools_are_traced = bool(answered) and any(call.executions for call in calls)
    numbers: Counter[Turn] = Counter()
    found = []
    for call in answered:
        if call.turn is None or call.prevented:
            continue
        numbers[call.turn] += 1
        call.never_ran = _was_refused(call, call.turn, tools_are_traced)
        if not call.never_ran:
            call.untraced = _execution(call, call.turn, numbers[call.turn])
            found.append(call.untraced)
    return found


def _was_refused(call: Call, turn: Turn, tools_are_traced: bool) -> bool:
    if call.by_provider:
        return False
    if (call.arguments and call.arguments.broken) or call.name in turn.model.tools_not_listed:
        return True
    # Where tools have spans, an error without one is the framework's, such as a failed validation.
    return bool(call.answer and call.answer.failed and (call.answer.rejected or tools_are_traced))


def _execution(call: Call, turn: Turn, number: int) -> Execution:
    """Its stand-in span lies at the end of the model call that asked for it, and has that span's id and a number."""
    tool = ToolCall(call.name, call.call_id, call.arguments, outcome=call.answer)
    span = replace(
        turn.span,
        span_id=f"{turn.span.span_id}.{number}",
        name=call.name,
        start=turn.span.end,
        failed=bool(call.answer and call.answer.failed),
        model=None,
        tool=tool,
    )
    return Execution(span, tool, args_hash=call.args_hash, is_traced=False)
