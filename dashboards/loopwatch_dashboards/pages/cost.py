"""Where the money goes."""

from typing import get_args

from fastapi import APIRouter, Request, Response

from loopwatch_alerts.model.amounts import usd
from loopwatch_collector.store.browsing import Dimension
from loopwatch_dashboards.charts import time_chart
from loopwatch_dashboards.pages.choices import choices
from loopwatch_dashboards.pages.overview import deploys, over_time, totals_of
from loopwatch_dashboards.pages.shapes import Json
from loopwatch_dashboards.rendering import render
from loopwatch_dashboards.scope import CurrentScope
from loopwatch_dashboards.site import CurrentSite

router = APIRouter(tags=["Cost"])
SHOWN = 100


@router.get("/api/cost")
def cost(site: CurrentSite, scope: CurrentScope, by: Dimension = "service") -> Json:
    """List prices, for the hundred that cost most. Unpriced calls are counted apart, never as $0."""
    series = over_time(site, scope)
    rows = site.stores.browse.cost_by(by, scope.traces(), SHOWN)
    return {"by": by, "rows": rows, "totals": totals_of(series), "series": series}


@router.get("/cost", include_in_schema=False)
def page(request: Request, site: CurrentSite, scope: CurrentScope, by: Dimension = "service") -> Response:
    data = cost(site, scope, by)
    names = {"spend_usd": "spent", "wasted_usd": "wasted"}
    chart = time_chart(scope, data["series"], names, usd, deploys(site, scope))
    return render(request, "cost.html", chart=chart, dimensions=get_args(Dimension), **data, **choices(site))
