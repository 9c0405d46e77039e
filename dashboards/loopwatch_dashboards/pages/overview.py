"""Is anything wrong, and what does it cost?"""

from dataclasses import asdict

from fastapi import APIRouter, Request, Response

from loopwatch_alerts.model.amounts import usd
from loopwatch_collector.runs.summary import rfc3339
from loopwatch_dashboards import formats
from loopwatch_dashboards.charts import time_chart
from loopwatch_dashboards.pages.alerts import listed
from loopwatch_dashboards.pages.choices import choices
from loopwatch_dashboards.pages.shapes import Json
from loopwatch_dashboards.pages.traces import trace_rows
from loopwatch_dashboards.rendering import render
from loopwatch_dashboards.scope import CurrentScope, Scope
from loopwatch_dashboards.site import CurrentSite, Site

router = APIRouter(tags=["Overview"])
SHOWN = 6
NOTHING = {"runs": 0, "loops": 0, "duplicates": 0, "spend_usd": None, "wasted_usd": 0, "unpriced": 0, "prevented": 0}


def over_time(site: Site, scope: Scope) -> list[Json]:
    points: dict[int, Json] = {at: dict(NOTHING) for at in scope.buckets}
    stores = site.stores
    for row in (
        *stores.browse.over_time(scope.traces(), scope.step),
        *stores.alerts.over_time(scope.alerts(), scope.step),
    ):
        points[min(row["at"], scope.buckets[-1])] |= row
    return [point | {"at": rfc3339(at * 10**9)} for at, point in points.items()]


def totals_of(series: list[Json]) -> Json:
    known = {name: [point[name] for point in series if point[name] is not None] for name in NOTHING}
    return {name: sum(values) if values else None for name, values in known.items()}


def deploys(site: Site, scope: Scope) -> list[Json]:
    return [row | {"at": rfc3339(int(row["at"] * 1e9))} for row in site.stores.browse.deploys(scope.traces())]


@router.get("/api/blind-spots")
def blind_spots(site: CurrentSite, scope: CurrentScope) -> Json:
    """What can't be seen of each service, with the setting that fixes it."""
    spots = site.stores.totals.blind_spots(scope.since, scope.now + 60)
    shown = (spot for spot in spots if scope.service in ("", spot.service))
    return {"blind_spots": [asdict(spot) for spot in shown if not site.alerting.policy.tuning(spot.service).ignore]}


@router.get("/api/overview")
def overview(site: CurrentSite, scope: CurrentScope) -> Json:
    """Totals and their course over time, the alerts that nobody has taken, and the worst tools and runs."""
    stores, series = site.stores, over_time(site, scope)
    untaken = scope.alerts(state="unacknowledged")
    still_open = listed(site, scope.alerts(state="open", since=0), SHOWN)
    others = [alert for alert in listed(site, untaken, 2 * SHOWN) if alert["state"] != "open"]
    return {
        "totals": totals_of(series),
        "series": series,
        "deploys": deploys(site, scope),
        "open_alerts": stores.alerts.count(scope.alerts(state="open", since=0)),
        "unacknowledged_alerts": stores.alerts.count(untaken),
        "alerts": [*still_open, *others][:SHOWN],
        "worst_tools": stores.alerts.by_tool(scope.alerts()),
        "costliest": [row for row in trace_rows(site, scope.traces(), "cost", SHOWN) if row["cost_usd"]],
    } | blind_spots(site, scope)


@router.get("/", include_in_schema=False)
def page(request: Request, site: CurrentSite, scope: CurrentScope) -> Response:
    if site.stores.spans.is_empty():
        return render(request, "welcome.html", base_url=site.alerting.base_url, needs_token=site.guards_ingest)
    data = overview(site, scope)
    series, marks = data["series"], data["deploys"]
    charts = {
        "runs": time_chart(scope, series, {"runs": "runs"}, formats.number, marks),
        "trouble": time_chart(
            scope, series, {"loops": "loops", "duplicates": "duplicates"}, formats.number, marks, True
        ),
        "spend": time_chart(scope, series, {"spend_usd": "spent", "wasted_usd": "wasted"}, usd, marks),
    }
    return render(request, "overview.html", charts=charts, **data, **choices(site))
