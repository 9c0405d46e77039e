"""The guard of one run."""

import copy
import threading
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

from loopwatch.guard import marks
from loopwatch.guard.attempt import Admission, Attempt, PendingCall, ResultFormat
from loopwatch.guard.budget import BudgetLimits, Prices, RunBudget, warn_once
from loopwatch.guard.circles import CircleSettings
from loopwatch.guard.current import CurrentRun, restoring_current_run
from loopwatch.guard.decorator import F, guarded_tool
from loopwatch.guard.ending import RunStopped, StopState
from loopwatch.guard.gate import CallGate, SharedSettings
from loopwatch.guard.identity import RunIdentity, SharedLedgers
from loopwatch.guard.ledgers import Ledger
from loopwatch.guard.loop_detector import DetectionSettings, LoopDetector
from loopwatch.guard.once import OnceFields, OnceWrites
from loopwatch.guard.orders import OrderedRun
from loopwatch.guard.prompts import PromptView, prompt_of
from loopwatch.guard.values import ValueConverter
from loopwatch.sdk.integrations.outlets import listen_for_guards
from loopwatch_alerts.patterns.steps import LoopLimits
from loopwatch_collector.extract.calls import MessageCall, MessageResult
from loopwatch_collector.extract.replies import usage_of
from loopwatch_collector.identity.call_ids import is_random
from loopwatch_collector.identity.hashing import Hasher
from loopwatch_collector.internal_errors import report_internal_error
from loopwatch_collector.model.facts import Arguments, Usage

PLAIN_RESULTS = ResultFormat()


