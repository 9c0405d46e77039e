"""Deletes old spans, and watches the health of the disk."""

import logging
import math
import threading
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import NamedTuple

from loopwatch_collector.store.clients import ACCESS_DENIED, QueryFailed
from loopwatch_collector.store.content_deletions import record_deletion, release_content
from loopwatch_collector.store.database import DAY_MS, Database, Row, ms
from loopwatch_collector.store.errors import StoreError
from loopwatch_collector.store.span_tables import CONTENT, CONTENT_DELETIONS, FACT_TABLES, SpanTable

logger = logging.getLogger("loopwatch")
DAY = 86_400


def attempt_all(jobs: Iterable[Callable[[], object]]) -> None:
    """Runs every job, even after one fails. The first failure is raised at the end."""
    failures = []
    for job in jobs:
        try:
            job()
        except StoreError as failure:
            failures.append(failure)
    if failures:
        raise failures[0]


class Cutoffs(NamedTuple):
    """Retention deletes what was received before these times, in milliseconds."""

    content: int
    facts: int


def cutoffs_at(now: float, content_days: float, fact_days: float, judged_until: float = math.inf) -> Cutoffs:
    """Facts are deleted a whole day at a time, since any less would rewrite their tables."""
    return Cutoffs(
        ms(min(now - min(content_days, fact_days) * DAY, judged_until)),
        ms(min(now - fact_days * DAY, judged_until)) // DAY_MS * DAY_MS,
    )


class Upkeep:
    """Retention's deletes, and the checks behind /healthz."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._merges_stopped, self._guarding = False, threading.Lock()

    def expire(self, now: float, content_days: float, fact_days: float, judged_until: float = math.inf) -> None:
        content_cutoff, fact_cutoff = cutoffs_at(now, content_days, fact_days, judged_until)
        self.delete_before({CONTENT: content_cutoff} | dict.fromkeys([*FACT_TABLES, CONTENT_DELETIONS], fact_cutoff))

    def delete_before(self, cutoffs_ms: Mapping[SpanTable, int]) -> None:
        """On a full disk, it leaves the rows that share a part with newer ones, unless the rest makes room."""
        attempt_all(partial(self._delete_from, table, cutoff) for table, cutoff in cutoffs_ms.items())

    def guard_disk(self) -> None:
        """On a full disk chDB reports success for failed writes, and a merge then loses old rows."""
        if not (folder := self._database.folder):
            return
        with self._guarding:
            try:
                folder.require_space()
            except StoreError as problem:
                if not self._merges_stopped:
                    logger.error("Refusing spans until there is room: %s", problem)
                    self._database.command("SYSTEM STOP MERGES")
                    self._merges_stopped = True
            else:
                folder.keep_reserve()
                if self._merges_stopped:
                    logger.warning("There is room on the disk again")
                    self._database.command("SYSTEM START MERGES")
                    self._merges_stopped = False

    def problems(self) -> list[str]:
        """These are shown without a login, so they say nothing of the data or the machine."""
        found = [] if self._database.has_space() else ["the disk is nearly full"]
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

    def _delete_from(self, table: SpanTable, cutoff_ms: int) -> None:
        days = [day for day in table.days(self._database) if day * DAY_MS < cutoff_ms]
        attempt_all(partial(self._delete_from_day, table, day, cutoff_ms) for day in days)

    def _delete_from_day(self, table: SpanTable, day: int, cutoff_ms: int) -> None:
        database, is_whole_day = self._database, (day + 1) * DAY_MS <= cutoff_ms
        if is_whole_day and database.has_space():
            table.drop_day(database, day)
        else:
            where = f"{table.received} >= {day * DAY_MS:d} AND {table.received} < {cutoff_ms:d}"
            old_parts = [part for part in table.parts(database, day) if part.last_ms < cutoff_ms]
            if table is CONTENT and not is_whole_day:
                where = release_content(database, day, where)
            # Dropping a part rewrites nothing, and frees more room than it takes.
            for part in old_parts:
                table.drop_part(database, part)
            self.guard_disk()  # a delete waits for merges to be on
            if database.has_space():
                database.delete(table.name, where, in_day=day)
        if table is CONTENT and is_whole_day:
            record_deletion(database, day)  # for a writer whose clock steps back into that day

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
