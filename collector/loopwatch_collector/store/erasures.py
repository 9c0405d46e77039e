"""What was erased, remembered as digests, so that late spans can be refused and no name is kept."""

import threading
from collections.abc import Iterable, Sequence
from hashlib import blake2b, sha256
from typing import Literal, Protocol
from uuid import uuid4

from msgspec import Struct

from loopwatch_collector.model.facts import SpanFacts
from loopwatch_collector.model.run import Trace
from loopwatch_collector.model.span import MAX_TIME
from loopwatch_collector.runs.joining import CONVERSATION, ids_among, join_keys

Erasable = Literal["trace", "conversation", "service"]
# For this many seconds after a service is erased, its spans that began earlier are refused. With no end to that, a
# sender whose clock is years behind would never be seen again.
MAX_OUTAGE = 86_400


def name_digest(name: str) -> int:
    """`name_digest_sql` gives the same number."""
    return int.from_bytes(sha256(name.encode()).digest()[:8], "little")


def name_digest_sql(expression: str) -> str:
    return f"reinterpretAsUInt64(substring(SHA256({expression}), 1, 8))"


def share_digest(trace_id: str, service: int) -> int:
    return name_digest(f"{trace_id}{service}")


def key_digest(join_key: str) -> int:
    """As the table of join keys holds it."""
    return int.from_bytes(blake2b(join_key.encode(), digest_size=8).digest())


class ErasureCommand(Struct, frozen=True):
    """One command to erase a trace, a conversation or a service."""

    kind: Erasable
    name: int  # a digest
    at: float
    stored_until_ms: int = 0  # of a service: the last time received, which another receiver's clock can put after `at`
    latest_start: int = 0  # of a service: when the last of its erased spans began


class ErasedDigests(Struct, omit_defaults=True):
    """Digests of the traces and ids that one command erases. Late spans are recognised by them."""

    traces: set[int] = set()
    shares: set[int] = set()  # of a service's spans in one trace, which may also hold other services' spans
    ids: set[int] = set()  # join keys of calls and responses
    # A later turn of a conversation is new work, but its prompt repeats the erased text. It keeps only its facts.
    conversations: set[int] = set()
    later_turns: set[int] = set()

    @classmethod
    def union(cls, parts: Iterable["ErasedDigests"]) -> "ErasedDigests":
        whole = cls()
        for part in parts:
            whole.update(part)
        return whole

    def __bool__(self) -> bool:
        return any(getattr(self, field) for field in self.__struct_fields__)

    def __sub__(self, other: "ErasedDigests") -> "ErasedDigests":
        return ErasedDigests(*(getattr(self, field) - getattr(other, field) for field in self.__struct_fields__))

    def update(self, other: "ErasedDigests") -> None:
        for field in self.__struct_fields__:
            getattr(self, field).update(getattr(other, field))


class StoredErasure(Struct, frozen=True):
    """A stored record of a command. The first has no digests, and whoever finds more to erase stores another."""

    subject: ErasureCommand
    recorded: float
    marks: ErasedDigests
    is_merged: bool = False  # from records that need no more sweeps


class ServiceSpans:
    """The spans and log records that one service has in one trace."""

    def __init__(self, spans: Sequence[SpanFacts]) -> None:
        self.trace_id, self.service = spans[0].trace_id, spans[0].service
        # A log record may have no time, and must not make new work look old.
        self.start = min([span.start for span in spans if span.start or not span.is_log], default=MAX_TIME)
        self.trace, self.of_service = name_digest(self.trace_id), name_digest(self.service)
        self.digest = share_digest(self.trace_id, self.of_service)
        self.names = {name_digest(name) for name in {span.conversation for span in spans} if name}
        keys, _ = join_keys(Trace(self.trace_id, {span.span_id: span for span in spans}, self.service))
        self.ids = {key_digest(key) for key in ids_among(keys)}
        self.conversations = {key_digest(key) for key in keys if key[0] == CONVERSATION}

    def marks(self, whole_trace: bool) -> ErasedDigests:
        own = ErasedDigests(traces={self.trace}) if whole_trace else ErasedDigests(shares={self.digest})
        own.update(ErasedDigests(ids=self.ids, conversations=self.conversations))
        return own


def spans_by_service(facts: Iterable[SpanFacts]) -> list[ServiceSpans]:
    grouped: dict[tuple[str, str], list[SpanFacts]] = {}
    for span in facts:
        grouped.setdefault((span.trace_id, span.service), []).append(span)
    return [ServiceSpans(spans) for spans in grouped.values()]


