"""Spend, grouped by service, model or another dimension."""

from msgspec import Struct

from loopwatch_alerts.patterns.overspend import hit_rate
from loopwatch_collector.model.totals import TaskCost
from loopwatch_collector.store.database import Row
from loopwatch_collector.store.figures import Dimension
from loopwatch_dashboards.queries.scope import QueryScope
from loopwatch_dashboards.queries.series import Point, Totals, over_time, totals_of
from loopwatch_dashboards.site import Site

MAX_ROWS = 100
SUM_COLUMNS = "calls", "unpriced", "tokens_in", "tokens_out", "spend", "embedded", "reported", "cached"


class CostRow(Struct, frozen=True):
    """The spend of one group."""

    name: str
    llm_calls: int
    unpriced_calls: int
    input_tokens: int
    output_tokens: int
    cost_usd: float | None
    cache_hit_rate: float | None  # None where most of the input has no cache figure


class Cost(Struct, frozen=True):
    """The cost page's data."""

    by: Dimension
    rows: list[CostRow]
    rest: CostRow | None  # the sum of the groups beyond MAX_ROWS
    totals: Totals
    cache_hit_rate: float | None
    series: list[Point]


def cost_by(site: Site, scope: QueryScope, by: Dimension) -> Cost:
    series = over_time(site, scope)
    rows = site.stores.figures.cost_by(by, scope.traces, MAX_ROWS)
    shown = [_cost_row(row["key"], row) for row in rows[1:]]
    rest, hits = (_rest_of(*rows), hit_rate_of(rows[0])) if shown else (None, None)
    return Cost(by, shown, rest, totals_of(series), hits, series)


def hit_rate_of(sums: Row) -> float | None:
    """No cache serves embeddings, so their tokens don't count."""
    tokens = sums["tokens_in"] - sums.get("embedded", 0)
    return hit_rate(TaskCost(input_tokens=tokens, reported_tokens=sums["reported"], cached_tokens=sums["cached"]))


def _cost_row(name: str, sums: Row) -> CostRow:
    tokens = sums["tokens_in"], sums["tokens_out"]
    return CostRow(name, sums["calls"], sums["unpriced"], *tokens, sums["spend"], hit_rate_of(sums))


def _rest_of(total: Row, *shown: Row) -> CostRow | None:
    sums = {name: (total[name] or 0) - sum(row[name] or 0 for row in shown) for name in SUM_COLUMNS}
    sums["spend"] = round(sums["spend"], 10) if sums["unpriced"] < sums["calls"] else None
    return _cost_row("", sums) if sums["calls"] else None