class Guard:
    """Ends loops and circles, runs each write and call id once, and keeps a budget. One guard is one run.

    Args:
        repeats: The identical call that is refused, when those before it gave the same result.
        patience: The poll or page that is refused, when those before it brought no news.
        circles: False to leave circles alone, or limits such as `{"reworded": 8, "grace": 5}`.
        polls: Tools that may be called again and again while they wait for something.
        writes: Tools that change something, where the name doesn't lead with a verb that says so.
        repeatable: Writes that may be made twice in one task with the same arguments, with no question asked.
        once: Writes that run once across runs and workers, each with its arguments: `{"refund": ["order_id"]}`.
        ignore: Tools that the guard leaves alone.
        ignore_arguments: For each tool, top-level fields to leave out when calls are compared.
        max_model_calls, max_tokens, max_usd: Budgets, checked before each model call.
        prices: Dollars a million tokens, as `{"my-model": {"input": 1, "output": 4}}`.
        ledger: Remembers executed calls across restarts and workers. By default, this process's memory.
        conversation: The id of one user's conversation, or of one job. Only its runs are given each other's results.
        wait: Seconds to wait for another execution of the same call, counted from its start.
        observe: Only log and mark what would have been stopped.
    """

    identity: RunIdentity

    def __init__(
        self,
        *,
        repeats: int = LoopLimits.repeats,
        patience: int = LoopLimits.patience,
        circles: bool | Mapping[str, int] = True,
        polls: Collection[str] = (),
        writes: Collection[str] = (),
        repeatable: Collection[str] = (),
        once: OnceFields | None = None,
        ignore: Collection[str] = (),
        ignore_arguments: Mapping[str, Collection[str]] | None = None,
        max_model_calls: int | None = None,
        max_tokens: int | None = None,
        max_usd: float | None = None,
        prices: Prices | None = None,
        ledger: Ledger | None = None,
        conversation: str | None = None,
        wait: float = 60,
        observe: bool = False,
    ) -> None:
        if min(repeats, patience) < 2:
            raise ValueError("repeats and patience must be 2 or more")
        hasher, self._ignore = Hasher.from_environment(), _names(ignore)
        records = SharedLedgers(ledger, hasher)
        only_once, repeatable = OnceWrites(once or {}, records), _names(repeatable)
        if both := only_once.tools & (self._ignore | repeatable):
            raise ValueError(f"{min(both)} is in `once`, so it can't be in `ignore` or `repeatable`")
        detection = DetectionSettings(
            hasher,
            LoopLimits(repeats, repeats, max(LoopLimits.scattered, repeats), patience=patience),
            CircleSettings.of(circles),
            _names(polls),
            _names(writes) | only_once.tools,
            {tool: _names(fields) for tool, fields in (ignore_arguments or {}).items()},
            observe,
        )
        self._limits = BudgetLimits(max_model_calls, max_tokens, max_usd, prices or {})
        self._settings = SharedSettings(detection, records, only_once, repeatable, 0 if observe else wait)
        self._observe = observe
        self.counts_tokens = bool(max_tokens or max_usd)
        self._begin(RunIdentity(conversation=_id(conversation)), ())
        self._run_trackers: tuple[CurrentRun[Guard], ...] = (self._current,)
        listen_for_guards(has_new_guard=True)

    def fresh(self, conversation: str | None = None) -> Self:
        """A guard for another run, with the same settings and ledger. Decorated functions now count for that run."""
        guard = copy.copy(self)
        guard._begin(RunIdentity(conversation=_id(conversation)), self._run_trackers)
        guard._enter()
        return guard

    def for_run(self, run_id: str | None = None, conversation: object = None) -> Self:
        """For adapters: a guard for a run, with the ids that the framework has for it."""
        guard, named = copy.copy(self), self.identity.conversation
        guard._begin(RunIdentity(run_id, True, named) if run_id else RunIdentity(conversation=named), ())
        guard.learn_conversation(conversation)
        return guard

    def learn_conversation(self, conversation: object) -> None:
        """For adapters. Many programs give all users one id, such as "default", so it counts only with a ledger."""
        if self._settings.records.ledger and self.identity.conversation is None:
            self.identity = replace(self.identity, conversation=_id(conversation))

    @property
    def stopped(self) -> str | None:
        """Why the run was ended, once it has been."""
        return self._stop_state.reason

    @property
    def is_ending(self) -> bool:
        """For adapters: whether the next model call would be refused."""
        return not self._observe and bool(self.stopped or self._budget.spent())

    def tool(self, function: F) -> F:
        """Guards any callable. A refused call gives a dict that tells the model why."""
        if self._current not in self._run_trackers:
            self._run_trackers += (self._current,)
        guarded = guarded_tool(function, self._calling_run)
        self._settings.once.note_tool(guarded.__name__)
        return guarded

    def call(self, name: str, arguments: Any, run: Callable[[], Any], call_id: str | None = None) -> Any:
        """Returns `run()`, or the call id's first result, or a refusal. Raises RunStopped once the run has ended."""
        self.raise_if_stopped()
        with self.attempt(name, arguments, call_id) as attempt, restoring_current_run():
            return attempt.finish(run()) if attempt.may_run else attempt.answer

    async def acall(
        self, name: str, arguments: Any, run: Callable[[], Awaitable[Any]], call_id: str | None = None
    ) -> Any:
        self.raise_if_stopped()
        async with self.attempt(name, arguments, call_id) as attempt:
            with restoring_current_run():
                return attempt.finish(await run()) if attempt.may_run else attempt.answer

    def release(self, name: str, arguments: Mapping[str, Any]) -> None:
        """Lets a `once` write run again in a later task, as when you have found that it never went through."""
        self._settings.once.release(name, arguments, self.values)

    def before_model_call(self, messages: Sequence[Any] | None = None, agent: str = "") -> str | None:
        """Raises RunStopped when the model has persisted, or a budget is spent.

        Given the request's `messages`, it returns a notice to send with them when the run goes in circles.
        """
        return self.begin_turn(
            agent, None if messages is None else prompt_of(messages), can_notify=messages is not None
        )

    def record_reply(self, text: str | None, calls: Sequence[tuple[str, Any, str]] = (), agent: str = "") -> None:
        """What the model answered. Each call is its tool, arguments and id, and may be one that no guard will see."""
        self.detector.record_reply(text, calls, agent)

    def begin_turn(self, agent: str, prompt: PromptView | None, *, can_notify: bool = True) -> str | None:
        """For adapters: `before_model_call`. `can_notify` says that a notice would reach the model."""
        with self._lock:
            self.orders.take_over_task(prompt)
            self.detector.read_prompt(agent, prompt)
            notice = self.detector.notice(agent, can_notify=can_notify)
            self.count_model_call(sees_messages=prompt is not None)
            return notice

    def count_model_call(self, *, sees_messages: bool = True) -> None:
        """For adapters. Raises RunStopped if the run may make no more model calls."""
        self._enter()
        with self._lock:
            self.check_budget()
            self.raise_if_stopped()
            self._budget.model_calls += 1
            self._gate.begin_turn(sees_messages=sees_messages)
        self.orders.expect("model")

    def record_turn(self, prompt: PromptView) -> None:
        """For adapters: a model call of this run that another worker has made."""
        with self._lock:
            self.detector.read_prompt("", prompt)
            self._budget.model_calls += 1

    def record_call(self, call: MessageCall, result: MessageResult, seconds: float, *, is_judged: bool) -> str | None:
        """For adapters: a tool call that has already run. Returns a notice for the model if it was part of a loop."""
        if call.name in self._ignore:
            self._gate.pass_ignored(call.name, call.call_id)
            return None
        return self._gate.pass_finished(call, result, seconds, is_judged)

    def check_budget(self) -> None:
        """For adapters: ends the run if it can't afford another model call."""
        with self._lock:
            if spent := self._budget.spent():
                self._stop_state.stop("budget", spent)

    def forget_calls(self) -> None:
        """For adapters: someone has said something new, so the same calls may be needed again. Budgets go on."""
        self._gate.forget_calls()

    def free_results(self) -> None:
        """For adapters: a run that could have been resumed is over. Its call ids still don't run again."""
        self._gate.free_results()

    def record_usage(
        self,
        model: str,
        input_tokens: int,
        output_tokens: int,
        cache_read_tokens: int = 0,
        cache_write_tokens: int = 0,
        provider: str = "",
    ) -> None:
        """Input includes cached tokens."""
        self.spend(model, usage_of(input_tokens, output_tokens, cache_read_tokens, cache_write_tokens), provider)

    def spend(self, model: str, usage: Usage | None, provider: str = "") -> None:
        """For adapters, which may also know the tier and the kinds of token."""
        with self._lock:
            self._budget.record(model, provider, usage)

    def attempt(
        self,
        name: str,
        arguments: Any,
        call_id: str | None = None,
        results: ResultFormat = PLAIN_RESULTS,
        scope: str = "",
        *,
        shares_writes: bool = False,
    ) -> Attempt:
        """For adapters. It never raises: an exception from a tool hangs some frameworks.

        `scope` keeps apart the results of a run's branches that have states of their own. With `shares_writes`,
        this call does the same in any of them.
        """
        write_scope = type(results), "" if shares_writes else scope  # no framework can read another's results

        def admit(facts: Arguments | None) -> Admission:
            return self._gate.admit(self.identity, name, arguments, facts, call_id or "", scope, write_scope)

        try:
            self.orders.expect("tool")
            if name not in self._ignore:
                return Attempt(results, PendingCall(arguments, self.detector.arguments, admit))
            self._gate.pass_ignored(name, call_id or "")
        except Exception:
            report_internal_error("guard a call")
        return Attempt(results, None)

    def drops_repeat(self, name: str, call_id: str) -> bool:
        """For adapters: whether to take out a call that a response holds for the second time."""
        if name in self._ignore or not is_random(call_id, name):
            return False
        marks.mark_call(name, call_id, None, "duplicate", not self._observe)
        return not self._observe

    def obey(self) -> bool:
        """For adapters: ends the run if the server has ordered that, and says whether it has."""
        with self._lock:
            has_begun = bool(self._budget.model_calls or self._gate.calls)
            return self._stop_state.obey(self.identity.conversation, has_begun=has_begun)

    def raise_if_stopped(self) -> None:
        self.obey()
        if self.stopped:
            raise RunStopped(self.stopped)

    def _begin(self, identity: RunIdentity, run_trackers: "tuple[CurrentRun[Guard], ...]") -> None:
        self.identity = identity
        # For the guard at the model client: this one gives its runs their settings, or this run has asked for a tool.
        self.guards_clients, self.awaits_tools = False, True
        # The decorated functions of the guards that this one came from follow it.
        self._current: CurrentRun[Guard] = CurrentRun()
        self._run_trackers = run_trackers
        self._lock: threading.RLock = threading.RLock()
        self._budget, self.values = RunBudget(self._limits), ValueConverter()
        detection = self._settings.detection
        self.orders = OrderedRun()  # also for adapters
        self._stop_state = StopState(self.orders, self._lock, self._observe, detection.log_level)
        self.detector = LoopDetector(detection, self.values, self._lock, self._stop_state)  # also for adapters
        self._gate = CallGate(
            self._settings, self.detector, self.values, self._budget, self.orders, self._stop_state, self._lock
        )

    def _enter(self) -> None:
        for tracker in self._run_trackers:
            tracker.enter(self)

    def _calling_run(self) -> "Guard":
        if self.guards_clients:
            # A framework may run a tool in another task than its model call. The next request then shows the call.
            run = self._current.own_run()
            return run if run and run.awaits_tools else self.for_run()
        runs = self._current.candidates() or {self}
        if len(runs) == 1:
            return runs.pop()
        warn_once("a decorated tool was called in a thread that belongs to no run; there, use `run.tool(function)`")
        return self.for_run()  # counted for the wrong run, it would stop an honest one


def _names(given: Collection[str]) -> frozenset[str]:
    return frozenset([given] if isinstance(given, str) else given)


def _id(given: object) -> str | None:
    return None if given is None else str(given) or None
