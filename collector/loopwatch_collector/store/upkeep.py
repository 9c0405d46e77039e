"""Retention, erasure and the health of the disk."""

import logging
from collections.abc import Iterable

from loopwatch_collector.store.database import Database, Row, chunks
from loopwatch_collector.store.errors import StoreError

logger = logging.getLogger("loopwatch")
DAY = 86_400
FACT_TABLES = ("trace_totals", "trace_keys", "span_facts")


class Upkeep:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._merges_stopped = False

    def expire(self, now: float, content_days: float, fact_days: float) -> None:
        self._database.drop_days_before("span_content", now - min(content_days, fact_days) * DAY)
        for table in FACT_TABLES:
            self._database.drop_days_before(table, now - fact_days * DAY)

    def erase_traces(self, trace_ids: Iterable[str]) -> None:
        for ids in chunks(trace_ids):
            for table in ("span_content", *FACT_TABLES):
                self._database.delete(table, "trace_id IN {ids:Array(String)}", ids=ids)

    def erase_service(self, service: str) -> None:
        for table in ("span_content", *FACT_TABLES):
            self._database.delete(table, "service = {service:String}", service=service)

    def count_traces(self, column: str, value: str) -> int:
        sql = f"SELECT uniqExact(trace_id) FROM span_facts WHERE {column} = {{value:String}}"
        return int(self._database.value(sql, value=value))

    def guard_disk(self) -> None:
        """On a full disk chDB reports success for failed writes, and a merge then loses old rows."""
        try:
            self._database.require_space()
        except StoreError as problem:
            if not self._merges_stopped:
                logger.error("Refusing spans until there is room: %s", problem)
                self._database.command("SYSTEM STOP MERGES")
                self._merges_stopped = True
        else:
            if self._merges_stopped:
                logger.warning("There is room on the disk again")
                self._database.command("SYSTEM START MERGES")
                self._merges_stopped = False

    def problems(self) -> list[str]:
        """In words that tell a stranger nothing of the data or the machine."""
        found = []
        try:
            self._database.require_space()
        except StoreError:
            found.append("the disk is nearly full")
        try:
            broken = self._database.value(
                "SELECT count() FROM system.detached_parts WHERE database = currentDatabase() "
                "AND (reason LIKE 'broken%' OR reason LIKE 'covered-by-broken%' OR reason LIKE 'unexpected%')"
            )
        except StoreError:
            return [*found, "the store does not answer"]
        return [*found, f"{broken} broken parts were set aside; see system.detached_parts"] if broken else found

    def sizes(self) -> list[Row]:
        return self._database.rows(
            "SELECT table, sum(rows) AS rows, sum(bytes_on_disk) AS bytes FROM system.parts "
            "WHERE database = currentDatabase() AND active GROUP BY table ORDER BY bytes DESC"
        )
