"""Which calls came in one response of the model."""

from loopwatch_collector.model.run import Call, Run


def responses_of(run: Run) -> dict[Call, int]:
    """Numbers each call by the response that asked for it. Calls whose response is unknown are left out.

    If the model's output was not captured, only a distinct id tells a call from a second execution. And a streamed
    response starts its tools before it ends, so a call that began during the next model call may belong to that one.
    """
    next_start = {turn.previous: turn.span.start for turn in reversed(run.turns)}
    return {
        call: call.turn_number
        for call in run.calls
        if call.requested or (call.turn and call.call_id and call.span.start < next_start.get(call.turn, float("inf")))
    }
