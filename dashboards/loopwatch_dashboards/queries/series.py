"""Time series of runs, loops, duplicates and spend."""

from collections import defaultdict
from collections.abc import Sequence

from msgspec import Struct, convert

from loopwatch_collector.runs.summary import rfc3339
from loopwatch_collector.store.database import Row
from loopwatch_dashboards.queries.scope import QueryScope
from loopwatch_dashboards.site import Site


class Totals(Struct, frozen=True, kw_only=True):
    """Counts and dollar sums over a time range."""

    runs: int = 0
    loops: int = 0
    duplicates: int = 0
    spend_usd: float | None = None  # None when no call was priced
    wasted_usd: float | None = 0  # None when no wasted call has a price
    unpriced_wasted: int = 0  # calls
    unpriced: int = 0
    prevented: int = 0


class Point(Totals, frozen=True):
    """The totals of one time bucket."""

    at: str


def over_time(site: Site, scope: QueryScope) -> list[Point]:
    """One point for each of the scope's buckets."""
    stores, buckets = site.stores, scope.buckets
    found: dict[int, Row] = defaultdict(dict)
    rows = (
        *stores.figures.over_time(scope.traces, scope.step),
        *stores.alerts.over_time(scope.alerts, scope.step),
        *stores.waste.over_time(scope.since, scope.until, scope.service, scope.environment, scope.step),
    )
    for row in rows:
        point = found[min(row.pop("at"), buckets[-1])]  # another server's clock may be ahead
        for name, value in row.items():
            point[name] = _known_sum([point.get(name), value])
    return [convert(found[at] | {"at": rfc3339(at * 10**9)}, Point) for at in buckets]


def _known_sum(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return round(sum(known), 10) if known else None


def totals_of(series: Sequence[Point]) -> Totals:
    wasted = _known_sum([point.wasted_usd for point in series])
    unpriced_wasted = sum(point.unpriced_wasted for point in series)
    return Totals(
        runs=sum(point.runs for point in series),
        loops=sum(point.loops for point in series),
        duplicates=sum(point.duplicates for point in series),
        spend_usd=_known_sum([point.spend_usd for point in series]),
        wasted_usd=None if unpriced_wasted and not wasted else wasted,
        unpriced_wasted=unpriced_wasted,
        unpriced=sum(point.unpriced for point in series),
        prevented=sum(point.prevented for point in series),
    )