class ErasureRecords(Protocol):
    """Where the erasures are stored."""

    def put(self, key: str, value: StoredErasure, keep_from: float) -> None: ...
    def some(self, keys: Iterable[str]) -> dict[str, StoredErasure]: ...
    def erase(self, keys: Iterable[str]) -> None: ...
    def keys(self) -> set[str]: ...
    def version(self) -> object:
        """Differs once a record has come or gone, and is cheap to ask for."""


class ErasureLog:
    """The stored erasures. A record never changes, and expires with the command that it belongs to."""

    def __init__(self, records: ErasureRecords) -> None:
        self.records = records
        self.inserting = threading.Lock()  # held from the screening of spans until they are stored

    def add(self, subject: ErasureCommand, marks: ErasedDigests, now: float, is_merged: bool = False) -> str:
        key = uuid4().hex
        self.records.put(key, StoredErasure(subject, now, marks, is_merged), subject.at)
        return key

    def follow(self) -> "ErasureIndex":
        return ErasureIndex(self.records)


class ErasureIndex:
    """One thread's index of the stored erasures. It is empty until refreshed, and false while nothing is erased."""

    def __init__(self, records: ErasureRecords) -> None:
        self._records = records
        self._version: object = None
        self.erasures: dict[str, StoredErasure] = {}
        self._subjects: dict[tuple[str, int], ErasureCommand] = {}  # by a field of Marks or a kind, and a digest

    def __bool__(self) -> bool:
        return bool(self.erasures)

    def refresh(self) -> bool:
        """Whether more was erased since the last call, by any process."""
        version = self._records.version()
        if version == self._version:
            return False
        keys = self._records.keys()
        added = self._records.some(keys - self.erasures.keys())
        has_expired = not keys.issuperset(self.erasures)
        self.erasures = {key: record for key, record in self.erasures.items() if key in keys} | added
        if has_expired:
            self._subjects = {}
        for erasure in (self.erasures if has_expired else added).values():
            self.learn(erasure.subject, erasure.marks)
        self._version = version
        return bool(added)

    def learn(self, subject: ErasureCommand, marks: ErasedDigests) -> None:
        marked = [(field, digest) for field in marks.__struct_fields__ for digest in getattr(marks, field)]
        for key in [(subject.kind, subject.name), *marked]:
            if self._subjects.setdefault(key, subject).at < subject.at:
                self._subjects[key] = subject

    def forget(self) -> None:
        """The next refresh reads everything again."""
        self._version, self.erasures, self._subjects = None, {}, {}

    def unknown(self, marks: ErasedDigests) -> ErasedDigests:
        fields = marks.__struct_fields__
        return ErasedDigests(
            *({d for d in getattr(marks, field) if (field, d) not in self._subjects} for field in fields)
        )

    def took(self, trace_id: str, service: str, first_received: float) -> bool:
        """Whether this service's spans in a trace were erased. If so, read what is left of it from the store."""
        if self._by_trace(name_digest(trace_id), share_digest(trace_id, name_digest(service))):
            return True
        subject = self._subjects.get(("service", name_digest(service)))
        return subject is not None and round(first_received * 1000) <= subject.stored_until_ms

    def refusing(self, share: ServiceSpans, now: float) -> ErasureCommand | None:
        """The erasure that these spans belong to."""
        known = self._subjects
        if subject := self._by_trace(share.trace, share.digest):
            return subject
        for field, digests in (("conversation", share.names), ("ids", share.ids)):
            for digest in digests:
                if subject := known.get((field, digest)):
                    return subject
        if subject := known.get(("service", share.of_service)):
            is_recent = abs(now - subject.at) < MAX_OUTAGE
            if share.start < subject.at * 10**9 and (is_recent or share.start <= subject.latest_start):
                return subject
        return None

    def withholding(self, share: ServiceSpans) -> ErasureCommand | None:
        """The erasure whose text the prompts of these spans may repeat."""
        keys = [("later_turns", share.trace), *(("conversations", digest) for digest in share.conversations)]
        return next(filter(None, map(self._subjects.get, keys)), None)

    def _by_trace(self, trace: int, share: int) -> ErasureCommand | None:
        known = self._subjects
        return known.get(("trace", trace)) or known.get(("traces", trace)) or known.get(("shares", share))
