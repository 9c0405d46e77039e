"""One tool call on its way through the guard."""

import asyncio
import json
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from types import TracebackType
from typing import Any, Self, TypeVar

from msgspec.structs import replace

from loopwatch.guard.answers import BlockedCall, quote_of
from loopwatch.guard.claims import CallClaims
from loopwatch.guard.failures import WriteEffect, effect_of_error_text, effect_of_exception
from loopwatch.guard.identity import LedgerClaim
from loopwatch.guard.large.slices import is_large, off_the_loop
from loopwatch.guard.nesting import NestedCall
from loopwatch.guard.writes import TaskCall
from loopwatch_collector.internal_errors import report_internal_error
from loopwatch_collector.model.facts import Arguments, Outcome

POLL_INTERVAL = 0.02  # seconds between looks at a call that another worker is running
T = TypeVar("T")


class ResultFormat:
    """How to read and keep a framework's results, so that a duplicate gets all that the first execution returned.

    Stored `once` entries hold the module and name of this class, or of an adapter's, so none may move.
    """

    pauses: tuple[type[BaseException], ...] = ()  # raised by a call that waits for a person, and has not failed

    def read(self, result: Any) -> tuple[Any, bool]:
        """What the model is told, and whether the framework calls it an error."""
        return result, False

    def is_final(self, result: Any) -> bool:
        return True

    def copy(self, result: Any) -> Any:
        """Copies a result, for a framework that changes it after it has been returned."""
        return result

    def to_json(self, result: Any) -> Any:
        return result

    def from_json(self, stored: Any) -> Any:
        return stored


@dataclass(frozen=True)
class Admission:
    """The guard's decision about a call before any ledger is asked. By default, the call just runs."""

    block: BlockedCall | None = None
    claims: Sequence[LedgerClaim] = ()  # none when the call's id proves nothing
    wait: float = 0
    writes: bool = False
    on_block: Callable[[BlockedCall], bool] = lambda block: False  # returns whether to enforce it
    on_outcome: Callable[[Any, bool], Outcome] = lambda content, failed: Outcome(failed=failed)
    on_pause: Callable[[], None] = lambda: None
    nested: NestedCall | None = None
    task_call: TaskCall | None = None
    is_once: bool = False


@dataclass(frozen=True)
class PendingCall:
    """A call that the guard has not judged yet. That takes two steps, since the first may need a worker thread."""

    arguments: Any
    read_arguments: Callable[[Any], Arguments | None]
    admit: Callable[[Arguments | None], Admission]


