"""Detects loops and circles in a run: which call to refuse, what to tell the model, and when to end the run."""

import logging
import threading
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from loopwatch.guard import marks
from loopwatch.guard.answers import BlockedCall, refusal
from loopwatch.guard.circles import CircleRuling, CircleSettings, CircleTracker
from loopwatch.guard.ending import StopState
from loopwatch.guard.history import CallHistory
from loopwatch.guard.large.facts import arguments_of
from loopwatch.guard.large.slices import is_large
from loopwatch.guard.nesting import RECURSION_NOTICE, NestedCall
from loopwatch.guard.prompts import PromptView
from loopwatch.guard.values import ValueConverter
from loopwatch.guard.writes import TaskWrites
from loopwatch_alerts.patterns.steps import LoopLimits, ModelStep, ToolStep
from loopwatch_alerts.patterns.tool_names import is_hand_off, is_write
from loopwatch_collector.extract.messages import Message
from loopwatch_collector.extract.prompts import GUARD_NOTICE
from loopwatch_collector.extract.speech import read_speech
from loopwatch_collector.identity.hashing import Hasher
from loopwatch_collector.internal_errors import report_internal_error
from loopwatch_collector.model.facts import Arguments

logger = logging.getLogger("loopwatch")
MAX_REFUSED_TURNS = 3  # for a model that goes from one loop to the next


@dataclass(frozen=True)
class DetectionSettings:
    """The guard's settings for comparing calls."""

    hasher: Hasher
    loop_limits: LoopLimits
    circle_settings: CircleSettings | None
    polls: frozenset[str]
    writes: frozenset[str]
    ignore_arguments: Mapping[str, frozenset[str]]
    observe: bool

    @property
    def log_level(self) -> int:
        return logging.WARNING if self.observe else logging.INFO  # in observe mode, the log is all there is


