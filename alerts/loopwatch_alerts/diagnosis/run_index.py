"""Look-ups in a run that are made once, however many alerts it has."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from loopwatch_alerts.diagnosis.hand_offs import may_hand_off
from loopwatch_alerts.model.alert import Clue, ClueKind, SpanRef
from loopwatch_collector.model.facts import Outcome, SpanFacts
from loopwatch_collector.model.run import Call, Execution, Run, Turn


class Try(NamedTuple):
    """One execution of a call, or the request of a call that has none."""

    call: Call
    execution: Execution | None

    @property
    def span(self) -> SpanFacts:
        return self.execution.span if self.execution else self.call.span

    @property
    def outcome(self) -> Outcome | None:
        """The model is told only of a call's last execution."""
        is_earlier = self.execution is not None and self.execution is not self.call.executions[-1]
        return self.execution.tool.outcome if self.execution and is_earlier else self.call.outcome


def tries_of(call: Call) -> list[Try]:
    return [Try(call, execution) for execution in call.executions] or [Try(call, None)]


def ref_of(span: SpanFacts) -> SpanRef:
    return SpanRef(span.trace_id, span.span_id)


class RunIndex:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.numbers = {turn: number for number, turn in enumerate(run.turns, 1)}
        self.turns = {ref_of(turn.span): turn for turn in run.turns}
        self.following = {turn.previous: turn for turn in reversed(run.turns) if turn.previous}
        self.previous = {turn: turn.previous for turn in run.turns if turn.previous} | self._started_over()
        self.tries: dict[SpanRef, list[Try]] = defaultdict(list)  # a model span stands for its untraced calls
        self._first_setbacks: dict[tuple[str, bool], Call] = {}
        for call in run.calls:
            for each in tries_of(call):
                self.tries[ref_of(each.span)].append(each)
            if (outcome := call.outcome) and (outcome.failed or outcome.is_empty):
                self._first_setbacks.setdefault((call.name, outcome.failed), call)

    def _started_over(self) -> dict[Turn, Turn]:
        """A prompt that is only a summary looks like a side call, until the turn before it is never taken up again."""
        return {
            turn: last
            for last, turn in pairwise(self.run.turns)
            if not turn.previous
            and last not in self.following
            and (last.agent, last.span.parent_id) == (turn.agent, turn.span.parent_id)
            and last.span.end <= turn.span.start
        }

    @cached_property
    def handing_off(self) -> set[Turn]:
        return {call.turn for call in self.run.calls if call.turn and may_hand_off(call)}

    def first_setbacks_read_by(self, turn: Turn) -> Iterator[Call]:
        """Of each tool's first error and first empty result, those that are new in this turn's prompt."""
        return (call for call in self._first_setbacks.values() if call.read_by is turn)

    def clue_about(self, kind: ClueKind, text: str, tried: Try) -> Clue:
        ref = ref_of(tried.span)
        return Clue(kind, text, ref, self.tries[ref].index(tried))

    def try_behind(self, clue: Clue) -> Try | None:
        together = self.tries.get(clue.span, [])
        return together[clue.place] if clue.place is not None and clue.place < len(together) else None
