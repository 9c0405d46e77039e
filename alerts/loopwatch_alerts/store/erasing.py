"""Erases a trace, a conversation or a service, and finishes the job after a crash.

The command is stored first, so receivers refuse late spans and a crash can't lose it. Then a sweep finds what belongs
to it, stores the marks of that, and deletes it. Sweeps repeat for a while, since an insert, the engine or a sender
of any process may have been about to write something back.
"""

import re
import threading
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from loopwatch_alerts.model.problems import HistoryEvent
from loopwatch_alerts.store.alerts import AlertStore
from loopwatch_alerts.store.deliveries import DeliveryStore
from loopwatch_alerts.store.histories import Histories
from loopwatch_alerts.store.normals import NormalStore
from loopwatch_alerts.store.notes import Notes
from loopwatch_alerts.store.orders import OrderStore
from loopwatch_collector.store.database import Database, Row, ms
from loopwatch_collector.store.erasing import ErasureSearch, SpanEraser
from loopwatch_collector.store.erasures import (
    Erasable,
    ErasedDigests,
    ErasureCommand,
    StoredErasure,
    name_digest,
    share_digest,
)
from loopwatch_collector.store.runs import KEY_LOOK_BACK
from loopwatch_collector.store.spans import SpanStore

SWEEPS = (0, 2, 10, 60, 600)  # seconds after a record was stored
HEAD_START = 30  # seconds for which a command is left to the process that took it
IN_FLIGHT = 30  # seconds; no insert takes this long, with the difference between two receivers' clocks
END_OF_TIME = 2**40
MIN_NAME_LENGTH = 8  # characters; a shorter word in a summary may be there by chance
MIN_ID_LENGTH = 4  # characters of a word with a digit, which a person hardly writes by chance


