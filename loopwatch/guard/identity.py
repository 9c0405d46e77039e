"""Which run and conversation a call belongs to, and so who may be given its result."""

import uuid
from dataclasses import dataclass, field

from loopwatch.guard.failures import WriteEffect
from loopwatch.guard.kept_results import KeptResult
from loopwatch.guard.ledgers import ONCE, Ledger, LedgerEntry, MemoryLedger
from loopwatch_collector.identity.hashing import Hasher, encoded

MAX_ONCE_IN_MEMORY = 100_000
DUPLICATE_ID = "duplicate"


@dataclass(frozen=True)
class RunIdentity:
    """The run and conversation that a call belongs to.

    Neither a call id nor the messages identify these: a model cache gives two users the same of both.
    """

    run: str = field(default_factory=lambda: uuid.uuid4().hex)
    resumable: bool = False  # a worker that resumes the run knows it by the same id
    conversation: str | None = None
    memory: MemoryLedger = field(default_factory=MemoryLedger, compare=False)  # it is freed with the run


@dataclass(frozen=True)
class LedgerClaim:
    """A key in a ledger, under which one execution of a call is recorded."""

    ledger: Ledger
    key: str
    reason: str = DUPLICATE_ID  # what a call that finds it taken is marked as
    shares_result: bool = True  # False where other conversations look too
    is_checked: bool = True  # an entry that is already there keeps the call from running
    writes: bool = True
    kept_after: tuple[WriteEffect, ...] = ()  # the failures that leave it taken
    may_retry: bool = False  # a call that finds it taken is told that asking again will run it
    reader: str = ""  # where other conversations look too, the one call that may be given the result

    def take(self) -> LedgerEntry | None:
        """Claims the key, or only reads it unless `writes`. Returns the entry that was already there."""
        return self.ledger.claim(self.key) if self.writes else self.ledger.get(self.key)

    def kept_values(self) -> object:
        """What a ledger in memory holds under this claim."""
        entry = self.ledger.get(self.key)
        return entry and entry.result

    def free_result(self) -> None:
        entry = self.ledger.get(self.key) if isinstance(self.ledger, MemoryLedger) else None
        if entry and isinstance(entry.result, KeptResult):
            entry.result.drop()


class SharedLedgers:
    """The ledgers that a guard shares with its fresh runs. It makes the claims for each call."""

    def __init__(self, ledger: Ledger | None, hasher: Hasher) -> None:
        self.ledger, self._memory, self._hasher = ledger, MemoryLedger(), hasher
        self._of_once = ledger or MemoryLedger(MAX_ONCE_IN_MEMORY)

    def claims(self, identity: RunIdentity, call: str, scope: str, *, from_queue: bool) -> list[LedgerClaim]:
        """The claims for a call id, with the run's own first.

        `from_queue` says that the call came from a queue or a checkpoint, and not from this run's model. Only then does
        an id that an unnamed run has executed mean the same request. If the run's own model gave that id, a cache has
        replayed it.
        """
        shared = self.ledger or self._memory
        claims = [
            LedgerClaim(
                shared if identity.resumable else identity.memory, self._key(("run", identity.run, scope, call))
            )
        ]
        if identity.conversation is not None:
            claims.append(LedgerClaim(shared, self._key(("conversation", identity.conversation, scope, call))))
        is_unnamed = identity.conversation is None and not identity.resumable
        if self.ledger and (is_unnamed or from_queue):
            key = self._hasher.digest(encoded(call))  # stored ledgers hold this key, so it must not change
            claims.append(LedgerClaim(self.ledger, key, shares_result=False, is_checked=from_queue, writes=is_unnamed))
        return claims

    def once(self, subject: str, conversation: str | None = None, call: str = "") -> LedgerClaim:
        """The claim for a `once` write. It blocks every run, but shows its result only to the same call in the same
        named conversation."""
        reader = self._key(("reader", conversation, call)) if conversation else ""
        key = self._key((ONCE, subject))
        unless_declined = WriteEffect.IN_DOUBT, WriteEffect.UNREADABLE
        return LedgerClaim(self._of_once, key, ONCE, shares_result=False, kept_after=unless_declined, reader=reader)

    def _key(self, parts: tuple[str, ...]) -> str:
        return f"{parts[0]}:{self._hasher.digest(encoded(repr(parts)))}"
