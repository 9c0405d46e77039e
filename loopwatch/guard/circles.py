"""Finds circles in a run's latest moves with the patterns of `agent_loop`, and decides when to warn or stop."""

import threading
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields

from loopwatch_alerts.patterns.circles import Circle, CircleLimits, circles_in
from loopwatch_alerts.patterns.learning import Learner, Stall
from loopwatch_alerts.patterns.progress import Progress, progress_of, rewords
from loopwatch_alerts.patterns.steps import ModelStep, ToolStep
from loopwatch_collector.extract.prompts import GUARD_NOTICE
from loopwatch_collector.model.facts import Speech

MAX_MOVES, MAX_STEPS = 64, 200
MAX_LIMIT = 20  # a longer circle would not fit among the moves, with the turns between
MAX_NOTICES = 2  # with only talk between them, since an apology is new text but no progress
SINGLE_AGENT_CAUSES = ("reworded_call", "context_lost")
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
    "no_new_information": (
        "Your last turns showed almost nothing that you had not already seen. Take a different approach, or answer "
        "with what you have and say what is missing.",
        "the model kept making calls that showed it nothing new",
    ),
}


@dataclass(frozen=True)
class CircleSettings(CircleLimits):
    """The limits in `Guard(circles=...)`."""

    depth: int = 4
    grace: int = 3  # turns in the circle after the notice; one may have been under way, and one is a last try

    @classmethod
    def of(cls, given: bool | Mapping[str, int]) -> "CircleSettings | None":
        if isinstance(given, bool):
            return cls() if given else None
        names = [setting.name for setting in fields(cls)]
        for name, limit in given.items():
            lowest = 1 if name == "grace" else 2
            if name not in names:
                raise ValueError(f"circles has no limit {name!r}; it has {', '.join(names)}")
            if not isinstance(limit, int) or not lowest <= limit <= MAX_LIMIT:
                raise ValueError(f"circles[{name!r}] must be a whole number from {lowest} to {MAX_LIMIT}")
        return cls(**given)


@dataclass(frozen=True)
class CircleRuling:
    """The decision about a circle: send the model a notice, or end the run."""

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
class _NoticeState:
    """The notices sent about the circles of one agent, or of all agents together."""

    cleared_after: ModelStep | None = None  # only later moves can make a circle
    notified_after: ModelStep | None = None  # while the notice stands
    last_notified: ModelStep | None = None
    notices: int = 0
    pending_circle: Circle | None = None

    def judge(
        self, progresses: Sequence[Progress], settings: CircleSettings, *, is_single_agent: bool, can_notify: bool
    ) -> CircleRuling | None:
        self.pending_circle = None
        done = [
            progress.move
            for progress in progresses
            if progress.move.steps or (progress.move.said and not is_single_agent)
        ]
        if not done:
            return None
        if self.notices and any(
            progress.has_input or progress.fresh for progress in _after(progresses, self.last_notified)
        ):
            self.cleared_after, self.notified_after, self.notices = done[-1], None, 0
        elif (
            self.notified_after
            and not is_single_agent
            and any(map(_is_new_talk, _after(progresses, self.notified_after)))
        ):
            self.cleared_after, self.notified_after = done[-1], None
        found = circles_in(_after(progresses, self.cleared_after), settings)
        circle = next(
            (c for c in found if (c.cause in SINGLE_AGENT_CAUSES) == is_single_agent and done[-1] in c.moves), None
        )
        if circle is None or any(progress.has_input for progress in _after(progresses, done[-1])):
            return None
        if self.notified_after:
            went_on = sum(progress.move in circle.moves for progress in _after(progresses, self.notified_after))
            return CircleRuling(circle.cause, ends=went_on >= settings.grace)
        if self.notices >= MAX_NOTICES:
            return CircleRuling(circle.cause, ends=True)
        self.pending_circle = circle
        return self.notify(circle, done[-1]) if can_notify else None

    def notify(self, circle: Circle, after: ModelStep) -> CircleRuling:
        self.notified_after = self.last_notified = after
        self.notices, self.pending_circle = self.notices + 1, None
        return CircleRuling(circle.cause, is_new=True)


class _StallWatch:
    """Tells one agent that it has stopped learning. Good runs can recover late, so it gets as many turns again.

    A result that differs by a word may be what the agent is after, so unlike the rule it counts only exact repeats.
    """

    def __init__(self, limit: int) -> None:
        self._learner, self._limit = Learner(limit, only_exact=True), limit
        self._read_until: ModelStep | None = None
        self._notified: Stall | None = None
        self._length_at_notice = 0

    def read(self, progresses: Sequence[Progress]) -> None:
        """The last move has only begun."""
        for progress in _after(progresses[:-1], self._read_until):
            self._learner.add(progress)
            self._read_until = progress.move

    def judge(self, latest: Progress) -> CircleRuling | None:
        stall = self._learner.stall
        if stall.score < self._limit or (latest.has_input and not latest.is_shown_a_page):
            return None
        if self._notified is not stall:
            self._notified, self._length_at_notice = stall, stall.length
            return CircleRuling("no_new_information", is_new=True)
        return CircleRuling("no_new_information", ends=stall.length - self._length_at_notice >= self._limit)


def _after(progresses: Sequence[Progress], move: ModelStep | None) -> Sequence[Progress]:
    return progresses[next((at + 1 for at, progress in enumerate(progresses) if progress.move is move), 0) :]


