"""A run's latest moves, judged by the patterns of `agent_loop`: when to tell the model, and when to end the run."""

import threading
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields

from loopwatch_alerts.patterns.circles import Circle, CircleLimits, circles_in
from loopwatch_alerts.patterns.progress import Progress, progress_of, rewords
from loopwatch_alerts.patterns.steps import Move, Step
from loopwatch_collector.extract.prompts import GUARD_NOTICE
from loopwatch_collector.model.facts import Speech

REMEMBERED_MOVES, REMEMBERED_STEPS = 64, 200
MAX_LIMIT = 20  # a longer circle would not fit among the moves, with the turns between
MAX_NOTICES = 2  # with only talk between them: an apology is new words, and no progress
OF_ONE_AGENT = ("reworded_call", "context_lost")
# For each cause: what the model is told, and what it did if the run is ended.
WORDING = {
    "reworded_call": (
        "Your last calls asked for the same thing in other words, and brought nothing new. Take a different approach, "
        "or answer with what you have and say what is missing.",
        "the model kept asking for the same thing in other words",
    ),
    "context_lost": (
        "Each time your history was shortened, you read the same things again and did nothing else. Act on what you "
        "have read now, or answer with what you have.",
        "the model kept reading the same things after each compaction",
    ),
    "handoff_cycle": (
        "This work has been handed round between agents with nothing new done. Don't hand it on again: do it "
        "yourself, or tell the user why it can't be done.",
        "the agents kept handing the work round",
    ),
    "chat_circle": (
        "The last turns only said again what had been said. Take the next real step, or end the conversation in the "
        "way that your instructions say.",
        "the talk kept saying the same",
    ),
}


@dataclass(frozen=True)
class CircleSettings(CircleLimits):
    depth: int = 4
    grace: int = 3  # turns in the circle after the notice; one may have been under way, and one is a last try

    @classmethod
    def of(cls, given: bool | Mapping[str, int]) -> "CircleSettings | None":
        if isinstance(given, bool):
            return cls() if given else None
        names = [each.name for each in fields(cls)]
        for name, limit in given.items():
            lowest = 1 if name == "grace" else 2
            if name not in names:
                raise ValueError(f"circles has no limit {name!r}; it has {', '.join(names)}")
            if not isinstance(limit, int) or not lowest <= limit <= MAX_LIMIT:
                raise ValueError(f"circles[{name!r}] must be a whole number from {lowest} to {MAX_LIMIT}")
        return cls(**given)


@dataclass(frozen=True)
class Verdict:
    cause: str
    is_new: bool = False
    ends: bool = False

    @property
    def notice(self) -> str:
        return f"{GUARD_NOTICE}{WORDING[self.cause][0]} If this goes on, the run will be ended."

    @property
    def reason(self) -> str:
        return f"{WORDING[self.cause][1]} after a notice that this gets nowhere"


@dataclass
class _Watch:
    """Follows the circles of one agent, or those of all agents together."""

    cleared_after: Move | None = None  # only later moves can make a circle
    told_after: Move | None = None  # while the notice stands
    last_told: Move | None = None
    notices: int = 0
    untold: Circle | None = None

    def judge(
        self, judged: Sequence[Progress], settings: CircleSettings, *, is_own: bool, tells: bool
    ) -> Verdict | None:
        self.untold = None
        done = [each.move for each in judged if each.move.steps or (each.move.said and not is_own)]
        if not done:
            return None
        if self.notices and any(each.has_input or each.fresh for each in _after(judged, self.last_told)):
            self.cleared_after, self.told_after, self.notices = done[-1], None, 0
        elif self.told_after and not is_own and any(map(_talks_on, _after(judged, self.told_after))):
            self.cleared_after, self.told_after = done[-1], None
        found = circles_in(_after(judged, self.cleared_after), settings)
        circle = next((c for c in found if (c.cause in OF_ONE_AGENT) == is_own and done[-1] in c.moves), None)
        if circle is None or any(each.has_input for each in _after(judged, done[-1])):
            return None
        if self.told_after:
            went_on = sum(each.move in circle.moves for each in _after(judged, self.told_after))
            return Verdict(circle.cause, ends=went_on >= settings.grace)
        if self.notices >= MAX_NOTICES:
            return Verdict(circle.cause, ends=True)
        self.untold = circle
        return self.tell(circle, done[-1]) if tells else None

    def tell(self, circle: Circle, after: Move) -> Verdict:
        self.told_after = self.last_told = after
        self.notices, self.untold = self.notices + 1, None
        return Verdict(circle.cause, is_new=True)


