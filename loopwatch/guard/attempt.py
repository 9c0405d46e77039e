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
from loopwatch.guard.ledgers import Entry, MemoryLedger
from loopwatch.guard.nesting import NestedCall
from loopwatch.guard.values import copy_of
from loopwatch_collector.extract.outcomes import GUARD_FIELD

logger = logging.getLogger("loopwatch")
POLL = 0.02  # seconds between looks at a call that another worker is running
T = TypeVar("T")


@dataclass(frozen=True)
class Block:
    """Why a call doesn't run, and what the model gets in its place."""

    reason: str
    answer: Any


def refusal(reason: str, message: str) -> Block:
    return Block(reason, {GUARD_FIELD: reason, "executed": False, "retryable": False, "message": message})


OUTCOME_UNKNOWN = (
    "outcome_unknown",
    "This call was already started and has not reported back, so it may have taken effect. "
    "It was not run again. Check its effect before you ask for it again.",
)
ALREADY_EXECUTED = (
    "already_executed",
    "A call with this id was already executed by another run, whose result can't be shown here. "
    "It was not run again. Check its effect, and make a new call if it is still needed.",
)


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


class Attempt:
    """A context manager, plain or async. Run the tool if `may_run`, and then call `finish`; else use `answer`."""

    def __init__(self, admission: Admission, results: ResultFormat) -> None:
        self._admission, self._results = admission, results
        self._held: list[Claim] = []
        self._returned: list[Any] = []
        self.may_run = False
        self.refused = False  # as opposed to being answered with an earlier result
        self.answer: Any = None

    @property
    def refusal_text(self) -> str:
        return json.dumps(self.answer)

    def finish(self, result: T) -> T:
        self._returned = [result]
        return result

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
        if self._returned and self._results.is_final(result := self._returned[0]):
            if not self._admission.on_outcome(*self._results.read(result)):
                for claim in self._held:
                    _safely(partial(self._store, claim, result))
                return
        elif self._returned or isinstance(error, self._results.pauses):
            self._admission.on_pause()
        elif isinstance(error, Exception):
            self._admission.on_outcome(f"{type(error).__name__}: {error}", True)
        elif self._admission.writes or self._uses_ledger():
            return  # Cancelled half-way, the tool may or may not have acted. Its claims stay, as after a crash.
        self._release()

    async def __aexit__(self, *details: Any) -> None:
        await self._off_the_loop(lambda: self.__exit__(*details))

    def _opened(self) -> Self:
        if self.may_run and self._admission.nested:
            self._admission.nested.open()
        return self

    async def _off_the_loop(self, work: Callable[[], T]) -> T:
        return await asyncio.to_thread(work) if self._uses_ledger() else work()

    def _uses_ledger(self) -> bool:
        return not all(isinstance(claim.ledger, MemoryLedger) for claim in self._admission.claims)

    def _decide(self) -> bool:
        """False while another execution of this call is under way."""
        admission, block = self._admission, self._admission.block
        if block is None and (taken := self._claim()):
            self._release()
            claim, entry = taken
            if not entry.done and time.time() - entry.started < admission.wait:
                return False
            block = self._instead(claim, entry)
        self.may_run = block is None or not admission.on_block(block)
        if block and not self.may_run:
            self.answer, self.refused = block.answer, block.reason != "duplicate"
            admission.on_outcome(*((block.answer, True) if self.refused else self._results.read(block.answer)))
        return True

    def _claim(self) -> tuple[Claim, Entry] | None:
        """The earlier execution, if there is one."""
        for claim in self._admission.claims:
            entry = _safely(claim.take)
            if entry and claim.looks:
                return claim, entry
            if not entry and claim.writes:
                self._held.append(claim)
        return None

    def _instead(self, claim: Claim, entry: Entry) -> Block:
        if not entry.done:
            return refusal(*OUTCOME_UNKNOWN)
        if not claim.shares_result:
            logger.warning("Loopwatch: another run executed this call id. To share its result, name the `conversation`")
            return refusal(*ALREADY_EXECUTED)
        restore = self._copy if isinstance(claim.ledger, MemoryLedger) else self._results.from_json
        return _safely(lambda: Block("duplicate", restore(entry.result))) or refusal(*ALREADY_EXECUTED)

    def _store(self, claim: Claim, result: Any) -> None:
        keep = self._copy if isinstance(claim.ledger, MemoryLedger) else self._results.to_json
        claim.ledger.finish(claim.key, keep(result) if claim.shares_result else refusal(*ALREADY_EXECUTED).answer)

    def _copy(self, result: Any) -> Any:
        """Whoever is given a result may change it."""
        return copy_of(self._results.copy(result))

    def _release(self) -> None:
        while self._held:
            claim = self._held.pop()
            _safely(partial(claim.ledger.release, claim.key))


def _safely(use_ledger: Callable[[], T]) -> T | None:
    """The agent goes on when its ledger is down."""
    try:
        return use_ledger()
    except Exception as error:
        logger.warning("Loopwatch: the guard's ledger failed (%s), so a duplicate may run", type(error).__name__)
        return None
