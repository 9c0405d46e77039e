"""What a run did after its guard ended it.

A guard can only raise an exception or refuse a call. CrewAI and Strands hand a tool's exception to the model, and so
may any loop, so the guard's mark alone doesn't show that the run is over.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from loopwatch_collector.model.facts import SpanFacts
from loopwatch_collector.model.run import Call, Turn, total_cost


@dataclass(frozen=True)
class CallsSince:
    model_calls: int = 0
    tool_calls: int = 0
    cost_usd: float | None = None  # None where no model call has a price

    def __bool__(self) -> bool:
        return bool(self.model_calls or self.tool_calls)


def calls_since(
    mark: int, turns: Sequence[Turn], calls: Sequence[Call], is_of_run: Callable[[SpanFacts], bool]
) -> CallsSince:
    """Those begun after `mark`, in ns. The tools that one response asked for are one step, which is not cut short."""
    later = [turn for turn in turns if turn.span.start > mark and is_of_run(turn.span)]
    asked_later = (call for call in calls if not call.turn or call.turn.span.start > mark)
    executions = (execution.span for call in asked_later for execution in call.executions)
    return CallsSince(len(later), sum(span.start > mark and is_of_run(span) for span in executions), total_cost(later))
