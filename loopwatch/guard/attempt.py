"""One tool call passing the guard."""

import asyncio
import json
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from types import TracebackType
from typing import Any, Self, TypeVar

from loopwatch.guard.ledgers import Ledger, MemoryLedger, plain
from loopwatch_collector.outcomes import GUARD_FIELD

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


@dataclass(frozen=True)
class Admission:
    """What the guard has decided before the ledger is asked."""

    block: Block | None
    ledger: Ledger
    key: str | None  # None when the call's id proves nothing
    wait: float
    on_block: Callable[[Block], bool]  # returns whether to enforce it
    on_outcome: Callable[[Any, bool], bool]  # returns whether the result reads as a failure


class Attempt:
    """A context manager, plain or async. Run the tool if `may_run`, and then call `finish`; else use `answer`."""

    def __init__(self, admission: Admission) -> None:
        self._admission = admission
        self._owns_key = False
        self._finished: tuple[Any, bool] | None = None
        self.may_run = False
        self.refused = False  # as opposed to being answered with an earlier result
        self.answer: Any = None

    @property
    def text(self) -> str:
        """The answer, for a framework whose results are text."""
        return self.answer if isinstance(self.answer, str) else json.dumps(self.answer, default=plain)

    def finish(self, result: T, *, failed: bool = False) -> T:
        self._finished = result, failed
        return result

    def __enter__(self) -> Self:
        while not self._decide():
            time.sleep(POLL)
        return self

    async def __aenter__(self) -> Self:
        while not await self._off_the_loop(self._decide):
            await asyncio.sleep(POLL)
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        if not self.may_run:
            return
        if self._finished is None and isinstance(error, Exception):
            self._finished = f"{type(error).__name__}: {error}", True
        # Cancelled half-way, the tool may or may not have acted. Its claim stays, as after a crash.
        if self._finished is not None:
            result, failed = self._finished
            failed = self._admission.on_outcome(result, failed)
            if self._owns_key and (key := self._admission.key):
                ledger = self._admission.ledger
                _safely(lambda: ledger.release(key) if failed else ledger.finish(key, result))

    async def __aexit__(self, *details: Any) -> None:
        await self._off_the_loop(lambda: self.__exit__(*details))

    async def _off_the_loop(self, work: Callable[[], T]) -> T:
        is_instant = self._admission.key is None or isinstance(self._admission.ledger, MemoryLedger)
        return work() if is_instant else await asyncio.to_thread(work)

    def _decide(self) -> bool:
        """False while another execution of this call is under way."""
        admission, block = self._admission, self._admission.block
        if block is None and (key := admission.key):
            entry = _safely(lambda: admission.ledger.claim(key))
            self._owns_key = entry is None
            if entry and entry.done:
                block = Block("duplicate", entry.result)
            elif entry and time.time() - entry.started < admission.wait:
                return False
            elif entry:
                block = refusal(
                    "outcome_unknown",
                    "This call was already started and has not reported back, so it may have taken effect. "
                    "It was not run again. Check its effect before you ask for it again.",
                )
        self.may_run = block is None or not admission.on_block(block)
        if block and not self.may_run:
            self.answer, self.refused = block.answer, block.reason != "duplicate"
            admission.on_outcome(block.answer, self.refused)
        return True


def _safely(use_ledger: Callable[[], T]) -> T | None:
    """The agent goes on when its ledger is down."""
    try:
        return use_ledger()
    except Exception as error:
        logger.warning("Loopwatch: the guard's ledger failed (%s), so a duplicate may run", type(error).__name__)
        return None
