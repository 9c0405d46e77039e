"""Retention, erasure and the health of the disk."""

import logging
from collections.abc import Callable, Iterable
from functools import partial

from loopwatch_collector.store.clients import ACCESS_DENIED, QueryFailed
from loopwatch_collector.store.database import Database, Row
from loopwatch_collector.store.errors import StoreError

logger = logging.getLogger("loopwatch")
DAY = 86_400
FACT_TABLES = ("trace_totals", "trace_keys", "span_facts")


def attempt_all(jobs: Iterable[Callable[[], object]]) -> None:
    """A job that fails costs no other its turn. The first failure is raised at the end."""
    failures = []
    for job in jobs:
        try:
            job()
        except StoreError as failure:
            failures.append(failure)
    if failures:
        raise failures[0]


class Upkeep:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._merges_stopped = False

    def expire(self, now: float, content_days: float, fact_days: float) -> None:
        kept_days = {"span_content": min(content_days, fact_days)} | dict.fromkeys(FACT_TABLES, fact_days)
        attempt_all(partial(self._expire_table, table, now - days * DAY) for table, days in kept_days.items())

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
            broken = self._count_broken_parts()
        except StoreError:
            return [*found, "the store does not answer"]
        return [*found, f"{broken} broken parts were set aside; see system.detached_parts"] if broken else found

    def sizes(self) -> list[Row]:
        return self._database.rows(
            "SELECT name AS table, total_rows AS rows, ifNull(total_bytes, 0) AS bytes FROM system.tables "
            "WHERE database = currentDatabase() AND total_rows > 0 ORDER BY bytes DESC"
        )

    def _expire_table(self, table: str, cutoff: float) -> None:
        attempt_all(partial(self._database.drop_day, table, day) for day in self._database.days_before(table, cutoff))

    def _count_broken_parts(self) -> int:
        sql = """SELECT count() FROM system.detached_parts WHERE database = currentDatabase()
            AND (reason LIKE 'broken%' OR reason LIKE 'covered-by-broken%' OR reason LIKE 'unexpected%')"""
        self._database.value("SELECT part FROM schema_versions LIMIT 1")  # a system table answers with no disk
        try:
            return int(self._database.value(sql))
        except QueryFailed as failure:
            if failure.code != ACCESS_DENIED:
                raise
            return 0  # whoever withholds this grant watches the server's parts themselves
