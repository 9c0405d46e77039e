"""One agent's calls, and whether the next would be a loop by the patterns of `tool_loop`."""

from collections import deque
from dataclasses import replace

from loopwatch_alerts.patterns import repeats
from loopwatch_alerts.patterns.repeats import Group
from loopwatch_alerts.patterns.steps import ToolStep

MAX_HISTORY_STEPS = 200


class CallHistory:
    """One agent's latest tool calls."""

    def __init__(self) -> None:
        self._steps: deque[ToolStep] = deque(maxlen=MAX_HISTORY_STEPS)
        self._hand_offs: set[ToolStep] = set()  # those that took effect, as far as was known when they were made
        self._blocked: set[object] = set()  # the calls of the loop that was last refused

    def add(self, step: ToolStep, *, is_compared: bool) -> None:
        self._steps.append(step)
        self._blocked.clear()
        if not is_compared:
            self._hand_offs = {step, *self._hand_offs.intersection(self._steps)}

    def remove(self, step: ToolStep) -> None:
        self._steps = deque((past for past in self._steps if past is not step), maxlen=MAX_HISTORY_STEPS)

    def forget_writes(self) -> None:
        self._steps = deque((past for past in self._steps if not past.changed_something), maxlen=MAX_HISTORY_STEPS)

    def is_news(self, step: ToolStep) -> bool:
        """Whether no other call has had this one's result."""
        return all(past is step or past.outcome != step.outcome for past in self._steps)

    def loop_of(self, step: ToolStep, *, is_compared: bool) -> Group:
        """The calls that this one repeats. If it has yet to run, it is taken to return what it did last time."""
        # Other calls that were refused have changed nothing, so they don't interrupt a loop.
        steps = [past for past in self._steps if past.call == step.call or not _was_refused(past)]
        compared = [past for past in steps if past.failed or past not in self._hand_offs]
        earlier = [past for past in compared if step.call and past.call == step.call]
        if not earlier or not (is_compared or earlier[-1].failed):
            return []
        if step.call in self._blocked:  # otherwise the other calls of a refused cycle would continue it
            return earlier
        expected = step if step.outcome else replace(step, outcome=earlier[-1].outcome, seconds=earlier[-1].seconds)
        if earlier[-1].turn == step.turn and not step.writes:
            steps = [*(past for past in compared if past.turn == step.turn), expected]
        else:
            steps = _without_copies([*compared, expected])
        # Where its result has just changed, it may well change again, so only those that were seen count.
        unsure = len(earlier) > 1 and earlier[-1].result != earlier[-2].result
        scattered = (group for group in repeats.scattered(steps) if len(group) - unsure >= step.limits.scattered)
        rows = repeats.in_a_row_or_cycle(steps, early=True), scattered, repeats.out_of_patience(steps)
        for group in (group for row in rows for group in row):
            # A call that is still running has shown nothing yet.
            is_complete = group[-1] is expected and all(member.outcome for member in group)
            if is_complete and not repeats.is_worth_retrying(group, steps, step.limits.transient):
                self._blocked = {member.call for member in group}
                return group[:-1]
        return []


def _without_copies(steps: Group) -> Group:
    """Identical reads within one response count once. Identical writes all count, since each has its effect."""
    first: dict[object, ToolStep] = {}
    return [
        step for step in steps if step.writes or not step.call or first.setdefault((step.turn, step.call), step) is step
    ]


def _was_refused(step: ToolStep) -> bool:
    return bool(step.outcome and step.outcome.prevented)
