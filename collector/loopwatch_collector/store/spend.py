"""What the model calls cost, by subject. Imported calls count against no budget."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from loopwatch_collector.store.database import Database, Row, ms
from loopwatch_collector.store.run_list import Subquery
from loopwatch_collector.store.totals import BUCKET, CALLS, LATEST, SLICE_MS

_OWN = "arrayFirst(each -> each.attribute = {by:String}, subjects)"
_OWN_NAME = f"nullIf(tupleElement({_OWN}, 'name'), '')"
# The stored user or conversation stands for a call that has no subject under that attribute.
NAMES = {
    "service": "service",
    "model": "name",
    "user": f"coalesce({_OWN_NAME}, user)",
    "conversation": f"coalesce({_OWN_NAME}, conversation)",
}
PARTS = {
    "slice": f"intDiv(first_received_ms, {SLICE_MS})",
    "minute": f"intDiv(received_ms, {BUCKET * 1000}) * {BUCKET}",
}


@dataclass(frozen=True)
class SpendFilter:
    by: str  # as `spend_by` gives it
    service: str  # regular expressions
    environment: str


def spend_rows(
    database: Database,
    wanted: SpendFilter,
    since: float,
    until: float,
    part: Literal["slice", "minute"],
    slices: Collection[int] = (),
) -> list[Row]:
    """A row for each subject, service, environment and part. Given `slices`, only those are read.

    The `key` is empty for what has a column of its own, and both it and `name` for calls with no subject.
    """
    key, name = _key_and_name(wanted.by)
    within = (f"first_received_ms BETWEEN {each * SLICE_MS:d} AND {(each + 1) * SLICE_MS - 1:d}" for each in slices)
    sql = f"""SELECT {key} AS key, {name} AS subject, service, environment, {PARTS[part]} AS part,
            sum(ifNull(cost_usd, 0)) AS usd, count() AS calls, countIf(c.unpriced) AS unpriced,
            min(received_ms) / 1000 AS first
        FROM {CALLS} AND NOT is_tool AND NOT imported AND ({" OR ".join(within) or "true"})
            AND received_ms BETWEEN {{since:UInt64}} AND {{until:UInt64}}
            AND match(service, {{service:String}}) AND match(environment, {{environment:String}})
        GROUP BY key, subject, service, environment, part {LATEST}"""
    since = max(since, min(slices, default=0) * SLICE_MS / 1000)  # no call is older than its trace
    scope = {"by": wanted.by, "service": wanted.service, "environment": wanted.environment}
    return database.rows(sql, since=ms(since), until=ms(until), **scope)


def traces_of_subject(wanted: SpendFilter, rows: Collection[Row]) -> Subquery:
    """The traces with a call for the subject of these `spend_rows`. It goes by the outer `since` and `until`."""
    key, name = _key_and_name(wanted.by)
    sql = f"""SELECT trace_id FROM {CALLS} AND NOT is_tool AND NOT imported
        AND received_ms BETWEEN {{since:UInt64}} AND {{until:UInt64}}
        AND match(service, {{services:String}}) AND match(environment, {{environments:String}})
        AND ({name} IN {{names:Array(String)}} OR {key} IN {{keys:Array(String)}})"""
    names, keys = (sorted({row[column] for row in rows} - {""}) for column in ("subject", "key"))
    scope = {"by": wanted.by, "services": wanted.service, "environments": wanted.environment}
    return Subquery(sql, {**scope, "names": names, "keys": keys})


def first_call_with(database: Database, attribute: str) -> float | None:
    """When the first stored call with a subject under this attribute was received."""
    sql = "SELECT received_ms FROM calls WHERE has(subjects.attribute, {by:String}) ORDER BY received_ms LIMIT 1"
    first = database.value(sql, by=attribute)
    return first / 1000 if first else None


def _key_and_name(by: str) -> tuple[str, str]:
    return ("''", NAMES[by]) if by in NAMES else (f"tupleElement({_OWN}, 'key')", f"tupleElement({_OWN}, 'name')")
