"""Spend, grouped by service, model or another dimension."""

from msgspec import Struct

from loopwatch_collector.store.database import Row
from loopwatch_collector.store.figures import Dimension
from loopwatch_dashboards.queries.scope import QueryScope
from loopwatch_dashboards.queries.series import Point, Totals, over_time, totals_of
from loopwatch_dashboards.site import Site

MAX_ROWS = 100
SUM_COLUMNS = "calls", "unpriced", "tokens_in", "tokens_out", "spend"  # in the order of a CostRow


class CostRow(Struct, frozen=True):
    """The spend of one group."""

    name: str
    llm_calls: int
    unpriced_calls: int
    input_tokens: int
    output_tokens: int
    cost_usd: float | None


class Cost(Struct, frozen=True):
    """The cost page's data."""

    by: Dimension
    rows: list[CostRow]
    rest: CostRow | None  # the sum of the groups beyond MAX_ROWS
    totals: Totals
    series: list[Point]


def cost_by(site: Site, scope: QueryScope, by: Dimension) -> Cost:
    series = over_time(site, scope)
    rows = site.stores.figures.cost_by(by, scope.traces, MAX_ROWS)
    shown = [CostRow(row["key"], *(row[name] for name in SUM_COLUMNS)) for row in rows[1:]]
    return Cost(by, shown, _rest_of(*rows) if shown else None, totals_of(series), series)


def _rest_of(total: Row, *shown: Row) -> CostRow | None:
    calls, unpriced, tokens_in, tokens_out, usd = (
        (total[name] or 0) - sum(row[name] or 0 for row in shown) for name in SUM_COLUMNS
    )
    return (
        CostRow("", calls, unpriced, tokens_in, tokens_out, round(usd, 10) if unpriced < calls else None)
        if calls
        else None
    )
