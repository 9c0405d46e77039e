"""The rows of `tool_loop`, over the calls of one agent. The guard compares calls with the same code.

Each row takes steps in order and yields the groups of steps that it fires on, in time linear in their number.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from loopwatch_collector.identity.hashing import differ
from loopwatch_collector.model.facts import Outcome

LONGEST_CYCLE = 5


@dataclass(frozen=True)
class LoopLimits:
    repeats: int = 3  # twice is a double check
    rounds: int = 3
    scattered: int = 5
    same_error: int = 4  # three tries is how a model finds the right arguments
    failures: int = 5
    invalid: int = 3
    attempts: int = 3
    patience: int = 20


@dataclass(slots=True, eq=False)
class Step:
    """One call, reduced to what is compared."""

    tool: str
    arguments: str | None  # unknown arguments equal nothing
    outcome: Outcome | None
    turn: int
    limits: LoopLimits
    writes: bool = False
    polls: bool = False
    sleeps: bool = False
    never_ran: bool = False
    futile_attempts: int = 0  # executions in a row that failed on an error that cannot pass

    @property
    def call(self) -> tuple[str, str] | None:
        return (self.tool, self.arguments) if self.arguments else None

    @property
    def result(self) -> str | None:
        return self.outcome.stable_hash if self.outcome else None

    @property
    def failed(self) -> bool:
        return self.outcome is not None and self.outcome.failed

    @property
    def changed_something(self) -> bool:
        return self.writes and not self.failed


Group = list[Step]


def waiting(steps: Sequence[Step]) -> set[Step]:
    """The calls that wait for something: they say so, the settings say so, or a sleep is next to them."""
    sleeps = {index for index, step in enumerate(steps) if step.sleeps}
    return {
        step
        for index, step in enumerate(steps)
        if step.polls
        or index in sleeps
        or (not step.writes and step.outcome and step.outcome.waiting)
        or (not step.writes and (index - 1 in sleeps or index + 1 in sleeps))
    }


def moving(steps: Sequence[Step]) -> set[Step]:
    """The calls whose result differs from the last time. Once it has, an unknown result is taken to differ too."""
    moved: set[Step] = set()
    last: dict[tuple[str, str], tuple[str | None, bool]] = {}
    for step in steps:
        if call := step.call:
            result, was_moving = last.get(call, (None, False))
            is_moving = differ(result, step.result) if step.result else was_moving
            last[call] = step.result or result, is_moving
            if is_moving:
                moved.add(step)
    return moved


def in_a_row_or_cycle(steps: Sequence[Step], *, early: bool = False) -> Iterator[Group]:
    """`early` fires as the last round begins, for a guard that is to keep it from running."""
    patient, moved = waiting(steps), moving(steps)
    calls = [None if step in patient else step.call for step in steps]
    for size in range(1, LONGEST_CYCLE + 1):
        start = 0
        for at in range(size, len(steps) + 1):
            if at < len(steps) and calls[at] and calls[at] == calls[at - size]:
                step = steps[at]
                changed = differ(step.result, steps[at - size].result) if step.result else step in moved
                if step.writes or not changed:
                    continue
            if at - start >= 2 * size and (size == 1 or len(set(calls[start : start + size])) > 1):
                one_round = steps[start : start + size]
                rounds = one_round[0].limits.repeats if size == 1 else max(each.limits.rounds for each in one_round)
                if at - start >= (size * (rounds - 1) + 1 if early else size * rounds):
                    yield list(steps[start:at])
            start = at - size + 1


def scattered(steps: Sequence[Step]) -> Iterator[Group]:
    patient = waiting(steps)
    groups: dict[object, Group] = defaultdict(list)
    for step in steps:
        key = step.call, step.result
        if step.changed_something:
            own = groups.pop(key, [])
            yield from (group for group in groups.values() if len(group) >= group[0].limits.scattered)
            groups = defaultdict(list, {key: own} if own else {})
        if step.call and step.result and step not in patient:
            groups[key].append(step)
    yield from (group for group in groups.values() if len(group) >= group[0].limits.scattered)


def one_error(steps: Sequence[Step], *, same_arguments: bool = False) -> Iterator[Group]:
    errors_of: dict[str, dict[object, Group]] = defaultdict(lambda: defaultdict(list))
    groups: list[Group] = []
    for step in steps:
        if not step.failed:
            groups += errors_of.pop(step.tool, {}).values()
        elif step.result and (step.arguments or not same_arguments):
            errors_of[step.tool][step.result, same_arguments and step.arguments].append(step)
    groups += [group for errors in errors_of.values() for group in errors.values()]
    yield from (group for group in groups if _turns(group) >= group[0].limits.same_error)


def only_failures(steps: Sequence[Step]) -> Iterator[Group]:
    turns = [list(calls) for _, calls in groupby(steps, key=lambda step: step.turn)]
    for failing, stretch in groupby(turns, key=lambda calls: all(step.failed for step in calls)):
        group = [step for calls in stretch for step in calls]
        if failing and _turns(group) >= max(step.limits.failures for step in group):
            yield group


def never_runs(steps: Sequence[Step]) -> Iterator[Group]:
    groups: dict[object, Group] = defaultdict(list)
    for step in steps:
        if step.never_ran and step.call:
            groups[step.call].append(step)
    yield from (group for group in groups.values() if _turns(group) >= group[0].limits.invalid)


def futile_retries(steps: Sequence[Step]) -> Iterator[Group]:
    yield from ([step] for step in steps if step.futile_attempts >= step.limits.attempts)


def out_of_patience(steps: Sequence[Step]) -> Iterator[Group]:
    """Paging and polling. A call that is merely repeated between new work, like a test between edits, is neither."""
    patient, moved = waiting(steps), moving(steps)
    polls: dict[object, Group] = defaultdict(list)
    pages: dict[object, Group] = defaultdict(list)
    groups: list[Group] = []
    seen = set()
    for step in steps:
        if not step.sleeps and (step.call is None or step.call not in seen):
            groups += pages.values()
            pages.clear()
        if step.changed_something and not step.polls:
            groups += polls.values()
            polls.clear()
        if step.call:
            seen.add(step.call)
            (polls if step in patient and not step.sleeps else pages)[step.call].append(step)
    for group in (*groups, *polls.values(), *pages.values()):
        if len(group) >= group[0].limits.patience and (group[0] in patient or not moved.isdisjoint(group)):
            yield group


def _turns(group: Group) -> int:
    return len({step.turn for step in group})