class Attempt:
    """One guarded tool call, as a plain or async context manager.

    If `may_run`, run the tool and pass its result to `finish`. Otherwise give the model `answer`.
    """

    def __init__(self, results: ResultFormat, call: PendingCall | None) -> None:
        self._results, self._call = results, call
        self._admission, self._claims = Admission(), CallClaims((), results)
        self._lock = threading.Lock()  # a ledger is asked on another thread
        self._returned: list[Any] = []
        self._is_cancelled = False
        self.waits = True  # for another execution that is under way
        self.may_run = False
        self.refused = False  # as opposed to being answered with an earlier result
        self.answer: Any = None
        self.error: BaseException | None = None  # the tool's own, which a framework has caught
        self.has_begun = True  # an adapter may know that the tool's own code was never reached

    @property
    def writes(self) -> bool:
        return self._admission.writes

    @property
    def is_once(self) -> bool:
        return self._admission.is_once

    @property
    def refusal_text(self) -> str:
        return json.dumps(self.answer, ensure_ascii=False)

    def finish(self, result: T) -> T:
        self._returned = [result]
        return result

    def defer(self) -> None:
        """Notes that the caller goes on before the tool's work is done. What it does meanwhile is no part of this
        call."""
        if self._admission.task_call:
            self._admission.task_call.close()

    @contextmanager
    def in_tool(self) -> Iterator[None]:
        """Wraps the tool's own code, to see its exception. A retry by an inner hook must not repeat a `once` write."""
        if self.is_once and self.error and effect_of_exception(self.error) is not WriteEffect.NONE:
            raise self.error
        self.error = None
        try:
            yield
        except BaseException as error:
            self.error = error
            raise

    def __enter__(self) -> Self:
        with self._admitting() as call:
            if call:
                self._admission = call.admit(call.read_arguments(call.arguments))
        while not self._decide():
            time.sleep(POLL_INTERVAL)
        return self._opened()

    async def __aenter__(self) -> Self:
        with self._admitting() as call:
            if call:
                read = partial(call.read_arguments, call.arguments)
                self._admission = call.admit(await off_the_loop(read) if is_large(call.arguments) else read())
        try:
            while not (await off_the_loop(self._decide) if self._claims.may_be_slow() else self._decide()):
                await asyncio.sleep(POLL_INTERVAL)
        except asyncio.CancelledError:
            self._is_cancelled = True
            asyncio.get_running_loop().run_in_executor(None, self._give_up)
            raise
        return self._opened()

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        if not self.may_run:
            return
        if self._admission.nested:
            self._admission.nested.close()
        self.defer()
        if self._returned and self._results.is_final(self._returned[0]):
            self._end_with_result(self._returned[0])
        elif self._returned or isinstance(error, self._results.pauses):
            self._admission.on_pause()
            self._claims.release(WriteEffect.NONE)
        elif isinstance(error, Exception):
            self._admission.on_outcome(f"{type(error).__name__}: {error}", True)
            self._end_with_failure(effect_of_exception(self.error or error))
        elif self.has_begun and (self.writes or self._claims.use_ledger):
            self._claims.keep_call_id()  # cancelled half-way, the tool may or may not have acted, as after a crash
            self._end_with_failure(WriteEffect.IN_DOUBT)
        else:
            self._claims.release(WriteEffect.NONE)
        self.error = None  # its traceback holds the tool's variables

    async def __aexit__(self, *details: Any) -> None:
        await self.close_async(lambda: self.__exit__(*details), details[1])

    async def close_async(self, close: Callable[[], object], error: BaseException | None = None) -> None:
        """Calls what exits this attempt, on a worker thread if that takes a ledger or reads a large result."""
        if self.may_run and (self._claims.use_ledger or is_large([self._returned, error and error.args])):
            await off_the_loop(close)
        else:
            close()

    @contextmanager
    def _admitting(self) -> Iterator[PendingCall | None]:
        """After an error of the guard's own, the tool just runs."""
        call, self._call = self._call, None
        try:
            yield call
        except Exception:
            report_internal_error("guard a call")
        self._claims = CallClaims(self._admission.claims, self._results)

    def _end_with_result(self, result: Any) -> None:
        content, is_error = self._results.read(result)
        outcome = self._admission.on_outcome(content, is_error or self.error is not None)
        if outcome.prevented:  # a guard further in has refused this call, or one that the tool made
            self._claims.release(WriteEffect.UNREADABLE)
        elif self.error:
            self._end_with_failure(effect_of_exception(self.error))
        elif outcome.failed:
            self._end_with_failure(effect_of_error_text(quote_of(content), is_tools_own=not is_error))
        else:
            self._claims.store(result)

    def _end_with_failure(self, effect: WriteEffect) -> None:
        effect = effect if self.has_begun else WriteEffect.NONE
        if call := self._admission.task_call:
            call.step.outcome = replace(
                call.step.outcome or Outcome(), failed=True, unclear=effect is WriteEffect.IN_DOUBT
            )
        self._claims.release(effect)

    def _opened(self) -> Self:
        if self.may_run and self._admission.nested:
            self._admission.nested.open()
        if self.may_run and self._admission.task_call:
            self._admission.task_call.open()
        return self

    def _give_up(self) -> None:
        """Releases the claims of a call that was cancelled before it began. Waits for a claim that is being taken."""
        with self._lock:
            self._claims.release(WriteEffect.NONE)

    def _decide(self) -> bool:
        """Sets `may_run` or `answer`. Returns False, to be called again, while another execution is under way."""
        admission, block = self._admission, self._admission.block
        with self._lock:
            if self._is_cancelled:
                return True
            if block is None and (taken := self._claims.take()):
                claim, entry = taken
                if entry and not entry.done and self.waits and time.time() - entry.started < admission.wait:
                    self._claims.release(WriteEffect.NONE)
                    return False
                block = self._claims.answer_instead(claim, entry)
        self.may_run = block is None or not admission.on_block(block)
        if block and not self.may_run:
            self.answer, self.refused = block.answer, block.is_refusal
            admission.on_outcome(*((block.answer, True) if self.refused else self._results.read(block.answer)))
        return True
