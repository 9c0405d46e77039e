"""Decides whether each tool call of a run may go ahead, and what it must claim first."""

import logging
import threading
import time
from collections import OrderedDict, deque
from dataclasses import dataclass
from typing import Any

from loopwatch.guard import marks
from loopwatch.guard.answers import Block, refusal
from loopwatch.guard.attempt import Admission
from loopwatch.guard.budget import Budget
from loopwatch.guard.ending import Ending
from loopwatch.guard.history import REMEMBERED_STEPS
from loopwatch.guard.identity import Claim, Identity, Records
from loopwatch.guard.judge import Criteria, Judge
from loopwatch.guard.large.facts import outcome_of
from loopwatch.guard.ledgers import REMEMBERED_CALLS
from loopwatch.guard.nesting import NestedCall
from loopwatch.guard.once import Once
from loopwatch.guard.orders import OrderedRun
from loopwatch.guard.values import Values
from loopwatch.guard.writes import TaskCall
from loopwatch_alerts.patterns.repeated_writes import unseen_action
from loopwatch_alerts.patterns.steps import Step
from loopwatch_collector.identity.call_ids import is_random
from loopwatch_collector.internal_errors import report_internal_error
from loopwatch_collector.model.facts import Arguments, Outcome

logger = logging.getLogger("loopwatch")
IDLE_TIMEOUT = 60  # seconds with no call, after which a loop that reports no model call may be on its next message


@dataclass(frozen=True)
class Policy:
    """What all the runs of a guard share."""

    criteria: Criteria
    records: Records
    once: Once
    repeatable: frozenset[str]
    wait: float


class Gate:
    def __init__(
        self,
        policy: Policy,
        judge: Judge,
        values: Values,
        budget: Budget,
        orders: OrderedRun,
        ending: Ending,
        lock: threading.RLock,
    ) -> None:
        self._policy, self._judge, self._values, self._budget = policy, judge, values, budget
        self._orders, self._ending, self._lock = orders, ending, lock
        self.calls = 0
        self._paused: set[str] = set()
        self._by_id: OrderedDict[str, tuple[tuple[str, str], Step, int]] = OrderedDict()
        self._ids_are_reused = False
        self._claims_of_run: deque[Claim] = deque(maxlen=REMEMBERED_CALLS)
        self._is_turn_silent = False  # the model was called, and no tool since
        self._last_active = time.monotonic()

    def begin_turn(self, *, sees_messages: bool) -> None:
        """A turn with no guarded call was an answer, a failure or the call of an unguarded tool."""
        if self._is_turn_silent:
            self._note_gap(may_be_new_message=not sees_messages)
        self._is_turn_silent = True

    def pass_ignored(self, name: str, call_id: str) -> None:
        step = self._judge.step(name, None, 0)
        self._judge.circles.add_step(step, call_id)
        self._judge.writes.add_execution(step)
        self._is_turn_silent = False

    def forget_calls(self) -> None:
        with self._lock:
            self._judge.forget_repeats()
            self._judge.circles.restart()
            self._judge.writes.restart()

    def free_results(self) -> None:
        while self._claims_of_run:
            self._claims_of_run.pop().free_result()

    def admit(
        self,
        identity: Identity,
        name: str,
        given: Any,
        found: Arguments | None,
        call_id: str,
        scope: str,
        write_scope: object,
    ) -> Admission:
        policy = self._policy
        observe = policy.criteria.observe
        with self._lock:
            self.calls += 1
            self._is_turn_silent = False
            # Calls of one response are one turn. Without word of model calls, each call is.
            step = self._judge.step(name, found, self._budget.model_calls or -self.calls)
            if not self._budget.model_calls:
                self._judge.read_prompt("", None)
                self._judge.notice("", tells=False)
                self._orders.take_over(call_id, name)
                if time.monotonic() - self._last_active > IDLE_TIMEOUT:
                    self._note_gap(may_be_new_message=True)
            self._ending.obey(identity.conversation, has_begun=True)
            agent = self._judge.circles.agent_of(call_id)
            history, nested = (
                self._judge.histories[agent],
                NestedCall.of(found, (identity.run, self._budget.model_calls)),
            )
            is_again = False
            if found and is_random(call_id, name):
                step, is_again = self._step_of_id(call_id, (name, found.hash), step)
            block = refusal("run_stopped", self._ending.reason) if self._ending.reason else None
            in_task = TaskCall.of(step, self._judge.writes, write_scope, identity.conversation)
            asker = identity.run, agent
            if not (block or is_again or in_task.writes.takes_up_offer(step, write_scope, asker)):
                block = self._judge.check(step, agent, nested)
            if not is_again and (block is None or observe):
                history.add(step, is_compared=self._judge.is_compared(step, agent))
                self._judge.circles.add_step(step, call_id)
            elif block:
                self._judge.circles.remove_step(step, call_id)
                self._by_id.pop(call_id, None)
            claims = []
            if found and is_random(call_id, name) and not self._ids_are_reused:
                call, handed_over = f"{call_id} {name} {found.hash}", not self._budget.model_calls
                claims = policy.records.claims(identity, call, scope, handed_over=handed_over)
                self._claims_of_run.append(claims[0])
            policy.once.look_for_misspelling(name, is_write=step.writes)
            once = policy.once.claim(in_task, given, self._values) if name in policy.once.tools else None
            claims += in_task.claims(once, is_repeatable=name in policy.repeatable)

        def on_block(block: Block) -> bool:
            verb = "would refuse" if observe else "did not run"
            logger.log(policy.criteria.log_level, "Loopwatch %s %s: %s", verb, name, block.reason)
            marks.mark_call(name, call_id, found.hash if found else None, block.reason, not observe)
            if block.is_refusal and block.answer["retryable"] and not observe:
                in_task.writes.note_offer(step, write_scope, asker)
                uncount()  # asking again is then no loop
            return not observe

        def on_outcome(result: Any, failed: bool) -> Outcome:
            self._last_active = time.monotonic()
            try:
                outcome = outcome_of(policy.criteria.hasher, result, self._values.of_result, failed=failed)
                step.outcome = outcome or Outcome("", "none")
                with self._lock:
                    if call_id in self._paused and history.is_news(step):
                        self.forget_calls()  # a person has answered
                    self._paused.discard(call_id)
            except Exception:
                report_internal_error("read a tool's result")
            return step.outcome or Outcome(failed=failed)

        def on_pause() -> None:
            with self._lock:
                self._paused.add(call_id)
                uncount()  # it counts when it is resumed
                self._by_id.pop(call_id, None)

        def uncount() -> None:
            with self._lock:
                history.remove(step)
                self._judge.circles.remove_step(step, call_id)

        is_once = once is not None and not observe
        return Admission(
            block, claims, policy.wait, step.writes, on_block, on_outcome, on_pause, nested, in_task, is_once
        )

    def _note_gap(self, *, may_be_new_message: bool) -> None:
        """Something may have happened unseen, so a write that comes again is put to the model."""
        self._last_active = time.monotonic()
        self._judge.writes.add_execution(unseen_action())
        for history in self._judge.histories.values() if may_be_new_message else ():
            history.forget_writes()

    def _step_of_id(self, call_id: str, call: tuple[str, str], step: Step) -> tuple[Step, bool]:
        """Executions of one request are one step."""
        if known := self._by_id.get(call_id):
            self._ids_are_reused |= known[0] != call
            if known[0] == call and known[2] == self._budget.model_calls:
                return known[1], True
        self._by_id[call_id] = call, step, self._budget.model_calls
        if len(self._by_id) > REMEMBERED_STEPS:
            self._by_id.popitem(last=False)
        return step, False
