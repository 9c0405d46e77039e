"""The overview page: current problems, totals and charts."""

import shlex

from fastapi import APIRouter, Request, Response

from loopwatch_alerts.model.amounts import usd
from loopwatch_dashboards.queries.overview import coverage_of, overview_of
from loopwatch_dashboards.queries.pauses import obeys_orders
from loopwatch_dashboards.queries.scope import choices
from loopwatch_dashboards.queries.status import has_spans
from loopwatch_dashboards.web import formats
from loopwatch_dashboards.web.acted import JustActed
from loopwatch_dashboards.web.charts import time_chart
from loopwatch_dashboards.web.parameters import CurrentScope, CurrentSite
from loopwatch_dashboards.web.rendering import as_json, render
from loopwatch_dashboards.web.shapes import Json

router = APIRouter(tags=["Overview"])


@router.get("/api/blind-spots")
def blind_spots(site: CurrentSite, scope: CurrentScope) -> Json:
    """What can't be seen of each service, with the setting that fixes it."""
    return as_json({"blind_spots": coverage_of(site, scope).blind_spots})


@router.get("/api/overview")
def overview(site: CurrentSite, scope: CurrentScope) -> Json:
    """The problems that need attention, totals, their time series, and the worst tools and runs."""
    return as_json(overview_of(site, scope))


@router.get("/", include_in_schema=False)
def page(request: Request, site: CurrentSite, scope: CurrentScope, acted: JustActed) -> Response:
    if not has_spans(site):
        url = site.base_url
        return render(request, "welcome.html", base_url=url, shell_url=shlex.quote(url), needs_token=site.guards_ingest)
    answer = overview_of(site, scope)
    series, marks = answer.series, answer.deploys
    charts = {
        "runs": time_chart(scope, series, {"runs": "runs"}, formats.number, marks),
        "trouble": time_chart(
            scope, series, {"loops": "loops", "duplicates": "duplicates"}, formats.number, marks, True
        ),
        "spend": time_chart(scope, series, {"spend_usd": "spent", "wasted_usd": "wasted"}, usd, marks),
    }
    known, paused = choices(site), {pause.service for pause in answer.pauses}
    pausable = [service for service in filter(obeys_orders(site), known.services) if service not in paused]
    kept = f"{site.facts_days:g}d"
    return render(request, "overview.html", answer, known, charts=charts, kept=kept, pausable=pausable, acted=acted)
