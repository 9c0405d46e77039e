"""Decides whether each tool call of a run may go ahead, and what it must claim first."""

import logging
import threading
import time
from collections import OrderedDict, deque
from dataclasses import dataclass
from typing import Any

from loopwatch.guard import marks
from loopwatch.guard.answers import BlockedCall, refusal
from loopwatch.guard.attempt import Admission
from loopwatch.guard.budget import RunBudget
from loopwatch.guard.ending import StopState
from loopwatch.guard.history import MAX_HISTORY_STEPS
from loopwatch.guard.identity import LedgerClaim, RunIdentity, SharedLedgers
from loopwatch.guard.large.facts import outcome_of
from loopwatch.guard.ledgers import MAX_CALLS
from loopwatch.guard.loop_detector import DetectionSettings, LoopDetector
from loopwatch.guard.nesting import NestedCall
from loopwatch.guard.once import OnceWrites
from loopwatch.guard.orders import OrderedRun
from loopwatch.guard.values import ValueConverter
from loopwatch.guard.writes import TaskCall
from loopwatch_alerts.patterns.repeated_writes import unseen_action
from loopwatch_alerts.patterns.steps import ToolStep
from loopwatch_collector.extract.calls import MessageCall, MessageResult
from loopwatch_collector.identity.call_ids import is_random
from loopwatch_collector.internal_errors import report_internal_error
from loopwatch_collector.model.facts import Arguments, Outcome

logger = logging.getLogger("loopwatch")
IDLE_TIMEOUT = 60  # seconds with no call, after which a loop that reports no model call may be on its next message


@dataclass(frozen=True)
class SharedSettings:
    """The settings and ledgers that all runs of a guard share."""

    detection: DetectionSettings
    records: SharedLedgers
    once: OnceWrites
    repeatable: frozenset[str]
    wait: float


