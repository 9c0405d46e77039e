"""The loop patterns of `tool_loop`, over the calls of one agent. The guard compares calls with the same code.

Each pattern takes steps in order and yields the groups of steps that it fires on, in time linear in their number.

In the examples, which use the default limits, a letter is a tool, `a1` and `a2` are calls of it with different
arguments, `a=x` gave the result x, `a!x` failed with the error x, `W` is a write, `S` a shell and `z` a sleep. The
other tools only look.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby

from loopwatch_alerts.patterns.steps import ToolStep, actions, waiting
from loopwatch_collector.identity.hashing import differ

MAX_CYCLE_LENGTH = 5
Group = list[ToolStep]


def moving(steps: Sequence[ToolStep]) -> set[ToolStep]:
    """The calls whose result differs from the last time. Once it has, an unknown result is taken to differ too,
    and an image that wasn't recorded always is.

    In `a=x a=x a=y a a=y` they are the third and the fourth.
    """
    moved: set[ToolStep] = set()
    last: dict[tuple[str, str], tuple[str | None, bool]] = {}
    for step in steps:
        if call := step.call:
            result, was_moving = last.get(call, (None, False))
            is_moving = differ(result, step.result) if step.result else was_moving
            last[call] = step.result or result, is_moving
            if is_moving or step.unrecorded:
                moved.add(step)
    return moved


def in_a_row_or_cycle(steps: Sequence[ToolStep], *, early: bool = False) -> Iterator[Group]:
    """One call, or a cycle of up to five, comes round again and again with no new result.

    For each size of cycle, every step is compared with the one that many before it, and a stretch lasts for as long
    as they match. Take `c a b a b a b d` with size 2. The first a and b match nothing, and are the first round. The
    next four steps each match, and d ends the stretch: `a b a b a b`, three rounds, which fires. In `a=x a=y a=y a=y`
    the second result is new, so the stretch begins there. A write matches whatever its result, unless only one of
    the two failed. A waiting call never matches.

    `early` fires as the last round begins, at `a b a b a`, so that a guard can prevent that round.
    """
    waits, moved = waiting(steps), moving(steps)
    calls = [None if step in waits else step.call for step in steps]
    for size in range(1, MAX_CYCLE_LENGTH + 1):
        start = 0
        for at in range(size, len(steps) + 1):
            if at < len(steps) and calls[at] and calls[at] == calls[at - size]:
                step = steps[at]
                changed = differ(step.result, steps[at - size].result) if step.result else step in moved
                if not changed or (step.writes and step.failed == steps[at - size].failed):
                    continue
            # The stretch ends here. A cycle of one call over and over was already found at size 1.
            if at - start >= 2 * size and (size == 1 or len(set(calls[start : start + size])) > 1):
                one_round = steps[start : start + size]
                rounds = one_round[0].limits.repeats if size == 1 else max(step.limits.rounds for step in one_round)
                if at - start >= (size * (rounds - 1) + 1 if early else size * rounds):
                    yield list(steps[start:at])
            start = at - size + 1


def scattered(steps: Sequence[ToolStep]) -> Iterator[Group]:
    """One call keeps giving one result, with other calls between.

       `a=x b a=x c a=x d a=x e a=x` fires on the five a. It doesn't with `W`, a new `S1` or a shell's new result in
    place of c: that may have changed the answer, so every count but its own starts again. A key press that is
    answered "ok" is not counted while a look at the screen keeps changing.
    """
    waits, acts, moved = waiting(steps), actions(steps), moving(steps)
    groups: dict[object, Group] = defaultdict(list)
    acknowledged: set[object] = set()
    seen: set[object] = set()
    for step in steps:
        key = step.call, step.result
        if step in acts or (step in moved and not step.looks and key not in seen):
            own = groups.pop(key, [])
            yield from (group for group in groups.values() if len(group) >= group[0].limits.scattered)
            groups = defaultdict(list, {key: own} if own else {})
        elif step in moved:
            effective, acknowledged = acknowledged, set()
            ended = [groups.pop(acknowledged_key, []) for acknowledged_key in effective]
            yield from (group for group in ended if group and len(group) >= group[0].limits.scattered)
        seen.add(key)
        if step.only_acknowledged:
            acknowledged.add(key)
        if step.call and step.result and step not in waits:
            groups[key].append(step)
    yield from (group for group in groups.values() if len(group) >= group[0].limits.scattered)


def one_error(steps: Sequence[ToolStep], *, same_arguments: bool = False) -> Iterator[Group]:
    """One tool keeps failing with one error, in different turns, and never succeeds between.

    `a1!x b a2!x a3!y a4!x a5!x` fires on the four that failed with x. With `same_arguments` it doesn't. A failing
    test that is rerun after each new fix starts its count again. A bare exit status or "not found" counts as the same
    error only with the same arguments.
    """
    acts = actions(steps)
    errors_of: dict[str, dict[object, Group]] = defaultdict(lambda: defaultdict(list))
    groups: list[Group] = []
    checks: set[str] = set()
    done: set[object] = set()
    for step in steps:
        if step in acts and (step.call is None or step.call not in done):
            for tool in checks:
                groups += errors_of.pop(tool, {}).values()
            checks.clear()
            done.add(step.call)
        by_call = same_arguments or not step.has_error or _is_not_found(step)
        if not step.failed:
            groups += errors_of.pop(step.tool, {}).values()
        elif step.result and (step.arguments or not by_call):
            errors_of[step.tool][step.result, by_call and step.arguments].append(step)
            checks.update([] if step.writes or step.never_ran else [step.tool])
    groups += [group for errors in errors_of.values() for group in errors.values()]
    yield from (group for group in groups if _turns(group) >= group[0].limits.same_error)


def only_failures(steps: Sequence[ToolStep]) -> Iterator[Group]:
    """Turn after turn has nothing but failures, whatever the tool or error.

    `a!x b!y c!x a!z d!y` fires if those are five turns. A turn with one success among its calls starts the count again,
    and so does an error that answers a new question.
    """
    answers = _answering_errors(steps)
    turns = [list(calls) for _, calls in groupby(steps, key=lambda step: step.turn)]
    for failing, stretch in groupby(
        turns, key=lambda calls: all(step.has_error and step not in answers for step in calls)
    ):
        group = [step for calls in stretch for step in calls]
        if failing and _turns(group) >= max(step.limits.failures for step in group):
            yield group


def _answering_errors(steps: Sequence[ToolStep]) -> set[ToolStep]:
    """A new id that is not found, and a command that exits with an error and new output, such as a failing test."""
    found, seen = set(), set[object]()
    for step in steps:
        if step.outcome and step.failed:
            has_run = step.outcome.exited or step.is_command
            if (step.call not in seen and _is_not_found(step)) or (has_run and step.result not in seen):
                found.add(step)
            seen.update((step.call, step.result))
    return found


def _is_not_found(step: ToolStep) -> bool:
    """A grep fails when nothing matches. For a write it is a real failure, as when an edit matches nothing."""
    is_missing = bool(step.outcome and (step.outcome.missing or (step.inspects and step.outcome.exited)))
    return bool(step.call) and is_missing and not (step.writes or step.never_ran)


def is_worth_retrying(group: Group, steps: Sequence[ToolStep], limit: int) -> bool:
    """Whether a group of these steps holds only errors that may pass, and fewer of them than `limit`.

    An agent that backs off between them has the patience of one that polls.
    """
    tries = [step for step in group if step.outcome and not step.sleeps]  # one with no outcome yet has not failed
    if not tries or not all(step.is_transient for step in tries):
        return False
    backs_off = 2 * len(waiting(steps).intersection(tries)) >= len(tries)
    return len(tries) < (tries[0].limits.patience if backs_off else limit)


def never_runs(steps: Sequence[ToolStep]) -> Iterator[Group]:
    """The model keeps making one request that can't run, such as one for a tool that doesn't exist.

    If there is no tool a, `a!x b a!y c a!z` fires on the three a, whatever their errors say.
    """
    groups: dict[object, Group] = defaultdict(list)
    for step in steps:
        if step.never_ran and step.call:
            groups[step.call].append(step)
    yield from (group for group in groups.values() if _turns(group) >= group[0].limits.invalid)


def futile_retries(steps: Sequence[ToolStep]) -> Iterator[Group]:
    """One request was retried on a permanent error. A single call that got a 404 three times is a group."""
    yield from ([step] for step in steps if step.futile_attempts >= step.limits.attempts)


def out_of_patience(steps: Sequence[ToolStep]) -> Iterator[Group]:
    """A call keeps waiting or paging, and brings no result that it has not brought before.

    Twenty polls `a=x z a=x z …` fire, and so do pages that have wrapped round, `a=1 a=2 … a=9 a=1 a=2 …`, after twenty
    more. A new result starts the count again. So does a write, and for pages any call that is new.
    """
    waits, moved = waiting(steps), moving(steps)
    polls: dict[object, Group] = defaultdict(list)
    pages: dict[object, Group] = defaultdict(list)
    groups: list[Group] = []
    results: dict[object, set[str | None]] = {}
    for step in steps:
        if not step.sleeps and (step.call is None or step.call not in results):
            groups += pages.values()
            pages.clear()
        if step.changed_something and not step.polls:
            groups += polls.values()
            polls.clear()
        if step.call:
            counts = polls if step in waits and not step.sleeps else pages
            known = results.setdefault(step.call, set())
            if step.unrecorded or (step.result not in known if step.result else step in moved):
                groups.append(counts.pop(step.call, []))
            known.add(step.result)
            counts[step.call].append(step)
    for group in filter(None, (*groups, *polls.values(), *pages.values())):
        if len(group) >= group[0].limits.patience and (group[0] in waits or not moved.isdisjoint(group[1:])):
            yield group


def _turns(group: Group) -> int:
    return len({step.turn for step in group})
