"""How much room the tables take, and how much of their past must go to free some of it."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from loopwatch_collector.store.database import Database
from loopwatch_collector.store.span_tables import CONTENT, FACT_TABLES, FACTS, SpanTable


class Tier(NamedTuple):
    """Tables whose oldest rows are deleted together."""

    tables: Sequence[SpanTable]
    ordered: SpanTable  # the one that is sorted by time received; it stands for all in estimates
    column: str  # its largest column
    max_part_bytes: float


# Content is merged into parts of up to 256 MiB, and a single insert can be somewhat larger.
CONTENT_TIER = Tier([CONTENT], CONTENT, "span", 2**30)
FACTS_TIER = Tier(FACT_TABLES, FACTS, "facts", float("inf"))


def bytes_on_disk(database: Database, tables: Collection[str]) -> int:
    return _sum_over(database, "total_bytes", tables)


def next_cutoff(database: Database, tier: Tier, max_bytes: float, until_ms: float) -> int | None:
    """The end of the oldest part, or a time within it if all of it would free more than `max_bytes`.

    None if nothing can be deleted without what was received from `until_ms` on.
    """
    table = tier.ordered
    oldest = next((part for day in table.days(database) for part in table.parts(database, day)), None)
    can_split = database.has_space()  # it rewrites the part
    if not oldest or (oldest.first_ms if can_split else oldest.last_ms) >= until_ms:
        return None
    last_ms = oldest.last_ms
    if can_split and max_bytes < tier.max_part_bytes:
        on_disk = bytes_on_disk(database, [member.name for member in tier.tables])
        compression = _sum_over(database, "total_bytes_uncompressed", [table.name]) / max(on_disk, 1)
        sql = f"""SELECT received_ms FROM (
                SELECT received_ms, sum(sum(length({tier.column}))) OVER (ORDER BY received_ms) AS freed
                FROM {table.name} WHERE received_ms <= {last_ms:d} GROUP BY received_ms
            ) WHERE freed >= {round(max_bytes * compression):d} ORDER BY received_ms LIMIT 1"""
        last_ms = database.value(sql) or last_ms
    return int(min(last_ms + 1, until_ms))


def _sum_over(database: Database, figure: str, tables: Collection[str]) -> int:
    sql = f"""SELECT sum({figure}) FROM system.tables
        WHERE database = currentDatabase() AND name IN {{names:Array(String)}}"""
    return int(database.value(sql, names=list(tables)) or 0)
