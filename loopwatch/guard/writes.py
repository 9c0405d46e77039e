"""The writes of one task, by all its agents, and whether the next is one of them again.

No name tells a second refund from a second `add_to_cart`. So where anything has happened since the first, the model is
told of it, and decides.
"""

import threading
from collections import deque
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field

from loopwatch.guard.answers import DUPLICATE_WRITE
from loopwatch.guard.failures import Effect
from loopwatch.guard.identity import Claim
from loopwatch.guard.ledgers import MemoryLedger
from loopwatch_alerts.patterns.effects import is_safe_to_retry
from loopwatch_alerts.patterns.jobs import FRESH_PROMPT
from loopwatch_alerts.patterns.repeated_writes import MAX_STEPS, Repeat, can_be_duplicate, judge_repeat
from loopwatch_alerts.patterns.steps import Step


@dataclass
class _Write:
    ledger: MemoryLedger = field(default_factory=MemoryLedger)
    execution: Step | None = None  # the latest
    offers: dict[object, int] = field(default_factory=dict)  # who was told that asking again runs it, in which turn


class Writes:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._lead: str | None = None
        self._last_heard: object = None
        self.restart()

    def restart(self) -> None:
        with self._lock:
            self._writes: dict[object, _Write] = {}
            self._executed: deque[Step] = deque(maxlen=MAX_STEPS)
            self._repeating: set[str] = set()  # the tools that a model has meant to repeat

    def hear(self, agent: str, words: str, prompt_size: int) -> None:
        """A prompt ends on a user message. It asks anew, unless it is a retry or a task for a sub-agent."""
        with self._lock:
            self._lead = agent if self._lead is None else self._lead
            if (agent == self._lead or prompt_size > FRESH_PROMPT) and (words, prompt_size) != self._last_heard:
                self._last_heard = words, prompt_size
                self.restart()

    def note_offer(self, step: Step, scope: object, asker: object) -> None:
        with self._lock:
            if write := self._writes.get((step.call, scope)):
                write.offers[asker] = step.turn

    def takes_up_offer(self, step: Step, scope: object, asker: object) -> bool:
        """Then the write is new again. A copy in the same response, or another agent, has not read the offer."""
        with self._lock:
            write = self._writes.get((step.call, scope))
            if write is None or write.offers.get(asker, step.turn) == step.turn:
                return False
            del self._writes[step.call, scope]
            self._repeating.add(step.tool)
            return True

    def claim(self, step: Step, scope: object, *, is_once: bool) -> Claim | None:
        """The place that this write shares with those that it would duplicate."""
        if not can_be_duplicate(step):
            return None
        with self._lock:
            write, may_ask_again = self._writes.pop((step.call, scope), None) or _Write(), False
            if (first := write.execution) and not is_once:
                is_in_doubt = bool(first.outcome and first.outcome.unclear)
                repeat = self._judge(first, step, is_in_doubt=is_in_doubt)
                may_ask_again = repeat is not Repeat.NOTHING_NEW
                if repeat is Repeat.AFTER_CHECK or (may_ask_again and step.tool in self._repeating and not is_in_doubt):
                    write, may_ask_again = _Write(), False
            self._writes[step.call, scope] = write
            if len(self._writes) > MAX_STEPS:
                del self._writes[next(iter(self._writes))]
        stays_after = () if is_once or is_safe_to_retry(step.tool, step.wording) else (Effect.IN_DOUBT,)
        return Claim(write.ledger, "", DUPLICATE_WRITE, stays_after=stays_after, may_ask_again=may_ask_again)

    def add_execution(self, step: Step, scope: object = None) -> None:
        with self._lock:
            self._executed.append(step)
            if write := self._writes.get((step.call, scope)):
                write.execution = step

    def forget_execution(self, step: Step) -> None:
        with self._lock, suppress(ValueError):
            self._executed.remove(step)

    def _judge(self, first: Step, again: Step, *, is_in_doubt: bool) -> Repeat:
        executed = list(self._executed)
        end = executed.index(first) + 1 if first in executed else 0
        return judge_repeat(again, executed[:end], executed[end:], is_in_doubt=is_in_doubt)


@dataclass(eq=False)
class TaskCall:
    """A call in its task. An agent that runs inside it works on the same task, also under a guard of its own."""

    writes: Writes
    step: Step
    scope: object
    conversation: str | None
    above: "TaskCall | None"
    once_key: str | None = None
    is_open: bool = False

    @classmethod
    def of(cls, step: Step, own: Writes, scope: object, conversation: str | None) -> "TaskCall":
        above = _innermost.get()
        while above and not above.is_open:
            above = above.above
        if above and conversation in (None, above.conversation):
            return cls(above.writes, step, scope, above.conversation, above)
        return cls(own, step, scope, conversation, above)

    def claims(self, once: Claim | None, *, is_repeatable: bool) -> list[Claim]:
        """A tool that is guarded twice, by an adapter and a decorator say, must not wait for its own result."""
        self.once_key = once.key if once else None
        if self.above and self._is_inside_itself:
            return [once] if once and once.key != self.above.once_key else []
        if self.above and not self.above.step.writes:  # handing work to an agent is no action of its own
            self.writes.forget_execution(self.above.step)
        in_task = None if is_repeatable else self.writes.claim(self.step, self.scope, is_once=once is not None)
        return [claim for claim in (in_task, once) if claim]

    @property
    def _is_inside_itself(self) -> bool:
        return self.above is not None and self.above.step.writes and self.above.step.tool == self.step.tool

    def open(self) -> None:
        if not self._is_inside_itself:
            self.writes.add_execution(self.step, self.scope)
        self.is_open = True
        _innermost.set(self)

    def close(self) -> None:
        self.is_open = False


_innermost: ContextVar[TaskCall | None] = ContextVar("loopwatch_task_call", default=None)
