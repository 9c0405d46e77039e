"""The guard of one run."""

import copy
import functools
import inspect
import logging
import threading
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Collection, Mapping
from typing import Any, Self, TypeVar, cast

import msgspec

from loopwatch.guard import marks
from loopwatch.guard.attempt import Admission, Attempt, Block, refusal
from loopwatch.guard.budget import Budget, Limits, Prices
from loopwatch.guard.history import REMEMBERED_STEPS, History
from loopwatch.guard.ledgers import Ledger, MemoryLedger, plain
from loopwatch_alerts.repeats import LoopLimits, Step
from loopwatch_alerts.tool_names import is_sleep, is_write
from loopwatch_collector.call_ids import is_random
from loopwatch_collector.facts import Outcome
from loopwatch_collector.hashing import Hasher, encoded, without_fields
from loopwatch_collector.internal_errors import report_internal_error
from loopwatch_collector.outcomes import read_outcome

logger = logging.getLogger("loopwatch")
STOP_PREFIX = "Stopped by Loopwatch: "
MOST_REFUSED_TURNS = 3  # for a model that goes from one loop to the next
F = TypeVar("F", bound=Callable[..., Any])


class RunStopped(Exception):
    """The guard has ended the run. Its text is the reason."""


class Guard:
    """Refuses a call that only repeats itself, runs each call id once, and keeps a budget. One guard is one run.

    Args:
        repeats: The identical call that is refused, when those before it gave the same result.
        patience: The poll or page that is refused.
        polls: Tools that may be called again and again while they wait for something.
        writes: Tools that change something, where the name doesn't lead with a verb that says so.
        ignore: Tools that the guard leaves alone.
        ignore_arguments: For each tool, top-level fields to leave out when calls are compared.
        max_model_calls, max_tokens, max_usd: Budgets, checked before each model call.
        prices: Dollars a million tokens, as `{"my-model": {"input": 1, "output": 4}}`.
        ledger: Remembers executed calls across restarts and workers. By default, this process's memory.
        wait: Seconds to wait for another execution of the same call, counted from its start.
        observe: Only log and mark what would have been stopped.
    """

    def __init__(
        self,
        *,
        repeats: int = LoopLimits.repeats,
        patience: int = LoopLimits.patience,
        polls: Collection[str] = (),
        writes: Collection[str] = (),
        ignore: Collection[str] = (),
        ignore_arguments: Mapping[str, Collection[str]] | None = None,
        max_model_calls: int | None = None,
        max_tokens: int | None = None,
        max_usd: float | None = None,
        prices: Prices | None = None,
        ledger: Ledger | None = None,
        wait: float = 60,
        observe: bool = False,
    ) -> None:
        if min(repeats, patience) < 2:
            raise ValueError("repeats and patience must be 2 or more")
        self._loop_limits = LoopLimits(repeats, repeats, max(LoopLimits.scattered, repeats), patience=patience)
        self._polls, self._writes, self._ignore = _names(polls), _names(writes), _names(ignore)
        self._ignore_arguments = {tool: _names(fields) for tool, fields in (ignore_arguments or {}).items()}
        self._limits = Limits(max_model_calls, max_tokens, max_usd, prices or {})
        self._ledger, self._wait, self._observe = ledger or MemoryLedger(), 0 if observe else wait, observe
        self._hasher = Hasher.from_environment()
        self._log_level = logging.WARNING if observe else logging.INFO  # in observe mode, the log is all there is
        self.counts_tokens = bool(max_tokens or max_usd)
        self._begin()

    def fresh(self) -> Self:
        """A guard for another run, with the same settings and ledger."""
        guard = copy.copy(self)
        guard._begin()
        return guard

    @property
    def stopped(self) -> str | None:
        """Why the run was ended, once it has been."""
        return None if self._observe else self._stop_reason

    def tool(self, function: F) -> F:
        """Guards a plain or async function. A refused call returns a dict that tells the model why."""
        signature = inspect.signature(function)

        def arguments(*args: Any, **kwargs: Any) -> dict[str, Any]:
            return dict(signature.bind(*args, **kwargs).arguments)

        def guarded(*args: Any, **kwargs: Any) -> Any:
            return self.call(function.__name__, arguments(*args, **kwargs), lambda: function(*args, **kwargs))

        async def guarded_async(*args: Any, **kwargs: Any) -> Any:
            return await self.acall(function.__name__, arguments(*args, **kwargs), lambda: function(*args, **kwargs))

        return cast(F, functools.wraps(function)(guarded_async if inspect.iscoroutinefunction(function) else guarded))

    def call(self, name: str, arguments: Any, run: Callable[[], Any], call_id: str | None = None) -> Any:
        """Returns `run()`, or the call's earlier result, or a refusal. Raises RunStopped once the run has ended."""
        self._raise_if_stopped()
        with self.attempt(name, arguments, call_id) as attempt:
            return attempt.finish(run()) if attempt.may_run else attempt.answer

    async def acall(
        self, name: str, arguments: Any, run: Callable[[], Awaitable[Any]], call_id: str | None = None
    ) -> Any:
        self._raise_if_stopped()
        async with self.attempt(name, arguments, call_id) as attempt:
            return attempt.finish(await run()) if attempt.may_run else attempt.answer

    def before_model_call(self) -> None:
        """Raises RunStopped when the model has persisted, or a budget is spent."""
        with self._lock:
            if spent := self._budget.spent():
                self._stop("budget", spent)
            self._raise_if_stopped()
            self._budget.model_calls += 1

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
        with self._lock:
            self._budget.record(model, provider, (input_tokens, output_tokens, cache_read_tokens, cache_write_tokens))

    def attempt(self, name: str, arguments: Any, call_id: str | None = None) -> Attempt:
        """For adapters. It never raises: an exception from a tool hangs some frameworks."""
        try:
            if name not in self._ignore:
                return Attempt(self._admit(name, arguments, call_id or ""))
        except Exception:
            report_internal_error("guard a call")
        return Attempt(Admission(None, self._ledger, None, 0, lambda block: False, lambda result, failed: failed))

    def drops_repeat(self, name: str, call_id: str) -> bool:
        """For adapters: whether to take out a call that a response holds for the second time."""
        if name in self._ignore or not is_random(call_id, name):
            return False
        marks.mark_call(name, call_id, None, "duplicate", not self._observe)
        return not self._observe

    def _begin(self) -> None:
        self._lock = threading.RLock()
        self._history, self._budget = History(), Budget(self._limits)
        self._stop_reason: str | None = None
        self._calls = 0
        self._refused_in: dict[int, set[object]] = {}  # by turn
        self._by_id: OrderedDict[str, tuple[tuple[str, str], Step, int]] = OrderedDict()
        self._ids_are_reused = False

    def _raise_if_stopped(self) -> None:
        if self.stopped:
            raise RunStopped(self.stopped)

    def _stop(self, why: str, reason: str) -> None:
        if self._stop_reason is None:
            self._stop_reason = f"{STOP_PREFIX}{reason}."
            logger.log(
                self._log_level, "Loopwatch %s the run: %s", "would stop" if self._observe else "stopped", reason
            )
            marks.mark_stop(why, not self._observe)

    def _admit(self, name: str, given: Any, call_id: str) -> Admission:
        found = self._hasher.arguments(_as_json(given), whole=True)
        compared = without_fields(found, self._ignore_arguments.get(name, ())) if found else None
        with self._lock:
            self._calls += 1
            # Calls of one response are one turn. Without word of model calls, each call is.
            turn = self._budget.model_calls or -self._calls
            writes = name in self._writes or is_write(name)
            sleeps = is_sleep(name) or bool(found and found.sleeps)
            step = Step(name, compared, None, turn, self._loop_limits, writes, name in self._polls, sleeps)
            is_again = False
            if found and is_random(call_id, name):
                step, is_again = self._step_of_id(call_id, (name, found.hash), step)
            block = None if is_again and not self.stopped else self._check(step)
            if not is_again and (block is None or self._observe):
                self._history.add(step)
            elif block:
                self._by_id.pop(call_id, None)
            trusts_id = found and is_random(call_id, name) and not self._ids_are_reused
            key = self._hasher.digest(encoded(f"{call_id} {name} {found.hash}")) if found and trusts_id else None

        def on_block(block: Block) -> bool:
            verb = "would refuse" if self._observe else "did not run"
            logger.log(self._log_level, "Loopwatch %s %s: %s", verb, name, block.reason)
            marks.mark_call(name, call_id, found.hash if found else None, block.reason, not self._observe)
            return not self._observe

        def on_outcome(result: Any, failed: bool) -> bool:
            try:
                step.outcome = read_outcome(self._hasher, _as_json(result), failed=failed) or Outcome("", "none")
            except Exception:
                report_internal_error("read a tool's result")
            return failed or step.failed

        return Admission(block, self._ledger, key, self._wait, on_block, on_outcome)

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

    def _check(self, step: Step) -> Block | None:
        if self.stopped:
            return refusal("run_stopped", self.stopped)
        loop = self._history.loop_of(step)
        if not loop:
            return None
        earlier = [calls for turn, calls in self._refused_in.items() if turn != step.turn]
        if len(earlier) >= MOST_REFUSED_TURNS or any(step.call in calls for calls in earlier):
            self._stop("loop", f"the model kept calling {step.tool} after it was told that this gets nowhere")
        else:
            self._refused_in.setdefault(step.turn, set()).update(each.call for each in loop)
        times = sum(each.call == step.call for each in loop)
        return refusal(
            "repeated_call",
            f"Not run: {step.tool} was already called {times} times with these arguments, and another call would "
            "bring nothing new. Use the results you have, try something different, or answer the user. "
            "Repeating it ends the run.",
        )


def _names(given: Collection[str]) -> frozenset[str]:
    return frozenset([given] if isinstance(given, str) else given)


def _as_json(value: Any) -> Any:
    return value if isinstance(value, str) else msgspec.to_builtins(value, enc_hook=plain, str_keys=True)