def _after(judged: Sequence[Progress], move: Move | None) -> Sequence[Progress]:
    return judged[next((at + 1 for at, each in enumerate(judged) if each.move is move), 0) :]


def _talks_on(each: Progress) -> bool:
    return each.says_new and not each.move.steps


class Circles:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self.restart()

    def restart(self) -> None:
        with self._lock:
            self._moves: deque[Move] = deque(maxlen=REMEMBERED_MOVES)
            self._watches: dict[str | None, _Watch] = {}  # by agent; None is all of them
            self._asked: dict[str, tuple[Move, Step]] = {}  # by call id, the steps that stand in for a call to come
            self._ending: Verdict | None = None

    def add_move(self, move: Move) -> bool:
        """Returns whether it has heard something new."""
        with self._lock:
            heard = {each.heard.stable_hash or each.heard.hash for each in self._moves if each.heard}
            while sum(len(each.steps) for each in self._moves) > REMEMBERED_STEPS:
                self._moves.popleft()
            self._moves.append(move)
            kept, agents = set(self._moves), {None, *(each.agent for each in self._moves)}
            self._asked = {call_id: asked for call_id, asked in self._asked.items() if asked[0] in kept}
            self._watches = {agent: watch for agent, watch in self._watches.items() if agent in agents}
            return move.heard is not None and (move.heard.stable_hash or move.heard.hash) not in heard

    def add_reply(self, agent: str, said: Speech | None, calls: Sequence[tuple[Step, str]]) -> None:
        with self._lock:
            move = next((each for each in reversed(self._moves) if each.agent == agent), None) or self._latest()
            move.said = said
            for step, call_id in calls:
                if call_id not in self._asked or self._asked[call_id][0] is not move:
                    move.steps.append(step)
                    self._asked[call_id] = move, step

    def agent_of(self, call_id: str) -> str:
        with self._lock:
            return self._move_of(call_id).agent

    def add_step(self, step: Step, call_id: str) -> None:
        with self._lock:
            move = self.remove_step(step, call_id)
            if len(move.steps) <= REMEMBERED_STEPS:  # with more, it is forgotten at the next move
                move.steps.append(step)

    def remove_step(self, step: Step, call_id: str) -> Move:
        """Also the one that stood in for it."""
        with self._lock:
            move = self._move_of(call_id)
            stand_ins = [each for asker, each in self._asked.values() if asker is move and each in move.steps]
            stand_in = next((each for each in stand_ins if each.tool == step.tool), None)
            move.steps[:] = [each for each in move.steps if each not in (step, stand_in)]
            return move

    def had_no_effect(self, hand_off: Step, agent: str) -> bool:
        """Whether the agent made the same hand-off in the move before. With no name, that can't be told."""
        with self._lock:
            before = self._moves[-2] if len(self._moves) > 1 else Move()
            return bool(agent) and before.agent == agent and any(step.call == hand_off.call for step in before.steps)

    def judge(self, agent: str, settings: CircleSettings | None, *, tells: bool) -> Verdict | None:
        """Before a turn of this agent. Unless it `tells`, a new circle waits for `notice_in_place_of`."""
        with self._lock:
            if settings is None or self._ending:
                return self._ending
            judged = progress_of(list(self._moves))
            for scope, seen in ((agent, [each for each in judged if each.move.agent == agent]), (None, judged)):
                watch = self._watches.setdefault(scope, _Watch())
                if verdict := watch.judge(seen, settings, is_own=scope is not None, tells=tells):
                    self._ending = verdict if verdict.ends else None
                    return verdict
            return None

    def notice_in_place_of(self, step: Step, agent: str) -> Verdict | None:
        """Where no prompt can carry the notice, it answers the next call that would go on with the circle."""
        with self._lock:
            for watch in filter(None, map(self._watches.get, (agent, None))):
                if watch.untold and _goes_on_with(step, watch.untold):
                    return watch.tell(watch.untold, watch.untold.moves[-1])
            return None

    def _move_of(self, call_id: str) -> Move:
        return self._asked[call_id][0] if call_id and call_id in self._asked else self._latest()

    def _latest(self) -> Move:
        if not self._moves:
            self._moves.append(Move())
        return self._moves[-1]


def _goes_on_with(step: Step, circle: Circle) -> bool:
    earlier = [each for each in circle.steps if each.tool == step.tool]
    wordings = [each.wording for each in earlier if each.wording]
    return any(each.call == step.call for each in earlier) or bool(step.wording and rewords(step.wording, wordings))
