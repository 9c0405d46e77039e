"""Patterns in which a run goes in circles with no exact repeat. The `agent_loop` rule and the guard share them.

Each pattern takes a run's model calls in order, as `progress` assessed them, and yields the circles that it finds.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from loopwatch_alerts.patterns.progress import MIN_MEANINGFUL_WORDS, Progress, by_agent, by_team, is_verdict
from loopwatch_alerts.patterns.steps import ModelStep, ToolStep
from loopwatch_collector.identity.sketches import minhashes


@dataclass(frozen=True)
class CircleLimits:
    """How many repetitions of each kind make a circle."""

    reworded: int = 5
    handoffs: int = 4
    chat: int = 6
    compactions: int = 2
    fruitless: int = 10


@dataclass(frozen=True)
class Circle:
    """One detected circle, and its cause."""

    cause: str
    moves: Sequence[ModelStep]  # the model calls that made no progress
    steps: Sequence[ToolStep] = field(default_factory=tuple)  # the repeated tool calls, and the first one


def circles_in(judged: Sequence[Progress], limits: CircleLimits) -> Iterator[Circle]:
    for agent_turns in by_agent(judged):
        yield from context_lost(agent_turns, limits)
    for team_turns in by_team(judged):
        yield from reworded_calls(team_turns, limits)
    yield from idle_rounds(judged, limits)


def reworded_calls(team_turns: Sequence[Progress], limits: CircleLimits) -> Iterator[Circle]:
    """Five of ten turns with calls are stale, and most of those five are reworded rather than exact repeats.

    A stuck agent sometimes finds something new by chance, so that alone doesn't reset the count. A change that it makes
    does, and so does a new message.
    """
    window = 2 * limits.reworded
    stale: list[tuple[int, Progress]] = []
    circle: list[Progress] = []
    turns = 0  # with calls
    for turn in team_turns:
        turns += bool(turn.stale or turn.fresh)
        if turn.has_input or turn.changes or (stale and turns - stale[-1][0] >= window):
            yield from _reworded_circle(circle)
            stale, circle = [], []
        if turn.is_stale:
            stale.append((turns, turn))
            last = [earlier for number, earlier in stale[-limits.reworded :] if turns - number < window]
            if circle:
                circle.append(turn)
            elif len(last) == limits.reworded and 2 * sum(map(_is_reworded, last)) > len(last):
                circle = last
    yield from _reworded_circle(circle)


def _is_reworded(turn: Progress) -> bool:
    return any(step.call != earlier.call for step, earlier in turn.stale.items())


def _reworded_circle(circle: Sequence[Progress]) -> Iterator[Circle]:
    # In a large team, each member may well look the same thing up once.
    if circle and _any_recurs([turn.move.agent for turn in circle]):
        steps = [next(iter(circle[0].stale.values())), *(step for turn in circle for step in turn.stale)]
        yield Circle("reworded_call", [turn.move for turn in circle], list(dict.fromkeys(steps)))


def context_lost(agent_turns: Sequence[Progress], limits: CircleLimits) -> Iterator[Circle]:
    """The prompt is compacted mid-task, and until the next compaction the agent only rereads what it had read."""
    stretches: list[list[Progress]] = [[]]
    size, is_working = 0, False
    for turn in agent_turns:
        move = turn.move
        if move.steps:
            if move.prompt_size is not None and move.prompt_size < size:
                stretches += [[]] if is_working else [[], []]  # an empty stretch separates two jobs
            stretches[-1].append(turn)
            size, is_working = move.prompt_size or 0, True
        elif not move.heard:
            is_working = False  # a final answer; a compaction's summary would follow a request for one
    for is_lost, same in groupby(stretches[1:-1], key=_only_rereads):
        lost = list(same)
        if is_lost and len(lost) >= limits.compactions:
            ongoing = stretches[-1] if lost[-1] is stretches[-2] else []
            rereads = [turn for stretch in (*lost, ongoing) for turn in stretch if turn.stale]
            yield Circle("context_lost", [turn.move for turn in rereads], [s for turn in rereads for s in turn.stale])


def _only_rereads(stretch: Sequence[Progress]) -> bool:
    stale, fresh = sum(len(turn.stale) for turn in stretch), sum(len(turn.fresh) for turn in stretch)
    return stale > 0 and stale >= 4 * fresh and not any(turn.changes for turn in stretch)


def idle_rounds(judged: Sequence[Progress], limits: CircleLimits) -> Iterator[Circle]:
    """Agents keep handing off or chatting, and none of them does or says anything new."""
    routes: set[tuple[str, str, bytes | str | None]] = set()
    idle: list[Progress] = []
    repeated: set[ToolStep] = set()  # hand-offs along a route that was already taken
    for turn in judged:
        for step in _hand_offs(turn):
            route = turn.move.agent, step.tool, (step.wording and step.wording.names) or step.arguments
            repeated.update([step] if route in routes else [])
            routes.add(route)
        only_repeats = len(turn.stale) + len(_hand_offs(turn)) == len(turn.move.steps)
        is_idle = only_repeats and not _has_new_text(turn)
        if turn.has_input or not is_idle:
            yield from _idle_circle(idle, repeated, limits)
            idle = []
        if is_idle:
            idle.append(turn)
    yield from _idle_circle(idle, repeated, limits)


def _hand_offs(turn: Progress) -> list[ToolStep]:
    return [step for step in turn.move.steps if step.hands_off]


def _has_new_text(turn: Progress) -> bool:
    """Whether the response says something new. Short text beside a tool call doesn't count."""
    said = turn.move.said
    return turn.says_new and not (turn.move.steps and said and len(minhashes(said.words)) < 2 * MIN_MEANINGFUL_WORDS)


def _idle_circle(idle: Sequence[Progress], repeated: set[ToolStep], limits: CircleLimits) -> Iterator[Circle]:
    hand_offs = [step for turn in idle for step in _hand_offs(turn)]
    # In a large team, every member may hand off or agree once in a useful round, so someone must also recur.
    if sum(step in repeated for step in hand_offs) >= limits.handoffs and _any_recurs([s.tool for s in hand_offs]):
        moves = [turn.move for turn in idle]
        began = next(at for at, move in enumerate(moves) if not repeated.isdisjoint(move.steps))
        yield Circle("handoff_cycle", moves[began:], hand_offs)
        return
    for _, stretch in groupby(idle, key=lambda turn: bool(turn.stale)):
        talk = [turn.move for turn in stretch if _only_talks(turn)]
        in_prose = [move for move in talk if move.said and not is_verdict(move.said)]
        talk = in_prose if len({move.agent for move in in_prose}) > 1 else talk  # a moderator doesn't count
        if len(talk) >= limits.chat and _any_recurs([move.agent for move in talk]):
            yield Circle("chat_circle", talk)


def _only_talks(turn: Progress) -> bool:
    said = turn.move.said
    return turn.converses and not (turn.has_input or turn.move.steps) and bool(said and said.hash)


def _any_recurs(names: Sequence[str]) -> bool:
    """One of them comes three times, or they come twice on average."""
    times = Counter(names)
    return max(times.values()) >= min(3, len(names)) or len(names) >= 2 * len(times)