class Eraser:
    """Runs the sweeps of each erasure."""

    def __init__(
        self,
        database: Database,
        spans: SpanStore,
        alerts: AlertStore,
        deliveries: DeliveryStore,
        orders: OrderStore,
        acknowledgements: Histories,
        problems: Histories,
        reusing_ids: Notes[float],
        normals: NormalStore,
        engine: Notes[float],
    ) -> None:
        self._database, self._alerts, self._deliveries, self._orders = database, alerts, deliveries, orders
        self._acknowledgements, self._reusing_ids, self._engine = acknowledgements, reusing_ids, engine
        self._problems, self._normals = problems, normals
        self._spans, self._log = SpanEraser(database, spans), spans.erasures
        self._erased = self._log.follow()
        self._lock = threading.Lock()
        self._settled: set[str] = set()
        self.sweeps = Notes(database, "erasure_sweeps", dict[str, int])  # by subject: how many each record has had

    def begin(self, kind: Erasable, name: str, now: float) -> None:
        """Stores the command. From here on, spans that belong to it are refused."""
        received, start = self._spans.extent_of(name) if kind == "service" else (0, 0)
        with self._log.inserting:
            self._log.add(ErasureCommand(kind, name_digest(name), now, received, start), ErasedDigests(), now)

    def carry_out(self, kind: Erasable, name: str) -> dict[str, int]:
        """Sweeps for the latest command under this name, with all that earlier ones had found."""
        with self._lock:
            records = self._records_of(kind, name)
            subject = max((erasure.subject for erasure in records.values()), key=lambda subject: subject.at)
            return self._sweep(subject, records, subject.at, name)

    def finish(self, now: float) -> None:
        """Makes the sweeps that are due. It costs next to nothing when there are none, so call it often."""
        with self._lock:
            self._erased.refresh()
            self._settled &= self._erased.erasures.keys()
            if not (unsettled := self._erased.erasures.keys() - self._settled):
                return
            # The copy in memory may be stale, so only records that are still stored cause a deletion.
            open_records = {key: self._erased.erasures[key] for key in unsettled & self._log.records.keys()}
            due: dict[ErasureCommand, dict[str, StoredErasure]] = defaultdict(dict)
            swept = self._swept(open_records)
            for key, erasure in open_records.items():
                done = swept.get(key, 0)
                if erasure.is_merged or done >= len(SWEEPS):
                    self._settled.add(key)
                elif abs(now - erasure.recorded) >= (SWEEPS[done] if done or erasure.marks else HEAD_START):
                    due[erasure.subject][key] = erasure
            for subject, records in due.items():
                self._sweep(subject, records, now)

    def merge(self, now: float) -> None:
        """A conversation that keeps sending adds a record with each trace. This keeps their number small."""
        with self._lock:
            self._erased.refresh()
            swept = self._swept(self._erased.erasures)
            settled: dict[ErasureCommand, dict[str, ErasedDigests]] = defaultdict(dict)
            for key, erasure in self._erased.erasures.items():
                if erasure.marks and swept.get(key, 0) >= len(SWEEPS):
                    settled[erasure.subject][key] = erasure.marks
            for subject, records in settled.items():
                self._log.add(subject, ErasedDigests.union(records.values()), now, is_merged=True)
                self._log.records.erase(records)
                self._note_sweeps(subject, {})

    def _records_of(self, kind: Erasable, name: str) -> dict[str, StoredErasure]:
        self._erased.refresh()
        named = kind, name_digest(name)
        return {
            key: erasure
            for key, erasure in self._erased.erasures.items()
            if (erasure.subject.kind, erasure.subject.name) == named
        }

    def _note_sweeps(self, subject: ErasureCommand, done: dict[str, int]) -> None:
        """The note is shared by all commands under one name, and lasts as long as the latest."""
        key, stored = _note_key(subject), self._log.records.keys()
        note = {record: count for record, count in ((self.sweeps.get(key) or {}) | done).items() if record in stored}
        same_name = (
            erasure.subject.at for erasure in self._erased.erasures.values() if _note_key(erasure.subject) == key
        )
        self.sweeps.put(key, note, max(same_name, default=subject.at))

    def _swept(self, records: dict[str, StoredErasure]) -> dict[str, int]:
        notes = self.sweeps.some({_note_key(erasure.subject) for erasure in records.values()})
        return {key: done for note in notes.values() for key, done in note.items()}

    def _sweep(
        self, subject: ErasureCommand, records: dict[str, StoredErasure], now: float, name: str | None = None
    ) -> dict[str, int]:
        swept = self._swept(records)
        is_first = _has_new_command(records, swept)
        marks = ErasedDigests.union(erasure.marks for erasure in records.values())
        until = END_OF_TIME if is_first else max(erasure.recorded for erasure in records.values()) + IN_FLIGHT
        judged_until = min(self._engine.get("cursor") or 0, now) - IN_FLIGHT
        lately = max(
            1, subject.at - 2 * KEY_LOOK_BACK
        )  # the engine reads a run's other traces from up to KEY_LOOK_BACK away
        search = ErasureSearch(subject, marks, 0 if is_first else lately, until, judged_until, name)
        found = self._spans.find(search)
        keys = [key for key, erasure in records.items() if not erasure.is_merged]
        while new := found.marks - marks:
            with self._log.inserting:
                keys.append(self._log.add(subject, new, now))
            marks.update(new)
            # Spans that came during the search were not screened for the new marks.
            found.update(self._spans.find(replace(search, marks=new, since=lately, until=END_OF_TIME)))
        traces = self._spans.count(subject, found)
        alerts = self._erase_alerts(search)
        self._spans.delete(search, found, now)
        done = {key: swept.get(key, 0) + 1 for key in keys}
        self._note_sweeps(subject, done)
        return {"traces": traces, "alerts": alerts}

    def _erase_alerts(self, search: ErasureSearch) -> int:
        subject = search.subject
        alert_ids = {row["id"] for row in self._mentions("alert_records", "body", search) if _is_about(row, search)}
        # A delivery holds a copy of its alert, and is stored first.
        copies = self._mentions("deliveries", "JSONExtractRaw(body, 'alert')", search)
        deliveries = [row for row in copies if row["alert"] in alert_ids or _is_about(row, search)]
        self._acknowledgements.erase(alert_ids | {row["alert"] for row in deliveries})
        self._orders.erase([order.id for order in self._orders.of_alerts(alert_ids)])
        self._deliveries.erase("id", {row["id"] for row in deliveries})
        self._erase_histories(search, alert_ids)
        self._alerts.erase(alert_ids)
        if subject.kind == "service":
            given = (order for order in self._orders.all() if order.created <= subject.at)
            self._orders.erase([order.id for order in given if name_digest(order.service) == subject.name])
            self._normals.erase(lambda service: name_digest(service) == subject.name)
            noted = self._reusing_ids.all().items()
            self._reusing_ids.erase(s for s, at in noted if name_digest(s) == subject.name and at <= subject.at)
        return len(alert_ids)

    def _erase_histories(self, search: ErasureSearch, alert_ids: set[str]) -> None:
        """A problem's history goes with its last alert. Of those that stay, the notes that name the subject go."""
        subject = search.subject
        self._problems.erase(self._alerts.problems_with_only(alert_ids))
        if subject.kind == "service":
            left = self._problems.without_alerts().items()
            self._problems.erase(problem for problem, service in left if name_digest(service) == subject.name)

        def is_erased(note: HistoryEvent) -> bool:
            names = {name_digest(word) for word in _words(note.note) if _may_be_a_name(word)}
            is_named = subject.name in names or not names.isdisjoint(search.marks.traces)
            if note.alert_id in alert_ids:  # it was written on that alert, and came to its problem from there
                return True
            return is_named and (subject.kind != "service" or note.at <= subject.at)

        self._problems.erase_notes(is_erased)
        self._acknowledgements.erase_notes(is_erased)

    def _mentions(self, table: str, alert: str, search: ErasureSearch) -> list[Row]:
        sql = f"""WITH {alert} AS document SELECT DISTINCT id, service, JSONExtractString(document, 'id') AS alert,
                JSONExtractFloat(if(document IN ('', 'null'), body, document), 'created') AS created,
                JSONExtractString(document, 'subject') AS subject,
                if(empty(traces), JSONExtractString(document, 'summary'), '') AS summary,
                JSONExtractString(document, 'evidence', 'conversation') AS conversation,
                arrayDistinct(
                    JSONExtract(document, 'evidence', 'spans', 'Array(Tuple(trace_id String))').1
                ) AS traces
            FROM {table} WHERE updated_ms >= {{since:UInt64}}"""
        return self._database.rows(sql, since=ms(search.since))


