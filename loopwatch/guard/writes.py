"""Tracks the writes of one task, by all its agents, to detect a repeated one.

No tool name tells a second refund from a second `add_to_cart`. So if anything has happened since the first, the model
is told of it and may ask again.
"""

import threading
from collections import deque
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field

from loopwatch.guard.answers import DUPLICATE_WRITE
from loopwatch.guard.failures import WriteEffect
from loopwatch.guard.identity import LedgerClaim
from loopwatch.guard.ledgers import MemoryLedger
from loopwatch_alerts.patterns.effects import is_safe_to_retry
from loopwatch_alerts.patterns.jobs import FRESH_PROMPT
from loopwatch_alerts.patterns.repeated_writes import MAX_STEPS, Repeat, can_be_duplicate, judge_repeat
from loopwatch_alerts.patterns.steps import ToolStep


@dataclass
class _WriteRecord:
    """What is known of one distinct write."""

    ledger: MemoryLedger = field(default_factory=MemoryLedger)
    execution: ToolStep | None = None  # the latest
    retry_offers: dict[object, int] = field(
        default_factory=dict
    )  # who was told that asking again runs it, in which turn


class TaskWrites:
    """The writes and other executed calls of one task."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._lead_agent: str | None = None
        self._last_user_message: object = None
        self.restart()

    def restart(self) -> None:
        with self._lock:
            self._writes: dict[object, _WriteRecord] = {}
            self._executed: deque[ToolStep] = deque(maxlen=MAX_STEPS)
            self._repeating: set[str] = set()  # the tools that a model has meant to repeat

    def note_user_message(self, agent: str, words: str, prompt_size: int) -> None:
        """Starts a new task when a prompt ends on a user message, unless it is a retry or a task for a sub-agent."""
        with self._lock:
            self._lead_agent = agent if self._lead_agent is None else self._lead_agent
            if (agent == self._lead_agent or prompt_size > FRESH_PROMPT) and (
                words,
                prompt_size,
            ) != self._last_user_message:
                self._last_user_message = words, prompt_size
                self.restart()

    def note_retry_offer(self, step: ToolStep, scope: object, asker: object) -> None:
        with self._lock:
            if write := self._writes.get((step.call, scope)):
                write.retry_offers[asker] = step.turn

    def accepts_retry_offer(self, step: ToolStep, scope: object, asker: object) -> bool:
        """Whether the agent asks again after being told that it may. The write then counts as new.

        A copy in the same response, or another agent's call, has not seen the offer.
        """
        with self._lock:
            write = self._writes.get((step.call, scope))
            if write is None or write.retry_offers.get(asker, step.turn) == step.turn:
                return False
            del self._writes[step.call, scope]
            self._repeating.add(step.tool)
            return True

    def claim(self, step: ToolStep, scope: object, *, is_once: bool) -> LedgerClaim | None:
        """The claim that this write shares with those that it would duplicate."""
        if not can_be_duplicate(step):
            return None
        with self._lock:
            write, may_retry = self._writes.pop((step.call, scope), None) or _WriteRecord(), False
            if (first := write.execution) and not is_once:
                is_in_doubt = bool(first.outcome and first.outcome.unclear)
                repeat = self._judge(first, step, is_in_doubt=is_in_doubt)
                may_retry = repeat is not Repeat.NOTHING_NEW
                if repeat is Repeat.AFTER_CHECK or (may_retry and step.tool in self._repeating and not is_in_doubt):
                    write, may_retry = _WriteRecord(), False
            self._writes[step.call, scope] = write
            if len(self._writes) > MAX_STEPS:
                del self._writes[next(iter(self._writes))]
        kept_after = () if is_once or is_safe_to_retry(step.tool, step.wording) else (WriteEffect.IN_DOUBT,)
        return LedgerClaim(write.ledger, "", DUPLICATE_WRITE, kept_after=kept_after, may_retry=may_retry)

    def add_execution(self, step: ToolStep, scope: object = None) -> None:
        with self._lock:
            self._executed.append(step)
            if write := self._writes.get((step.call, scope)):
                write.execution = step

    def forget_execution(self, step: ToolStep) -> None:
        with self._lock, suppress(ValueError):
            self._executed.remove(step)

    def _judge(self, first: ToolStep, again: ToolStep, *, is_in_doubt: bool) -> Repeat:
        executed = list(self._executed)
        end = executed.index(first) + 1 if first in executed else 0
        return judge_repeat(again, executed[:end], executed[end:], is_in_doubt=is_in_doubt)


@dataclass(eq=False)
class TaskCall:
    """A call in its task. An agent that runs inside it works on the same task, also under a guard of its own."""

    writes: TaskWrites
    step: ToolStep
    scope: object
    conversation: str | None
    parent: "TaskCall | None"
    once_key: str | None = None
    is_open: bool = False

    @classmethod
    def of(cls, step: ToolStep, own: TaskWrites, scope: object, conversation: str | None) -> "TaskCall":
        parent = _innermost.get()
        while parent and not parent.is_open:
            parent = parent.parent
        if parent and conversation in (None, parent.conversation):
            return cls(parent.writes, step, scope, parent.conversation, parent)
        return cls(own, step, scope, conversation, parent)

    def claims(self, once: LedgerClaim | None, *, is_repeatable: bool) -> list[LedgerClaim]:
        """A tool that is guarded twice, by an adapter and a decorator say, must not wait for its own result."""
        self.once_key = once.key if once else None
        if self.parent and self._is_inside_itself:
            return [once] if once and once.key != self.parent.once_key else []
        if self.parent and not self.parent.step.writes:  # handing work to an agent is no action of its own
            self.writes.forget_execution(self.parent.step)
        task_call = None if is_repeatable else self.writes.claim(self.step, self.scope, is_once=once is not None)
        return [claim for claim in (task_call, once) if claim]

    @property
    def _is_inside_itself(self) -> bool:
        return self.parent is not None and self.parent.step.writes and self.parent.step.tool == self.step.tool

    def open(self) -> None:
        if not self._is_inside_itself:
            self.writes.add_execution(self.step, self.scope)
        self.is_open = True
        _innermost.set(self)

    def close(self) -> None:
        self.is_open = False


_innermost: ContextVar[TaskCall | None] = ContextVar("loopwatch_task_call", default=None)
