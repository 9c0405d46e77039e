"""The ways in which a run goes round with no exact repeat. The rule `agent_loop` and the guard share them.

Each pattern takes a run's moves in order, as `progress` judged them, and yields the circles that it finds.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from loopwatch_alerts.patterns.progress import TELLING_WORDS, Progress, by_agent
from loopwatch_alerts.patterns.steps import Move, Step
from loopwatch_collector.identity.sketches import marks


@dataclass(frozen=True)
class CircleLimits:
    reworded: int = 5
    handoffs: int = 4
    chat: int = 6
    compactions: int = 2


@dataclass(frozen=True)
class Circle:
    cause: str
    moves: Sequence[Move]  # those that brought nothing
    steps: Sequence[Step] = field(default_factory=tuple)  # what went round, with the call that it began with


def circles_in(judged: Sequence[Progress], limits: CircleLimits) -> Iterator[Circle]:
    for own in by_agent(judged):
        yield from context_lost(own, limits)
        yield from reworded_calls(own, limits)
    yield from idle_rounds(judged, limits)


def reworded_calls(own: Sequence[Progress], limits: CircleLimits) -> Iterator[Circle]:
    """Five of ten turns with calls are stale, and most of those five are reworded and not merely repeated.

    A stuck agent does stumble on something new now and then, so that alone doesn't start the count again. A change
    that it makes does, and so does a new message.
    """
    reach = 2 * limits.reworded
    stale: list[tuple[int, Progress]] = []
    circle: list[Progress] = []
    turns = 0
    for each in own:
        turns += bool(each.stale or each.fresh)
        if each.has_input or each.changes or (stale and turns - stale[-1][0] >= reach):
            yield from _reworded_circle(circle)
            stale, circle = [], []
        if each.is_stale:
            stale.append((turns, each))
            last = [one for number, one in stale[-limits.reworded :] if turns - number < reach]
            if circle:
                circle.append(each)
            elif len(last) == limits.reworded and 2 * sum(map(_is_reworded, last)) > len(last):
                circle = last
    yield from _reworded_circle(circle)


def _is_reworded(each: Progress) -> bool:
    return any(step.call != earlier.call for step, earlier in each.stale.items())


def _reworded_circle(circle: Sequence[Progress]) -> Iterator[Circle]:
    if circle:
        steps = [next(iter(circle[0].stale.values())), *(step for each in circle for step in each.stale)]
        yield Circle("reworded_call", [each.move for each in circle], list(dict.fromkeys(steps)))


def context_lost(own: Sequence[Progress], limits: CircleLimits) -> Iterator[Circle]:
    """The prompt shrinks in the middle of the work, and until it next does the agent only reads what it had read."""
    stretches: list[list[Progress]] = [[]]
    size, is_working = 0, False
    for each in own:
        move = each.move
        if move.steps:
            if move.prompt_size is not None and move.prompt_size < size:
                stretches += [[]] if is_working else [[], []]  # an empty one parts two jobs
            stretches[-1].append(each)
            size, is_working = move.prompt_size or 0, True
        elif not move.heard:
            is_working = False  # it gave its answer; a summary is asked for with a message
    for is_lost, same in groupby(stretches[1:-1], key=_only_rereads):
        lost = list(same)
        if is_lost and len(lost) >= limits.compactions:
            ongoing = stretches[-1] if lost[-1] is stretches[-2] else []
            again = [each for stretch in (*lost, ongoing) for each in stretch if each.stale]
            yield Circle("context_lost", [each.move for each in again], [s for each in again for s in each.stale])


def _only_rereads(stretch: Sequence[Progress]) -> bool:
    stale, fresh = sum(len(each.stale) for each in stretch), sum(len(each.fresh) for each in stretch)
    return stale > 0 and stale >= 4 * fresh and not any(each.changes for each in stretch)


def idle_rounds(judged: Sequence[Progress], limits: CircleLimits) -> Iterator[Circle]:
    """No agent does or says anything new, while they hand the work round or talk."""
    routes: set[tuple[str, str, bytes | str | None]] = set()
    idle: list[Progress] = []
    repeated: set[Step] = set()  # hand-offs along a way that was taken before
    for each in judged:
        for step in _hand_offs(each):
            route = each.move.agent, step.tool, (step.wording and step.wording.names) or step.arguments
            repeated.update([step] if route in routes else [])
            routes.add(route)
        only_repeats = len(each.stale) + len(_hand_offs(each)) == len(each.move.steps)
        is_idle = only_repeats and not _speaks_to_the_point(each)
        if each.has_input or not is_idle:
            yield from _idle_circle(idle, repeated, limits)
            idle = []
        if is_idle:
            idle.append(each)
    yield from _idle_circle(idle, repeated, limits)


def _hand_offs(each: Progress) -> list[Step]:
    return [step for step in each.move.steps if step.hands_off]


def _speaks_to_the_point(each: Progress) -> bool:
    """A line that goes with a call is only manners."""
    said = each.move.said
    return each.says_new and not (each.move.steps and said and len(marks(said.words)) < 2 * TELLING_WORDS)


def _idle_circle(idle: Sequence[Progress], repeated: set[Step], limits: CircleLimits) -> Iterator[Circle]:
    hand_offs = [step for each in idle for step in _hand_offs(each)]
    # Many members can each go through one hand-off, or agree once, in a round that does bring something.
    if sum(step in repeated for step in hand_offs) >= limits.handoffs and _comes_round([s.tool for s in hand_offs]):
        moves = [each.move for each in idle]
        began = next(at for at, move in enumerate(moves) if not repeated.isdisjoint(move.steps))
        yield Circle("handoff_cycle", moves[began:], hand_offs)
        return
    for _, stretch in groupby(idle, key=lambda each: bool(each.stale)):
        talk = [each.move for each in stretch if _only_talks(each)]
        if len(talk) >= limits.chat and _comes_round([move.agent for move in talk]):
            yield Circle("chat_circle", talk)


def _only_talks(each: Progress) -> bool:
    said = each.move.said
    return each.converses and not (each.has_input or each.move.steps) and bool(said and said.hash)


def _comes_round(names: Sequence[str]) -> bool:
    return max(Counter(names).values()) >= min(3, len(names))
