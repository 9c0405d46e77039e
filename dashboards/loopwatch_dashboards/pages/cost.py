"""Where the money goes."""

from typing import get_args

from fastapi import APIRouter, Request, Response

from loopwatch_alerts.model.amounts import usd
from loopwatch_collector.store.browsing import Dimension
from loopwatch_dashboards.queries.cost import cost_by
from loopwatch_dashboards.queries.scope import choices
from loopwatch_dashboards.queries.series import deploys
from loopwatch_dashboards.web.charts import time_chart
from loopwatch_dashboards.web.parameters import CurrentScope, CurrentSite
from loopwatch_dashboards.web.rendering import as_json, render
from loopwatch_dashboards.web.shapes import Json

router = APIRouter(tags=["Cost"])


@router.get("/api/cost")
def cost(site: CurrentSite, scope: CurrentScope, by: Dimension = "service") -> Json:
    """List prices, for the hundred that cost most. Unpriced calls are counted apart, never as $0."""
    return as_json(cost_by(site, scope, by))


@router.get("/cost", include_in_schema=False)
def page(request: Request, site: CurrentSite, scope: CurrentScope, by: Dimension = "service") -> Response:
    answer = cost_by(site, scope, by)
    chart = time_chart(scope, answer.series, {"spend_usd": "spent", "wasted_usd": "wasted"}, usd, deploys(site, scope))
    return render(request, "cost.html", answer, choices(site), chart=chart, dimensions=get_args(Dimension))
