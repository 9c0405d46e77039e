"""What was done about problems and alerts, by whom, and with what note. Events are added, and never replaced."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Literal

import msgspec
from msgspec.structs import replace

from loopwatch_alerts.model.problems import HistoryEvent
from loopwatch_collector.store.database import Database, Row, chunks, ms
from loopwatch_collector.store.revisions import advance_past_tables, next_revision

Entry = tuple[str, str, HistoryEvent]  # the id of a problem or an alert, its service, and what happened
_decoder = msgspec.json.Decoder(HistoryEvent)
_ID_COLUMNS = {"problem": "problem_id", "alert": "id"}


class Histories:
    """The events of either problems or alerts, by id."""

    def __init__(self, database: Database, kind: Literal["problem", "alert"]) -> None:
        self._database, self._kind = database, kind
        self._own = f"kind = '{kind}'"
        self._without_alerts = f"SELECT DISTINCT target, service FROM histories WHERE {self._own} AND target NOT IN "
        self._without_alerts += f"(SELECT {_ID_COLUMNS[kind]} FROM alert_records FINAL)"

    def add(self, entries: Sequence[Entry]) -> None:
        if not entries:
            return
        advance_past_tables(self._database, "histories")
        self._database.insert("histories", [self._row(entry, next_revision()) for entry in entries])

    def of(self, targets: Iterable[str]) -> dict[str, list[HistoryEvent]]:
        """Oldest first. Those with no history are left out."""
        sql = f"""SELECT target, body FROM histories FINAL WHERE {self._own} AND target IN {{ids:Array(String)}}
            ORDER BY target, revision"""
        found = defaultdict(list)
        for some in chunks(set(targets)):
            for row in self._database.rows(sql, ids=some):
                found[row["target"]].append(_decoder.decode(row["body"]))
        return dict(found)

    def latest_revision(self) -> int:
        """Of both kinds. Every event that is added later has a higher one."""
        return int(self._database.value("SELECT max(revision) FROM histories"))

    def since(self, target: str, revision: int) -> list[HistoryEvent]:
        sql = f"""SELECT body FROM histories FINAL WHERE {self._own} AND target = {{id:String}}
            AND revision > {{revision:UInt64}} ORDER BY revision"""
        return self._database.documents(_decoder, sql, id=target, revision=revision)

    def without_alerts(self) -> dict[str, str]:
        """The ids whose alerts have all been deleted, each with its service."""
        return {row["target"]: row["service"] for row in self._database.rows(self._without_alerts)}

    def erase(self, targets: Iterable[str]) -> None:
        for some in chunks(targets):
            self._database.delete("histories", f"{self._own} AND target IN {{ids:Array(String)}}", ids=some)

    def erase_notes(self, is_erased: Callable[[HistoryEvent], bool]) -> None:
        """Blanks the text of the matching notes. The events stay, so no state changes."""
        sql = f"SELECT * FROM histories FINAL WHERE {self._own} AND JSONExtractString(body, 'note') != ''"
        noted = ((row, _decoder.decode(row["body"])) for row in self._database.rows(sql))
        blanked = [
            self._row((row["target"], row["service"], replace(event, note="")), row["revision"]) | {"erased": 1}
            for row, event in noted
            if is_erased(event)
        ]
        self._database.insert("histories", blanked)
        for some in chunks(row["revision"] for row in blanked):
            self._database.delete("histories", "NOT erased AND revision IN {ids:Array(UInt64)}", ids=some)

    def expire(self, cutoff: float) -> None:
        """A history lasts while any of its alerts does, and as long after its last event as an alert would."""
        sql = f"SELECT target FROM histories WHERE {self._own} GROUP BY target HAVING max(at_ms) < {{at:UInt64}}"
        self.erase(self.without_alerts().keys() & {row["target"] for row in self._database.rows(sql, at=ms(cutoff))})

    def _row(self, entry: Entry, revision: int) -> Row:
        target, service, event = entry
        return {
            "kind": self._kind,
            "target": target,
            "revision": revision,
            "service": service,
            "action": event.action,
            "at_ms": ms(event.at),
            "body": msgspec.json.encode(event).decode(),
        }
