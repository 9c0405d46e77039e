"""One run's calls, and whether the next would be a loop by the rows of `tool_loop`."""

from collections import deque
from dataclasses import replace

from loopwatch_alerts.patterns import repeats
from loopwatch_alerts.patterns.repeats import Group
from loopwatch_alerts.patterns.steps import Step

REMEMBERED_STEPS = 200


class History:
    def __init__(self) -> None:
        self._steps: deque[Step] = deque(maxlen=REMEMBERED_STEPS)
        self._blocked: set[object] = set()  # the calls of the loop that was last refused

    def add(self, step: Step) -> None:
        self._steps.append(step)
        self._blocked.clear()

    def remove(self, step: Step) -> None:
        self._steps = deque((each for each in self._steps if each is not step), maxlen=REMEMBERED_STEPS)

    def is_news(self, step: Step) -> bool:
        """Whether no other call has had this one's result."""
        return all(each is step or each.outcome != step.outcome for each in self._steps)

    def loop_of(self, step: Step) -> Group:
        """The calls that this one would repeat, if it returns what it did last time."""
        earlier = [each for each in self._steps if step.call and each.call == step.call]
        if not earlier:
            return []
        if step.call in self._blocked:  # or the other half of a cycle would carry it on
            return earlier
        expected = replace(step, outcome=earlier[-1].outcome)
        steps = [*self._steps, expected]
        rows = repeats.in_a_row_or_cycle(steps, early=True), repeats.scattered(steps), repeats.out_of_patience(steps)
        for group in (group for row in rows for group in row):
            # A call that is still running has shown nothing yet.
            if group[-1] is expected and all(each.outcome for each in group):
                self._blocked = {each.call for each in group}
                return group[:-1]
        return []
