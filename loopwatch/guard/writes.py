"""The writes of one task, by all its agents, and whether the next is one of them again.

It follows `duplicate_write`. An alert that is wrong costs a look, and a write that is wrongly held back costs the
task, so where the two differ, the write runs.
"""

import threading
from collections import deque
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import takewhile

from loopwatch.guard.identity import Claim
from loopwatch.guard.ledgers import REMEMBERED_CALLS, MemoryLedger
from loopwatch_alerts.patterns.effects import is_safe_to_retry, looks_into, makes_media
from loopwatch_alerts.patterns.jobs import FRESH_PROMPT
from loopwatch_alerts.patterns.steps import Step
from loopwatch_alerts.patterns.tool_names import may_repeat, sets_state, ships_state, undoes


@dataclass
class _Write:
    ledger: MemoryLedger = field(default_factory=MemoryLedger)
    execution: Step | None = None  # the latest


class Writes:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._lead: str | None = None
        self._last_heard: object = None
        self.restart()

    def restart(self) -> None:
        with self._lock:
            self._writes: dict[object, _Write] = {}
            self._executed: deque[Step] = deque(maxlen=REMEMBERED_CALLS)

    def hear(self, agent: str, words: str, prompt_size: int) -> None:
        """A prompt ends on a user message. It asks anew, unless it is a retry or a task for a sub-agent."""
        with self._lock:
            self._lead = agent if self._lead is None else self._lead
            if (agent == self._lead or prompt_size > FRESH_PROMPT) and (words, prompt_size) != self._last_heard:
                self._last_heard = words, prompt_size
                self.restart()

    def claim(self, step: Step, scope: object) -> Claim | None:
        """The place that this write shares with those that it would duplicate."""
        if not (step.writes and step.call) or step.polls:
            return None
        if may_repeat(step.tool, step.wording) or makes_media(step.tool):
            return None
        with self._lock:
            write = self._writes.pop((step.call, scope), None)
            if write is None or (write.execution and self._is_due_again(write.execution, step)):
                write = _Write()
            self._writes[step.call, scope] = write
            if len(self._writes) > REMEMBERED_CALLS:
                del self._writes[next(iter(self._writes))]
        return Claim(write.ledger, "", "duplicate_write", keeps_doubt=not is_safe_to_retry(step.tool, step.wording))

    def add_execution(self, step: Step, scope: object) -> None:
        with self._lock:
            self._executed.append(step)
            if write := self._writes.get((step.call, scope)):
                write.execution = step

    def _is_due_again(self, first: Step, again: Step) -> bool:
        since = list(takewhile(lambda each: each is not first, reversed(self._executed)))
        if first.outcome and first.outcome.unclear and any(_checks(each, again) for each in since):
            return True
        # A shell or a browser acts under any name, and also when it ends on an error.
        changes = [each for each in since if not (each.looks or each.sleeps or _was_refused(each))]
        if undoes(again.tool):
            return any(not undoes(each.tool) for each in changes)
        if sets_state(again.tool) or ships_state(again.tool) or (again.wording and again.wording.is_empty):
            return bool(changes)
        return any(undoes(each.tool) for each in changes)


def _was_refused(step: Step) -> bool:
    return bool(step.writes and step.outcome and step.outcome.failed and not step.outcome.unclear)


def _checks(read: Step, retry: Step) -> bool:
    """The agent has looked whether the first went through, and has the answer."""
    is_answered = read.outcome is not None and not read.outcome.unclear
    return is_answered and not read.writes and looks_into(read.tool, read.wording, retry.tool, retry.wording)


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

    def not_held_above(self, in_task: Claim | None, once: Claim | None) -> list[Claim]:
        """A tool that is guarded twice, by an adapter and a decorator say, must not wait for its own result."""
        self.once_key = once.key if once else None
        if self.above and self._is_inside_itself:
            return [once] if once and once.key != self.above.once_key else []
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