class CallGate:
    """Decides on each tool call of one run, and records its outcome."""

    def __init__(
        self,
        settings: SharedSettings,
        detector: LoopDetector,
        values: ValueConverter,
        budget: RunBudget,
        orders: OrderedRun,
        stop_state: StopState,
        lock: threading.RLock,
    ) -> None:
        self._settings, self._detector, self._values, self._budget = settings, detector, values, budget
        self._orders, self._stop_state, self._lock = orders, stop_state, lock
        self.calls = 0
        self._guarded_tools: set[str] = set()  # of this turn
        self._paused: set[str] = set()
        self._by_id: OrderedDict[str, tuple[tuple[str, str], ToolStep, int]] = OrderedDict()
        self._ids_are_reused = False
        self._claims_of_run: deque[LedgerClaim] = deque(maxlen=MAX_CALLS)
        self._turn_has_no_call = False  # the model was called, and no tool since
        self._last_active = time.monotonic()
        self._pause = 0.0  # seconds from the last result to the model call after it

    def begin_turn(self, *, sees_messages: bool) -> None:
        """Notes a model call. A previous turn with no guarded call was an answer, a failure or an unguarded call."""
        if self._turn_has_no_call:
            self._note_gap(may_be_new_message=not sees_messages)
        self._pause = time.monotonic() - self._last_active
        self._turn_has_no_call = True
        self._guarded_tools.clear()

    def pass_ignored(self, name: str, call_id: str) -> None:
        step = self._detector.step(name, None, 0)
        self._detector.circles.add_step(step, call_id)
        self._detector.writes.add_execution(step)
        self._turn_has_no_call = False

    def pass_finished(self, call: MessageCall, result: MessageResult, seconds: float, is_judged: bool) -> str | None:
        if call.name in self._guarded_tools:
            return None
        step = self._detector.step(call.name, self._detector.arguments(call.arguments), self._budget.model_calls)
        hasher, convert = self._settings.detection.hasher, self._values.of_result
        step.outcome = outcome_of(hasher, result.value, convert, failed=result.failed) or Outcome("", "none")
        step.seconds = step.pause = seconds  # from outside, a slow tool looks like a pause after it
        with self._lock:
            self._turn_has_no_call = False
            self._detector.writes.add_execution(step)
            return self._detector.add_finished(step, call.call_id, is_judged=is_judged)

    def forget_calls(self) -> None:
        with self._lock:
            self._detector.forget_repeats()
            self._detector.circles.restart()
            self._detector.writes.restart()

    def free_results(self) -> None:
        while self._claims_of_run:
            self._claims_of_run.pop().free_result()

    def admit(
        self,
        identity: RunIdentity,
        name: str,
        given: Any,
        found: Arguments | None,
        call_id: str,
        scope: str,
        write_scope: object,
    ) -> Admission:
        settings = self._settings
        observe = settings.detection.observe
        with self._lock:
            self.calls += 1
            self._guarded_tools.add(name)
            self._turn_has_no_call = False
            # Calls of one response are one turn. If no model calls are reported, each call is a turn.
            step = self._detector.step(name, found, self._budget.model_calls or -self.calls)
            step.pause, began = self._pause, time.monotonic()
            if not self._budget.model_calls:
                self._detector.read_prompt("", None)
                self._detector.notice("", can_notify=False)
                self._orders.take_over(call_id, name)
                if time.monotonic() - self._last_active > IDLE_TIMEOUT:
                    self._note_gap(may_be_new_message=True)
            self._stop_state.obey(identity.conversation, has_begun=True)
            agent = self._detector.circles.agent_of(call_id)
            history, nested = (
                self._detector.histories[agent],
                NestedCall.of(found, (identity.run, self._budget.model_calls)),
            )
            is_again = False
            if found and is_random(call_id, name):
                step, is_again = self._step_of_id(call_id, (name, found.hash), step)
            block = refusal("run_stopped", self._stop_state.reason) if self._stop_state.reason else None
            task_call = TaskCall.of(step, self._detector.writes, write_scope, identity.conversation)
            asker = identity.run, agent
            if not (block or is_again or task_call.writes.accepts_retry_offer(step, write_scope, asker)):
                block = self._detector.check(step, agent, nested)
            if not is_again and (block is None or observe):
                history.add(step, is_compared=self._detector.is_compared(step, agent))
                self._detector.circles.add_step(step, call_id)
            elif block:
                self._detector.circles.remove_step(step, call_id)
                self._by_id.pop(call_id, None)
            claims = []
            if found and is_random(call_id, name) and not self._ids_are_reused:
                call, from_queue = f"{call_id} {name} {found.hash}", not self._budget.model_calls
                claims = settings.records.claims(identity, call, scope, from_queue=from_queue)
                self._claims_of_run.append(claims[0])
            settings.once.look_for_misspelling(name, is_write=step.writes)
            once = settings.once.claim(task_call, given, self._values) if name in settings.once.tools else None
            claims += task_call.claims(once, is_repeatable=name in settings.repeatable)

        def on_block(block: BlockedCall) -> bool:
            verb = "would refuse" if observe else "did not run"
            logger.log(settings.detection.log_level, "Loopwatch %s %s: %s", verb, name, block.reason)
            marks.mark_call(name, call_id, found.hash if found else None, block.reason, not observe)
            if block.is_refusal and block.answer["retryable"] and not observe:
                task_call.writes.note_retry_offer(step, write_scope, asker)
                uncount()  # asking again is then no loop
            return not observe

        def on_outcome(result: Any, failed: bool) -> Outcome:
            self._last_active = time.monotonic()
            step.seconds = self._last_active - began
            try:
                outcome = outcome_of(settings.detection.hasher, result, self._values.of_result, failed=failed)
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
                self._detector.circles.remove_step(step, call_id)

        is_once = once is not None and not observe
        return Admission(
            block, claims, settings.wait, step.writes, on_block, on_outcome, on_pause, nested, task_call, is_once
        )

    def _note_gap(self, *, may_be_new_message: bool) -> None:
        """Something may have happened that the guard didn't see, so the model may be allowed to repeat a write."""
        self._last_active = time.monotonic()
        self._detector.writes.add_execution(unseen_action())
        for history in self._detector.histories.values() if may_be_new_message else ():
            history.forget_writes()

    def _step_of_id(self, call_id: str, call: tuple[str, str], step: ToolStep) -> tuple[ToolStep, bool]:
        """The step for a call id, and whether this turn has had it already. Executions of one request are one step."""
        if known := self._by_id.get(call_id):
            self._ids_are_reused |= known[0] != call
            if known[0] == call and known[2] == self._budget.model_calls:
                return known[1], True
        self._by_id[call_id] = call, step, self._budget.model_calls
        if len(self._by_id) > MAX_HISTORY_STEPS:
            self._by_id.popitem(last=False)
        return step, False
