"""The tables that retention deletes from, and their partitions and parts.

The tables themselves are asked, since reading `system.parts` needs a grant of its own.
"""

from dataclasses import dataclass

from msgspec import Struct, convert

from loopwatch_collector.store.clients import QueryFailed
from loopwatch_collector.store.database import DAY_MS, Database

PART_IS_MERGED = (232, 384)  # NO_SUCH_DATA_PART and PART_IS_TEMPORARILY_LOCKED
OF_ANY_SIZE = "SETTINGS max_partition_size_to_drop = 0"  # by default ClickHouse refuses to drop more than 50 GB
# The projection finds when a trace's spans arrived, and the table's order then finds the spans.
OF_TRACES = """(received_ms, trace_id) IN (
    SELECT received_ms, trace_id FROM span_facts WHERE trace_id IN {ids:Array(String)})"""


def in_day(day: int) -> str:
    return f"received_ms >= {day * DAY_MS:d} AND received_ms < {(day + 1) * DAY_MS:d}"


class Part(Struct, frozen=True):
    """A part of a table on disk, with the range of its times received."""

    name: str
    first_ms: int
    last_ms: int


@dataclass(frozen=True)
class SpanTable:
    """A table that is partitioned by the day received."""

    name: str
    received: str = "received_ms"  # the column that it is partitioned by

    def days(self, database: Database) -> list[int]:
        rows = database.rows(f"SELECT _partition_id AS day FROM {self.name} GROUP BY _partition_id")
        return sorted(int(row["day"]) for row in rows)

    def parts(self, database: Database, day: int) -> list[Part]:
        """Oldest first."""
        sql = f"""SELECT _part AS name, min({self.received}) AS first_ms, max({self.received}) AS last_ms
            FROM {self.name} WHERE _partition_id = '{day:d}' GROUP BY _part ORDER BY first_ms, last_ms"""
        return convert(database.rows(sql), list[Part])

    def drop_day(self, database: Database, day: int) -> None:
        database.command(f"ALTER TABLE {self.name} DROP PARTITION {day:d} {OF_ANY_SIZE}")

    def drop_part(self, database: Database, part: Part) -> None:
        """Does nothing if a merge has taken the part meanwhile."""
        if database.folder:
            database.folder.release_reserve_if_needed()
        try:
            database.command(f"ALTER TABLE {self.name} DROP PART '{part.name}' {OF_ANY_SIZE}")
        except QueryFailed as failure:
            if failure.code not in PART_IS_MERGED:
                raise


CONTENT, FACTS = SpanTable("span_content"), SpanTable("span_facts")
CONTENT_DELETIONS = SpanTable("content_deletions")
FACT_TABLES = (
    SpanTable("calls"),
    SpanTable("trace_totals", "first_received_ms"),
    SpanTable("trace_keys"),
    FACTS,
)
