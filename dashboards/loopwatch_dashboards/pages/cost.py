"""Where the money goes."""

from typing import get_args

from fastapi import APIRouter, Request, Response

from loopwatch_alerts.model.amounts import usd
from loopwatch_collector.store.figures import Dimension
from loopwatch_dashboards.queries.budgets import budgets
from loopwatch_dashboards.queries.cost import cost_by
from loopwatch_dashboards.queries.deploys import deploys
from loopwatch_dashboards.queries.run_costs import run_costs
from loopwatch_dashboards.queries.scope import PAGE_SIZE, choices
from loopwatch_dashboards.web.charts import time_chart
from loopwatch_dashboards.web.parameters import CurrentScope, CurrentSite
from loopwatch_dashboards.web.rendering import as_json, render
from loopwatch_dashboards.web.shapes import Json

router = APIRouter(tags=["Cost"])


@router.get("/api/cost")
def cost(site: CurrentSite, scope: CurrentScope, by: Dimension = "service") -> Json:
    """List prices of the hundred that cost most, a run's cost by version, and savings. Unpriced is never $0."""
    answer = cost_by(site, scope, by)
    return as_json(answer) | as_json(run_costs(site, scope, answer.totals))


@router.get("/cost", include_in_schema=False)
def page(request: Request, site: CurrentSite, scope: CurrentScope, by: Dimension = "service") -> Response:
    answer = cost_by(site, scope, by)
    chart = time_chart(scope, answer.series, {"spend_usd": "spent", "wasted_usd": "wasted"}, usd, deploys(site, scope))
    used = budgets(site, scope, PAGE_SIZE)
    runs = run_costs(site, scope, answer.totals)
    return render(request, "cost.html", answer, runs, used, choices(site), chart=chart, dimensions=get_args(Dimension))
