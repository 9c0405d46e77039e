"""The list of alerts, and one alert with its evidence."""

from dataclasses import replace
from typing import Annotated

from fastapi import APIRouter, Depends, Form, Query, Request, Response
from fastapi.responses import RedirectResponse
from pydantic import BaseModel, Field

from loopwatch_alerts.store.alerts import AlertFilter
from loopwatch_dashboards.actions.alerts import acknowledge_alert
from loopwatch_dashboards.queries.alert_details import alert_details
from loopwatch_dashboards.queries.alerts import newest_alerts, page_of_alerts
from loopwatch_dashboards.queries.channels import has_channels
from loopwatch_dashboards.queries.pauses import pauses_in_force
from loopwatch_dashboards.queries.rules import count_label, mark_of, rule_details
from loopwatch_dashboards.queries.scope import choices
from loopwatch_dashboards.web import shapes
from loopwatch_dashboards.web.access import local_path
from loopwatch_dashboards.web.parameters import CurrentScope, CurrentSite, Page
from loopwatch_dashboards.web.rendering import as_json, render
from loopwatch_dashboards.web.roles import open_to
from loopwatch_dashboards.web.shapes import Json, StateFilter

router = APIRouter(tags=["Alerts"])


class Note(BaseModel):
    note: str = Field("", max_length=1000)


async def _filter(
    scope: CurrentScope, rule: str = "", tool: str = "", severity: str = "", state: StateFilter = ""
) -> AlertFilter:
    return replace(scope.alerts, rule=rule, tool=tool, severity=severity, state=state)


Wanted = Annotated[AlertFilter, Depends(_filter)]


@router.get("/api/alerts", responses={200: {"model": shapes.Alerts}})
def alerts(
    site: CurrentSite,
    scope: CurrentScope,
    wanted: Wanted,
    limit: Annotated[int, Query(ge=0)] = 100,
    offset: Annotated[int, Query(ge=0, le=10**9)] = 0,
) -> Json:
    """Newest first, at most 10,000. Without a range, of any age."""
    return as_json({"alerts": newest_alerts(site, wanted if scope.range else replace(wanted, since=0), limit, offset)})


@router.get("/api/alerts/{alert_id}", responses={200: {"model": shapes.Alert}})
def alert(site: CurrentSite, alert_id: str) -> Json:
    """One alert, with the calls behind it and the state of each delivery."""
    return as_json(alert_details(site, alert_id))


@router.post("/api/alerts/{alert_id}/acknowledge")
@open_to("responder")
def acknowledge(site: CurrentSite, alert_id: str, body: Note | None = None) -> Json:
    """Someone is on it, so it is not reported again as its cost grows."""
    return as_json(acknowledge_alert(site, alert_id, body.note if body else ""))


@router.get("/alerts", include_in_schema=False)
def list_page(request: Request, site: CurrentSite, wanted: Wanted, page: Page = 1) -> Response:
    return render(request, "alerts.html", page_of_alerts(site, wanted, page), choices(site))


@router.get("/alerts/{alert_id}", include_in_schema=False)
def alert_page(request: Request, site: CurrentSite, alert_id: str) -> Response:
    found = alert_details(site, alert_id)
    mark, label = mark_of(found.rule), count_label(found.rule)
    pauses = [each for each in pauses_in_force(site) if each.service == found.service]
    about: Json = {"mark": mark, "count_label": label, "has_channels": has_channels(site), "pauses": pauses}
    return render(request, "alert.html", alert=found, **about)


@router.post("/alerts/{alert_id}/acknowledge", include_in_schema=False)
@open_to("responder")
def acknowledge_form(site: CurrentSite, alert_id: str, back: Annotated[str, Form()] = "/alerts") -> Response:
    acknowledge_alert(site, alert_id)
    return RedirectResponse(local_path(back), 303)


@router.get("/rules/{name}", include_in_schema=False)
def rule_page(request: Request, site: CurrentSite, name: str) -> Response:
    return render(request, "rule.html", rule_details(site, name))