def _is_new_talk(progress: Progress) -> bool:
    return progress.says_new and not progress.move.steps


class CircleTracker:
    """The latest moves of a run or a team, and the notices that they have led to."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self.restart()

    def restart(self) -> None:
        with self._lock:
            self._moves: deque[ModelStep] = deque(maxlen=MAX_MOVES)
            self._notice_states: dict[str | None, _NoticeState] = {}  # by agent; None is all of them
            self._stall_watches: dict[str, _StallWatch] = {}
            self._asked: dict[
                str, tuple[ModelStep, ToolStep]
            ] = {}  # by call id, placeholders for calls that are yet to run
            self._final_ruling: CircleRuling | None = None

    def add_move(self, move: ModelStep) -> bool:
        """Returns whether the move's prompt ends on a message that no recent move has had."""
        with self._lock:
            heard = {earlier.heard.stable_hash or earlier.heard.hash for earlier in self._moves if earlier.heard}
            while sum(len(earlier.steps) for earlier in self._moves) > MAX_STEPS:
                self._moves.popleft()
            self._moves.append(move)
            kept, agents = set(self._moves), {None, *(earlier.agent for earlier in self._moves)}
            self._asked = {call_id: asked for call_id, asked in self._asked.items() if asked[0] in kept}
            self._notice_states = {agent: state for agent, state in self._notice_states.items() if agent in agents}
            self._stall_watches = {agent: watch for agent, watch in self._stall_watches.items() if agent in agents}
            return move.heard is not None and (move.heard.stable_hash or move.heard.hash) not in heard

    def add_reply(self, agent: str, said: Speech | None, calls: Sequence[tuple[ToolStep, str]]) -> None:
        with self._lock:
            move = (
                next((earlier for earlier in reversed(self._moves) if earlier.agent == agent), None) or self._latest()
            )
            move.said = said
            for step, call_id in calls:
                if call_id not in self._asked or self._asked[call_id][0] is not move:
                    move.steps.append(step)
                    self._asked[call_id] = move, step

    def agent_of(self, call_id: str) -> str:
        with self._lock:
            return self._move_of(call_id).agent

    def add_step(self, step: ToolStep, call_id: str) -> None:
        with self._lock:
            move = self.remove_step(step, call_id)
            if len(move.steps) <= MAX_STEPS:  # with more, it is forgotten at the next move
                move.steps.append(step)

    def remove_step(self, step: ToolStep, call_id: str) -> ModelStep:
        """Removes a step, and the placeholder that the model's reply had added for it."""
        with self._lock:
            move = self._move_of(call_id)
            stand_ins = [asked for asker, asked in self._asked.values() if asker is move and asked in move.steps]
            stand_in = next((candidate for candidate in stand_ins if candidate.tool == step.tool), None)
            move.steps[:] = [kept for kept in move.steps if kept not in (step, stand_in)]
            return move

    def had_no_effect(self, hand_off: ToolStep, agent: str) -> bool:
        """Whether the agent made the same hand-off in the move before. With no name, that can't be told."""
        with self._lock:
            before = self._moves[-2] if len(self._moves) > 1 else ModelStep()
            return bool(agent) and before.agent == agent and any(step.call == hand_off.call for step in before.steps)

    def judge(self, agent: str, settings: CircleSettings | None, *, can_notify: bool) -> CircleRuling | None:
        """Call it before each turn of an agent. Unless `can_notify`, a new circle waits for `notice_in_place_of`."""
        with self._lock:
            if settings is None or self._final_ruling:
                return self._final_ruling
            progresses = progress_of(list(self._moves))
            own = [progress for progress in progresses if progress.move.agent == agent]
            watch = self._stall_watches.get(agent) or self._stall_watches.setdefault(
                agent, _StallWatch(settings.fruitless)
            )
            watch.read(own)
            ruling = None
            for scope, seen in ((agent, own), (None, progresses)):
                state = self._notice_states.setdefault(scope, _NoticeState())
                ruling = ruling or state.judge(seen, settings, is_single_agent=scope is not None, can_notify=can_notify)
            # With no prompt, the guard can't see a person's new request, and no one call is sure to bring nothing.
            if ruling is None and can_notify and own and own[-1].move.prompt_size is not None:
                ruling = watch.judge(own[-1])
            self._final_ruling = ruling if ruling and ruling.ends else None
            return ruling

    def notice_in_place_of(self, step: ToolStep, agent: str) -> CircleRuling | None:
        """Where no prompt can carry the notice, it answers the next call that would go on with the circle."""
        with self._lock:
            for state in filter(None, map(self._notice_states.get, (agent, None))):
                if state.pending_circle and _continues(step, state.pending_circle):
                    return state.notify(state.pending_circle, state.pending_circle.moves[-1])
            return None

    def _move_of(self, call_id: str) -> ModelStep:
        return self._asked[call_id][0] if call_id and call_id in self._asked else self._latest()

    def _latest(self) -> ModelStep:
        if not self._moves:
            self._moves.append(ModelStep())
        return self._moves[-1]


def _continues(step: ToolStep, circle: Circle) -> bool:
    earlier = [past for past in circle.steps if past.tool == step.tool]
    wordings = [past.wording for past in earlier if past.wording]
    return any(past.call == step.call for past in earlier) or bool(step.wording and rewords(step.wording, wordings))
