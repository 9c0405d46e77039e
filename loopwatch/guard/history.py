"""One agent's calls, and whether the next would be a loop by the patterns of `tool_loop`."""

from collections import deque
from dataclasses import replace

from loopwatch_alerts.patterns import repeats
from loopwatch_alerts.patterns.repeats import Group
from loopwatch_alerts.patterns.steps import Step

REMEMBERED_STEPS = 200


class History:
    def __init__(self) -> None:
        self._steps: deque[Step] = deque(maxlen=REMEMBERED_STEPS)
        self._hand_offs: set[Step] = set()  # those that took effect, as far as was known when they were made
        self._blocked: set[object] = set()  # the calls of the loop that was last refused

    def add(self, step: Step, *, is_compared: bool) -> None:
        self._steps.append(step)
        self._blocked.clear()
        if not is_compared:
            self._hand_offs = {step, *self._hand_offs.intersection(self._steps)}

    def remove(self, step: Step) -> None:
        self._steps = deque((each for each in self._steps if each is not step), maxlen=REMEMBERED_STEPS)

    def forget_writes(self) -> None:
        self._steps = deque((each for each in self._steps if not each.changed_something), maxlen=REMEMBERED_STEPS)

    def is_news(self, step: Step) -> bool:
        """Whether no other call has had this one's result."""
        return all(each is step or each.outcome != step.outcome for each in self._steps)

    def loop_of(self, step: Step, *, is_compared: bool) -> Group:
        """The calls that this one would repeat, if it returns what it did last time."""
        # Another call that was held back has changed nothing.
        steps = [each for each in self._steps if each.call == step.call or not _was_held_back(each)]
        compared = [each for each in steps if each.failed or each not in self._hand_offs]
        earlier = [each for each in compared if step.call and each.call == step.call]
        if not earlier or not (is_compared or earlier[-1].failed):
            return []
        if step.call in self._blocked:  # or the other half of a cycle would carry it on
            return earlier
        expected = replace(step, outcome=earlier[-1].outcome)
        if earlier[-1].turn == step.turn and not step.writes:
            steps = [*(each for each in compared if each.turn == step.turn), expected]
        else:
            steps = _without_copies([*compared, expected])
        # Where its result has just changed, it may well change again, so only those that were seen count.
        unsure = len(earlier) > 1 and earlier[-1].result != earlier[-2].result
        scattered = (group for group in repeats.scattered(steps) if len(group) - unsure >= step.limits.scattered)
        rows = repeats.in_a_row_or_cycle(steps, early=True), scattered, repeats.out_of_patience(steps)
        for group in (group for row in rows for group in row):
            # A call that is still running has shown nothing yet.
            if group[-1] is expected and all(each.outcome for each in group):
                self._blocked = {each.call for each in group}
                return group[:-1]
        return []


def _without_copies(steps: Group) -> Group:
    """Copies within one response count once among the turns. A write does its harm each time."""
    first: dict[object, Step] = {}
    return [
        step for step in steps if step.writes or not step.call or first.setdefault((step.turn, step.call), step) is step
    ]


def _was_held_back(step: Step) -> bool:
    return bool(step.outcome and step.outcome.prevented)
