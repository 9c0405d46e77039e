"""Where the money goes."""

from msgspec import Struct

from loopwatch_collector.store.database import Row
from loopwatch_collector.store.figures import Dimension
from loopwatch_dashboards.queries.scope import Scope
from loopwatch_dashboards.queries.series import Point, Totals, over_time, totals_of
from loopwatch_dashboards.site import Site

MAX_ROWS = 100
SUMS = "calls", "unpriced", "tokens_in", "tokens_out", "spend"  # in the order of a CostRow


class CostRow(Struct, frozen=True):
    name: str
    llm_calls: int
    unpriced_calls: int
    input_tokens: int
    output_tokens: int
    cost_usd: float | None


class Cost(Struct, frozen=True):
    by: Dimension
    rows: list[CostRow]
    rest: CostRow | None  # all that is in no row, where there are more than fit
    totals: Totals
    series: list[Point]


def cost_by(site: Site, scope: Scope, by: Dimension) -> Cost:
    series = over_time(site, scope)
    rows = site.stores.figures.cost_by(by, scope.traces, MAX_ROWS)
    shown = [CostRow(row["key"], *(row[name] for name in SUMS)) for row in rows[1:]]
    return Cost(by, shown, _rest_of(*rows) if shown else None, totals_of(series), series)


def _rest_of(whole: Row, *shown: Row) -> CostRow | None:
    calls, unpriced, read, written, usd = ((whole[name] or 0) - sum(row[name] or 0 for row in shown) for name in SUMS)
    return CostRow("", calls, unpriced, read, written, round(usd, 10) if unpriced < calls else None) if calls else None
