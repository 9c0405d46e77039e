"""Runs, trouble and money over time."""

from collections import defaultdict
from collections.abc import Sequence

from msgspec import Struct, convert

from loopwatch_collector.runs.summary import rfc3339
from loopwatch_collector.store.database import Row
from loopwatch_dashboards.queries.scope import Scope
from loopwatch_dashboards.site import Site


class Totals(Struct, frozen=True, kw_only=True):
    runs: int = 0
    loops: int = 0
    duplicates: int = 0
    spend_usd: float | None = None  # None when no call was priced
    wasted_usd: float = 0
    unpriced: int = 0
    prevented: int = 0


class Point(Totals, frozen=True):
    at: str


class Deploy(Struct, frozen=True):
    service: str
    version: str
    at: str


def over_time(site: Site, scope: Scope) -> list[Point]:
    """One point for each of the scope's buckets."""
    stores, buckets = site.stores, scope.buckets
    found: dict[int, Row] = defaultdict(dict)
    for row in *stores.browse.over_time(scope.traces, scope.step), *stores.alerts.over_time(scope.alerts, scope.step):
        found[min(row["at"], buckets[-1])] |= row
    return [convert(found[at] | {"at": rfc3339(at * 10**9)}, Point) for at in buckets]


def totals_of(series: Sequence[Point]) -> Totals:
    spent = [point.spend_usd for point in series if point.spend_usd is not None]
    return Totals(
        runs=sum(point.runs for point in series),
        loops=sum(point.loops for point in series),
        duplicates=sum(point.duplicates for point in series),
        spend_usd=sum(spent) if spent else None,
        wasted_usd=sum(point.wasted_usd for point in series),
        unpriced=sum(point.unpriced for point in series),
        prevented=sum(point.prevented for point in series),
    )


def deploys(site: Site, scope: Scope) -> list[Deploy]:
    rows = site.stores.browse.deploys(scope.traces)
    return [Deploy(row["service"], row["version"], rfc3339(int(row["at"] * 1e9))) for row in rows]
