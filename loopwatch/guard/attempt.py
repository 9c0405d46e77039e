"""One tool call passing the guard."""

import asyncio
import json
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from types import TracebackType
from typing import Any, Self, TypeVar

from loopwatch.guard.identity import Claim
from loopwatch.guard.ledgers import ONCE, Entry, MemoryLedger
from loopwatch.guard.nesting import NestedCall
from loopwatch.guard.values import copy_of
from loopwatch.guard.writes import TaskCall
from loopwatch_collector.extract.outcomes import GUARD_FIELD
from loopwatch_collector.model.facts import Outcome

logger = logging.getLogger("loopwatch")
POLL = 0.02  # seconds between looks at a call that another worker is running
T = TypeVar("T")


@dataclass(frozen=True)
class Block:
    """Why a call doesn't run, and what the model gets in its place."""

    reason: str
    answer: Any
    is_refusal: bool = True  # as opposed to an earlier result


def refusal(reason: str, message: str) -> Block:
    return Block(reason, {GUARD_FIELD: reason, "executed": False, "retryable": False, "message": message})


OUTCOME_UNKNOWN = (
    "outcome_unknown",
    "This call was already started and has not reported how it ended, so it may have taken effect. "
    "It was not run again. Check its effect before you ask for it again.",
)
ALREADY_EXECUTED = (
    "already_executed",
    "A call with this id was already executed by another run, whose result can't be shown here. "
    "It was not run again. Check its effect, and make a new call if it is still needed.",
)
ONCE_EXECUTED = (
    "already_executed",
    "Not run: this may be done only once, and it was already done, perhaps in another run or with other details. "
    "That result can't be shown here. Don't ask for it again: look up what was done, or tell the user.",
)
ONCE_UNKNOWN = (
    "outcome_unknown",
    "Not run: this may be done only once, and an earlier attempt may have taken effect. "
    "Don't ask for it again: look up whether it did, and tell the user.",
)
LEDGER_DOWN = (
    "ledger_unavailable",
    "Not run: this may be done only once, and the record of whether it was can't be reached. "
    "Tell the user that it has to be tried again later.",
)
IN_DOUBT = {GUARD_FIELD: "in_doubt"}  # stored in place of a result


class ResultFormat:
    """How to read and keep a framework's results, so that a duplicate gets all that the first execution returned."""

    pauses: tuple[type[BaseException], ...] = ()  # raised by a call that waits for a person, and has not failed

    def read(self, result: Any) -> tuple[Any, bool]:
        """What the model is told, and whether the framework calls it an error."""
        return result, False

    def is_final(self, result: Any) -> bool:
        return True

    def copy(self, result: Any) -> Any:
        """For a framework that changes a result after it has been returned."""
        return result

    def to_json(self, result: Any) -> Any:
        return result

    def from_json(self, stored: Any) -> Any:
        return stored


@dataclass(frozen=True)
class Admission:
    """What the guard has decided before the ledger is asked. By default, the call just runs."""

    block: Block | None = None
    claims: Sequence[Claim] = ()  # none when the call's id proves nothing
    wait: float = 0
    writes: bool = False
    on_block: Callable[[Block], bool] = lambda block: False  # returns whether to enforce it
    on_outcome: Callable[[Any, bool], bool] = lambda told, failed: failed  # returns whether it reads as a failure
    on_pause: Callable[[], None] = lambda: None
    nested: NestedCall | None = None
    in_task: TaskCall | None = None