def _has_new_command(records: dict[str, StoredErasure], swept: dict[str, int]) -> bool:
    return any(not erasure.marks and key not in swept for key, erasure in records.items())


def _note_key(subject: ErasureCommand) -> str:
    return f"{subject.kind} {subject.name}"


def _is_about(alert: Row, search: ErasureSearch) -> bool:
    subject, marks, service = search.subject, search.marks, name_digest(alert["service"])
    for trace_id in alert["traces"]:
        if name_digest(trace_id) in marks.traces or share_digest(trace_id, service) in marks.shares:
            return True
    names = set(map(name_digest, _names_in(alert)))
    if subject.kind == "service":  # its new work may alert again
        is_named = subject.name in names or subject.name == service
        until = subject.at if search.since else max(subject.at, subject.stored_until_ms / 1000)
        if is_named and alert["created"] <= until:
            return True
    elif subject.name in names:
        return True
    return not names.isdisjoint(marks.traces)


def _names_in(alert: Row) -> Iterator[str]:
    """The subject of a SQL rule's alert is its row's text columns with spaces between, and a name can hold spaces."""
    words = alert["subject"].split(" ")
    yield from (" ".join(words[start:end]) for start in range(len(words)) for end in range(start + 1, len(words) + 1))
    yield from (word for word in _words(alert["summary"]) if len(word) >= MIN_NAME_LENGTH)
    yield alert["conversation"]


def _may_be_a_name(word: str) -> bool:
    return len(word) >= (MIN_ID_LENGTH if re.search(r"\d", word) else MIN_NAME_LENGTH)


def _words(text: str) -> Iterator[str]:
    """The words of a text, and the parts of its links."""
    words = {*re.split(r"[\s,]+", text), *re.split(r"[\s,/?=&#]+", text)}
    return (word.strip(".:;!?`'\"()") for word in words)