class LoopDetector:
    """The call histories, circles and writes of one run. It shares its guard's lock."""

    def __init__(
        self,
        settings: DetectionSettings,
        values: ValueConverter,
        lock: "threading.RLock",
        stop_state: StopState,
    ) -> None:
        self._settings, self._values, self._lock, self._stop_state = settings, values, lock, stop_state
        self.circles = CircleTracker()  # an adapter may give a team's guards the same
        self.writes = TaskWrites()  # likewise
        self.forget_repeats()

    def record_reply(self, text: str | None, calls: Sequence[tuple[str, Any, str]] = (), agent: str = "") -> None:
        try:
            said = read_speech(self._settings.hasher, [Message("assistant", text=text)]) if text else None
            # Only a hand-off can be judged with no result. Any other call counts as progress until it shows one.
            asked = [
                (
                    self.step(
                        name, self.arguments(given) if is_hand_off(name, None) or not is_large(given) else None, 0
                    ),
                    call_id,
                )
                for name, given, call_id in calls
            ]
            steps = [(step if step.hands_off else replace(step, arguments=None), id) for step, id in asked]
            self.circles.add_reply(agent, said, steps)
        except Exception:
            report_internal_error("read a model's reply")

    def read_prompt(self, agent: str, prompt: PromptView | None) -> None:
        try:
            heard = prompt.heard(self._settings.hasher) if prompt else None
            with self._lock:
                is_news = self.circles.add_move(
                    ModelStep(agent, heard=heard, prompt_size=prompt.size if prompt else None)
                )
                if is_news and heard and not heard.sender:  # such as a page that has scrolled
                    self.forget_repeats()
                if prompt and heard and not heard.sender:
                    self.writes.note_user_message(agent, heard.hash, prompt.size)
        except Exception:
            report_internal_error("read a prompt")

    def notice(self, agent: str, *, can_notify: bool = True) -> str | None:
        """What to tell a model that goes in circles. Ends the run if it was told, and went on."""
        try:
            with self._lock:
                return self._act_on(
                    self.circles.judge(
                        agent, self._settings.circle_settings, can_notify=can_notify or self._settings.observe
                    )
                )
        except Exception:
            report_internal_error("look for circles")
            return None

    def forget_repeats(self) -> None:
        self.histories: dict[str, CallHistory] = defaultdict(CallHistory)  # by agent
        self._refused_in: dict[int, set[object]] = {}  # by turn
        self._told_of: list[ToolStep] = []  # the loop of the last notice, until the model calls something else

    def arguments(self, given: Any) -> Arguments | None:
        return arguments_of(self._settings.hasher, given, self._values.of_arguments)

    def step(self, name: str, found: Arguments | None, turn: int) -> ToolStep:
        writes, ignored = name in self._settings.writes or is_write(name), self._settings.ignore_arguments.get(name, ())
        return ToolStep.of(
            name,
            found,
            turn,
            self._settings.loop_limits,
            writes=writes,
            polls=name in self._settings.polls,
            ignored=ignored,
        )

    def is_compared(self, step: ToolStep, agent: str) -> bool:
        """Whether to check the step for repeats. A hand-off that takes effect is checked for circles instead."""
        return not step.hands_off or self.circles.had_no_effect(step, agent)

    def check(self, step: ToolStep, agent: str, nested: NestedCall) -> BlockedCall | None:
        if self._settings.circle_settings and nested.depth >= self._settings.circle_settings.depth:
            self._note_refusal(step, ("recursion", step.tool), set())
            return refusal("recursion", RECURSION_NOTICE)
        loop = self.histories[agent].loop_of(step, is_compared=self.is_compared(step, agent))
        if not loop:
            notice = self._act_on(self.circles.notice_in_place_of(step, agent))
            return refusal("circle", f"Not run this time. {notice}") if notice else None
        self._note_refusal(step, step.call, {member.call for member in loop})
        return refusal("repeated_call", f"Not run: {_loop_advice(step, loop)}")

    def add_finished(self, step: ToolStep, call_id: str, *, is_judged: bool) -> str | None:
        """For a call that ran with no guard around it. Returns a notice where `check` would have refused it."""
        history, is_compared = self.histories[""], self.is_compared(step, "")
        loop = history.loop_of(step, is_compared=is_compared) if is_judged else []
        # Some frameworks add their own warning to one result, which must not end the loop that the model was told of.
        told = self._told_of if any(member.call == step.call for member in self._told_of) else []
        if is_judged and any((member.call, member.result) == (step.call, step.result) for member in told):
            loop = loop or told
        self._told_of = loop or told
        history.add(step, is_compared=is_compared)
        self.circles.add_step(step, call_id)
        if not loop:
            return None
        self._note_refusal(step, step.call, {member.call for member in loop})
        return self._tell("repeated_call", GUARD_NOTICE + _loop_advice(step, [*loop, step]), is_new=True)

    def _note_refusal(self, step: ToolStep, refused: object, with_it: set[object]) -> None:
        earlier = [calls for turn, calls in self._refused_in.items() if turn != step.turn]
        if len(earlier) >= MAX_REFUSED_TURNS or any(refused in calls for calls in earlier):
            self._stop_state.stop(
                "loop", f"the model kept calling {step.tool} after it was told that this gets nowhere"
            )
        else:
            self._refused_in.setdefault(step.turn, set()).update({refused}, with_it)

    def _act_on(self, ruling: CircleRuling | None) -> str | None:
        if ruling is None:
            return None
        if ruling.ends:
            self._stop_state.stop("circle", ruling.reason)
        return self._tell(ruling.cause, ruling.notice, is_new=ruling.is_new)

    def _tell(self, cause: str, notice: str, *, is_new: bool) -> str | None:
        if is_new and not self._stop_state.reason:
            verb = "would tell" if self._settings.observe else "told"
            logger.log(self._settings.log_level, "Loopwatch %s the model that it goes in circles: %s", verb, cause)
            marks.mark_notice(cause, not self._settings.observe, self._stop_state.orders)
        return None if self._settings.observe else notice


def _loop_advice(step: ToolStep, loop: Sequence[ToolStep]) -> str:
    times = sum(member.call == step.call for member in loop)
    return (
        f"{step.tool} was already called {times} times with these arguments, and another call would bring nothing "
        "new. Use the results you have, try something different, or answer the user. Repeating it ends the run."
    )
