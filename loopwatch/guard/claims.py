"""Takes a call's ledger claims before it runs, and completes or releases them afterwards."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from loopwatch.guard import answers
from loopwatch.guard.answers import DUPLICATE_WRITE, BlockedCall, quote_of, refusal
from loopwatch.guard.failures import WriteEffect
from loopwatch.guard.identity import DUPLICATE_ID, LedgerClaim
from loopwatch.guard.kept_results import KeptResult, size_of
from loopwatch.guard.large.slices import is_large
from loopwatch.guard.ledgers import ONCE, LedgerEntry, MemoryLedger
from loopwatch.guard.values import copy_of
from loopwatch_collector.extract.outcomes import GUARD_FIELD

if TYPE_CHECKING:
    from loopwatch.guard.attempt import ResultFormat

logger = logging.getLogger("loopwatch")
IN_DOUBT = {GUARD_FIELD: "in_doubt"}  # stored in place of a result
# In memory. Frameworks write and read a result in one call, which stalls the event loop from any thread.
MAX_STORED_BYTES = 2 * 2**20
T = TypeVar("T")


class CallClaims:
    """All the ledger claims of one call."""

    def __init__(self, wanted: Sequence[LedgerClaim], results: "ResultFormat") -> None:
        self._wanted, self._results = wanted, results
        self._held: list[LedgerClaim] = []
        self._unconfirmed: list[LedgerClaim] = []  # these may be another worker's, so they are never released
        self.use_ledger = not all(isinstance(claim.ledger, MemoryLedger) for claim in wanted)

    def may_be_slow(self) -> bool:
        """Whether taking the claims asks a ledger, or may copy a large result of an earlier execution."""
        return self.use_ledger or any(is_large(claim.kept_values()) for claim in self._wanted)

    def take(self) -> tuple[LedgerClaim, LedgerEntry | None] | None:
        """Takes the claims in order. Returns the first that blocks the call, with the earlier execution's entry, or
        with None if its ledger is down."""
        for claim in self._wanted:
            try:
                entry = claim.take()
            except Exception as error:
                _warn_of(error, "a `once` write is refused" if claim.reason == ONCE else "a duplicate may run")
                if claim.reason == ONCE:
                    return claim, None
                self._unconfirmed += [claim] if claim.writes else []
                continue
            if entry and claim.is_checked:
                return claim, entry
            if not entry and claim.writes:
                self._held.append(claim)
        return None

    def answer_instead(self, claim: LedgerClaim, entry: LedgerEntry | None) -> BlockedCall:
        """The answer to a blocked call. It is also stored under the call's id, for a worker that replays that id."""
        block = self._block(claim, entry) if entry else refusal(*answers.LEDGER_DOWN)
        if not block.is_refusal:
            self.store(block.answer)
        while self._held and block.reason == DUPLICATE_WRITE:
            if (own := self._held.pop()).reason == DUPLICATE_ID:
                stored = block.answer if own.shares_result else refusal(*answers.ALREADY_EXECUTED).answer
                _safely(partial(own.ledger.finish, own.key, dict(stored)))
            else:
                _safely(partial(own.ledger.release, own.key))
        self.release(WriteEffect.NONE)
        return block

    def store(self, result: Any) -> None:
        claims, self._held, self._unconfirmed = [*self._held, *self._unconfirmed], [], []
        for claim in reversed(claims):
            _safely(partial(self._store, claim, result))

    def keep_call_id(self) -> None:
        self._held = [claim for claim in self._held if claim.reason != DUPLICATE_ID]

    def release(self, effect: WriteEffect) -> None:
        self._unconfirmed = []
        while self._held:
            claim = self._held.pop()
            if effect in claim.kept_after:
                _safely(partial(claim.ledger.finish, claim.key, IN_DOUBT))
            else:
                _safely(partial(claim.ledger.release, claim.key))

    def _block(self, claim: LedgerClaim, entry: LedgerEntry) -> BlockedCall:
        stored = entry.result
        is_guards_own = type(stored) is dict and GUARD_FIELD in stored
        if not entry.done or (is_guards_own and stored == IN_DOUBT):
            if claim.reason == ONCE:
                return refusal(*answers.ONCE_UNKNOWN)
            return answers.outcome_unknown(may_retry=claim.may_retry and entry.done)
        if claim.reason == DUPLICATE_WRITE:
            return answers.repeated_write(stored, may_retry=claim.may_retry)
        if claim.reason == ONCE:
            quote = _safely(lambda: self._quote(claim, stored[claim.reader])) if claim.reader in stored else None
            if quote is None:
                return refusal(*answers.ONCE_EXECUTED)
            return answers.repeated_write(quote, may_retry=False)
        if not claim.shares_result:
            logger.warning("Loopwatch: another run executed this call id. To share its result, name the `conversation`")
        elif is_guards_own:
            return BlockedCall(stored[GUARD_FIELD], dict(stored))
        elif results := _safely(lambda: self._restore(claim, stored)):
            return BlockedCall(claim.reason, results[0], is_refusal=False)
        return refusal(*answers.ALREADY_EXECUTED)

    def _quote(self, claim: LedgerClaim, stored: Any) -> str | None:
        return next((quote_of(self._results.read(result)[0]) for result in self._restore(claim, stored)), None)

    def _store(self, claim: LedgerClaim, result: Any) -> None:
        stored: Any
        if claim.reason == DUPLICATE_WRITE:
            stored = quote_of(self._results.read(result)[0])
        elif claim.reason == ONCE:
            stored = {claim.reader: self._keep(claim, result)} if claim.reader and _fits(claim, result) else {}
        elif claim.shares_result and _fits(claim, result):
            stored = self._keep(claim, result)
        else:
            stored = refusal(*answers.ALREADY_EXECUTED).answer
        claim.ledger.finish(claim.key, stored)

    def _keep(self, claim: LedgerClaim, result: Any) -> Any:
        is_in_memory = isinstance(claim.ledger, MemoryLedger)
        return KeptResult(result, self._copy) if is_in_memory else self._results.to_json(result)

    def _restore(self, claim: LedgerClaim, stored: Any) -> list[Any]:
        """The result, unless it has been dropped from memory."""
        is_in_memory = isinstance(claim.ledger, MemoryLedger)
        return list(map(self._copy, stored.values)) if is_in_memory else [self._results.from_json(stored)]

    def _copy(self, result: Any) -> Any:
        """Each caller gets a copy, since it may change the result."""
        return copy_of(self._results.copy(result))


def _fits(claim: LedgerClaim, result: Any) -> bool:
    """Whether the claim's ledger takes a result of this size. In memory, `KeptResult` has a limit of its own."""
    return isinstance(claim.ledger, MemoryLedger) or size_of(result, MAX_STORED_BYTES) <= MAX_STORED_BYTES


def _safely(use_ledger: Callable[[], T]) -> T | None:
    """Logs a ledger's failure, so that the agent can go on."""
    try:
        return use_ledger()
    except Exception as error:
        _warn_of(error, "a duplicate may run")
        return None


def _warn_of(error: Exception, consequence: str) -> None:
    logger.warning("Loopwatch: the guard's ledger failed (%s), so %s", type(error).__name__, consequence)
