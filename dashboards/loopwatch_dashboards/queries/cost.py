"""Where the money goes."""

from msgspec import Struct, convert

from loopwatch_collector.store.browsing import Dimension
from loopwatch_dashboards.queries.scope import Scope
from loopwatch_dashboards.queries.series import Point, Totals, over_time, totals_of
from loopwatch_dashboards.site import Site

MOST_ROWS = 100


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
    totals: Totals
    series: list[Point]


def cost_by(site: Site, scope: Scope, by: Dimension) -> Cost:
    series = over_time(site, scope)
    rows = site.stores.browse.cost_by(by, scope.traces, MOST_ROWS)
    return Cost(by, convert(rows, list[CostRow]), totals_of(series), series)
