"""Finds where an agent stops learning, from the news in each turn's results. The rule and the guard share it.

A turn that brings nothing adds one to a score, and a turn with much news takes two off. The agent has stalled when the
score reaches the limit:

    new    90%  60%   0%   0%  10%  60%   0%   0%   0%
    score    0    0    1    2  2.5  0.5  1.5  2.5  3.5
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from loopwatch_alerts.patterns.news import News, TaskMemory
from loopwatch_alerts.patterns.progress import Progress
from loopwatch_alerts.patterns.steps import ModelStep, ToolStep, waiting
from loopwatch_collector.identity.sketches import MAX_MINHASHES

MAX_UNJUDGED = 3  # turns in a row; each further one takes a half off, so that a stall is one stretch


@dataclass(eq=False)
class Stall:
    """A stretch of turns that brought next to nothing."""

    moves: list[ModelStep] = field(default_factory=list)
    length: int = 0  # of those moves, how many lie before its score last reached the limit
    score: float = 0.0
    size: int = 0  # of its largest result


class Learner:
    """Follows one agent, a turn at a time."""

    def __init__(self, limit: int, *, only_exact: bool = False) -> None:
        """With `only_exact`, a turn adds to the score only if each result is exactly as an earlier one, and no "no"."""
        self._limit, self._only_exact = limit, only_exact
        self.stall, self._memory = Stall(), TaskMemory()
        self._last_step: list[ToolStep] = []
        self._only_acted = False  # in its last turn
        self._unjudged = 0

    def add(self, turn: Progress) -> News | None:
        """Takes a turn whose results have come. None if it has none that can be judged."""
        move = turn.move
        if turn.has_input and not turn.is_shown_a_page:
            self.stall, self._memory = Stall(), TaskMemory(move.heard)
        if not move.steps:
            self.stall = Stall() if turn.says_new else self.stall
            return None
        before, self._last_step = self._last_step, move.steps[-1:]
        waits = waiting([*before, *move.steps])
        judged = [step for step in move.steps if not (step.hands_off or step in waits)]
        is_exact = not turn.view and all(self._memory.has_had(step.content) and not _is_a_no(step) for step in judged)
        found = list(filter(None, map(self._memory.read, judged)))
        if judged and turn.view and turn.view.phrases:
            found.append(self._memory.knowledge.read(turn.view.phrases))
        says_little = all(news.size < MAX_MINHASHES for news in found)
        only_acted, self._only_acted = self._only_acted, says_little and any(map(_acts_blindly, judged))
        if not found:
            self._unjudged += 1
            self._score(move, -0.5 if self._unjudged > MAX_UNJUDGED else 0)
            return None
        sizes = [news.size for news in found]
        news = News(sum([news.share * news.size for news in found]) / sum(sizes), max(sizes))
        # The look after a click is that click's real result, so where it is unchanged it counts for both turns.
        is_unchanged = only_acted and all(each.is_same_look and each.size == MAX_MINHASHES for each in found)
        weight = 2 if is_unchanged or all(each.is_same_refusal for each in found) else 1
        weight *= is_exact or not self._only_exact
        self._unjudged, self.stall.size = 0, max(self.stall.size, news.size)
        self._score(move, news.gain * (weight if news.gain > 0 else news.size / self.stall.size))
        return news

    def _score(self, move: ModelStep, gain: float) -> None:
        stall = self.stall
        stall.score = min(stall.score + gain, self._limit)
        stall.moves.append(move)
        if gain > 0 and stall.score == self._limit:
            stall.length = len(stall.moves)
        elif stall.score <= 0:
            self.stall = Stall()


def _is_a_no(step: ToolStep) -> bool:
    """Such an answer about each of many things may be what the agent was sent to find."""
    return step.was_refused or step.failed


def _acts_blindly(step: ToolStep) -> bool:
    return bool(step.result) and not (step.looks or step.failed)


def lessons_in(turns: Sequence[Progress], limit: int) -> Iterator[tuple[ModelStep, News | None, Stall]]:
    """Each move, with what it brought and the stall that it may be part of."""
    learners: dict[tuple[str, int], Learner] = {}
    for turn in turns:
        key = turn.move.agent, turn.move.thread
        learner = learners.get(key) or learners.setdefault(key, Learner(limit))
        yield turn.move, learner.add(turn), learner.stall


def stalls_in(turns: Sequence[Progress], limit: int) -> list[Sequence[ModelStep]]:
    stalls = dict.fromkeys(stall for _, _, stall in lessons_in(turns, limit)) if len(turns) >= limit else {}
    return [stall.moves[: stall.length] for stall in stalls if stall.length]
