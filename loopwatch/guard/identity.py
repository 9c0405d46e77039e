"""Which run and conversation a call belongs to, and so who may be given its result."""

import uuid
from dataclasses import dataclass, field

from loopwatch.guard.failures import Effect
from loopwatch.guard.kept_results import KeptResult
from loopwatch.guard.ledgers import ONCE, Entry, Ledger, MemoryLedger
from loopwatch_collector.identity.hashing import Hasher, encoded

REMEMBERED_ONCE = 100_000
DUPLICATE_ID = "duplicate"


@dataclass(frozen=True)
class Identity:
    """A call id tells neither, nor do the messages: a model cache gives two users the same of both."""

    run: str = field(default_factory=lambda: uuid.uuid4().hex)
    resumable: bool = False  # a worker that resumes the run knows it by the same id
    conversation: str | None = None
    memory: MemoryLedger = field(default_factory=MemoryLedger, compare=False)  # it is freed with the run


@dataclass(frozen=True)
class Claim:
    """A place where one execution of a call is recorded."""

    ledger: Ledger
    key: str
    reason: str = DUPLICATE_ID  # what a call that finds it taken is marked as
    shares_result: bool = True  # False where other conversations look too
    looks: bool = True  # an entry that is already there keeps the call from running
    writes: bool = True
    stays_after: tuple[Effect, ...] = ()  # the failures that leave it taken
    may_ask_again: bool = False  # a call that finds it taken is told that asking again will run it
    reader: str = ""  # where other conversations look too, the one call that may be given the result

    def take(self) -> Entry | None:
        """The entry that was already there."""
        return self.ledger.claim(self.key) if self.writes else self.ledger.get(self.key)

    def kept_values(self) -> object:
        """What a ledger in memory holds under this claim."""
        entry = self.ledger.get(self.key)
        return entry and entry.result

    def free_result(self) -> None:
        entry = self.ledger.get(self.key) if isinstance(self.ledger, MemoryLedger) else None
        if entry and isinstance(entry.result, KeptResult):
            entry.result.drop()


class Records:
    """The memory and the ledger that a guard shares with its fresh runs."""

    def __init__(self, ledger: Ledger | None, hasher: Hasher) -> None:
        self.ledger, self._memory, self._hasher = ledger, MemoryLedger(), hasher
        self._of_once = ledger or MemoryLedger(REMEMBERED_ONCE)

    def claims(self, identity: Identity, call: str, scope: str, *, handed_over: bool) -> list[Claim]:
        """`handed_over` says that the call came from a queue or a checkpoint, and not from this run's model.

        Only then does an id that an unnamed run has executed mean the same request. If the run's own model gave that
        id, a cache has replayed it. The run's own claim comes first.
        """
        shared = self.ledger or self._memory
        claims = [
            Claim(shared if identity.resumable else identity.memory, self._key(("run", identity.run, scope, call)))
        ]
        if identity.conversation is not None:
            claims.append(Claim(shared, self._key(("conversation", identity.conversation, scope, call))))
        is_unnamed = identity.conversation is None and not identity.resumable
        if self.ledger and (is_unnamed or handed_over):
            key = self._hasher.digest(encoded(call))  # stored ledgers hold this key, so it must not change
            claims.append(Claim(self.ledger, key, shares_result=False, looks=handed_over, writes=is_unnamed))
        return claims

    def once(self, subject: str, conversation: str | None = None, call: str = "") -> Claim:
        """Any run is kept from it. Its result answers only the same call in the same named conversation."""
        reader = self._key(("reader", conversation, call)) if conversation else ""
        key = self._key((ONCE, subject))
        unless_declined = Effect.IN_DOUBT, Effect.UNREADABLE
        return Claim(self._of_once, key, ONCE, shares_result=False, stays_after=unless_declined, reader=reader)

    def _key(self, parts: tuple[str, ...]) -> str:
        return f"{parts[0]}:{self._hasher.digest(encoded(repr(parts)))}"