class Attempt:
    """A context manager, plain or async. Run the tool if `may_run`, and then call `finish`; else use `answer`."""

    def __init__(self, admission: Admission, results: ResultFormat) -> None:
        self._admission, self._results = admission, results
        self._held: list[Claim] = []
        self._returned: list[Any] = []
        self.waits = True  # for another execution that is under way
        self.may_run = False
        self.refused = False  # as opposed to being answered with an earlier result
        self.answer: Any = None

    @property
    def refusal_text(self) -> str:
        return json.dumps(self.answer)

    def finish(self, result: T) -> T:
        self._returned = [result]
        return result

    def defer(self) -> None:
        """The caller goes on before the work is done, and what it does meanwhile is no part of this call."""
        if self._admission.in_task:
            self._admission.in_task.close()

    def __enter__(self) -> Self:
        while not self._decide():
            time.sleep(POLL)
        return self._opened()

    async def __aenter__(self) -> Self:
        while not await self._off_the_loop(self._decide):
            await asyncio.sleep(POLL)
        return self._opened()

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        if not self.may_run:
            return
        if self._admission.nested:
            self._admission.nested.close()
        self.defer()
        step = self._admission.in_task.step if self._admission.in_task else None
        if self._returned and self._results.is_final(result := self._returned[0]):
            if not self._admission.on_outcome(*self._results.read(result)):
                self._store_all(result)
                return
        elif self._returned or isinstance(error, self._results.pauses):
            self._admission.on_pause()
        elif isinstance(error, Exception):
            self._admission.on_outcome(f"{type(error).__name__}: {error}", True)
        elif self._admission.writes or self._uses_ledger():
            # Cancelled half-way, the tool may or may not have acted. Its id stays claimed, as after a crash.
            self._held = [claim for claim in self._held if claim.reason != "duplicate"]
            if step:
                step.outcome = Outcome(failed=True, unclear=True)
        self._release(in_doubt=bool(step and step.outcome and step.outcome.unclear))

    async def __aexit__(self, *details: Any) -> None:
        await self._off_the_loop(lambda: self.__exit__(*details))

    def _opened(self) -> Self:
        if self.may_run and self._admission.nested:
            self._admission.nested.open()
        if self.may_run and self._admission.in_task:
            self._admission.in_task.open()
        return self

    async def _off_the_loop(self, work: Callable[[], T]) -> T:
        return await asyncio.to_thread(work) if self._uses_ledger() else work()

    def _uses_ledger(self) -> bool:
        return not all(isinstance(claim.ledger, MemoryLedger) for claim in self._admission.claims)

    def _decide(self) -> bool:
        """False while another execution of this call is under way."""
        admission, block = self._admission, self._admission.block
        if block is None and (taken := self._claim()):
            claim, entry = taken
            if entry and not entry.done and self.waits and time.time() - entry.started < admission.wait:
                self._release()
                return False
            block = self._instead(claim, entry) if entry else refusal(*LEDGER_DOWN)
            if not block.is_refusal:  # so that this id has its answer too, should it be replayed
                self._store_all(block.answer)
            self._release()
        self.may_run = block is None or not admission.on_block(block)
        if block and not self.may_run:
            self.answer, self.refused = block.answer, block.is_refusal
            admission.on_outcome(*((block.answer, True) if self.refused else self._results.read(block.answer)))
        return True

    def _claim(self) -> tuple[Claim, Entry | None] | None:
        """The claim that keeps the call from running, with the earlier execution unless its ledger is down."""
        for claim in self._admission.claims:
            try:
                entry = claim.take()
            except Exception as error:
                _warn_of(error, "a `once` write is refused" if claim.reason == ONCE else "a duplicate may run")
                if claim.reason == ONCE:
                    return claim, None
                entry = None
            if entry and claim.looks:
                return claim, entry
            if not entry and claim.writes:
                self._held.append(claim)
        return None

    def _instead(self, claim: Claim, entry: Entry) -> Block:
        result = entry.result
        if not entry.done or (type(result) is dict and result.keys() == IN_DOUBT.keys()):
            return refusal(*(ONCE_UNKNOWN if claim.reason == ONCE else OUTCOME_UNKNOWN))
        if claim.reason == ONCE:
            if claim.reader not in result:
                return refusal(*ONCE_EXECUTED)
            result = result[claim.reader]
        elif not claim.shares_result:
            logger.warning("Loopwatch: another run executed this call id. To share its result, name the `conversation`")
            return refusal(*ALREADY_EXECUTED)
        restore = self._copy if isinstance(claim.ledger, MemoryLedger) else self._results.from_json
        return _safely(lambda: Block(claim.reason, restore(result), False)) or refusal(*ALREADY_EXECUTED)

    def _store_all(self, result: Any) -> None:
        while self._held:
            _safely(partial(self._store, self._held.pop(), result))

    def _store(self, claim: Claim, result: Any) -> None:
        keep = self._copy if isinstance(claim.ledger, MemoryLedger) else self._results.to_json
        if claim.reason == ONCE:
            stored = {claim.reader: keep(result)} if claim.reader else {}
        else:
            stored = keep(result) if claim.shares_result else refusal(*ALREADY_EXECUTED).answer
        claim.ledger.finish(claim.key, stored)

    def _copy(self, result: Any) -> Any:
        """Whoever is given a result may change it."""
        return copy_of(self._results.copy(result))

    def _release(self, *, in_doubt: bool = False) -> None:
        while self._held:
            claim = self._held.pop()
            if in_doubt and claim.keeps_doubt:
                _safely(partial(claim.ledger.finish, claim.key, IN_DOUBT))
            else:
                _safely(partial(claim.ledger.release, claim.key))


def _safely(use_ledger: Callable[[], T]) -> T | None:
    """The agent goes on when its ledger is down."""
    try:
        return use_ledger()
    except Exception as error:
        _warn_of(error, "a duplicate may run")
        return None


def _warn_of(error: Exception, consequence: str) -> None:
    logger.warning("Loopwatch: the guard's ledger failed (%s), so %s", type(error).__name__, consequence)
