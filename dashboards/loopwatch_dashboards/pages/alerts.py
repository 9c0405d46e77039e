"""The list of alerts, and one alert with its evidence."""

from dataclasses import replace
from typing import Annotated

from fastapi import APIRouter, Depends, Form, HTTPException, Query, Request, Response
from fastapi.responses import RedirectResponse
from pydantic import BaseModel, Field

from loopwatch_alerts.model.alert import Alert
from loopwatch_alerts.model.silences import Acknowledgement
from loopwatch_alerts.rules import RULES
from loopwatch_alerts.store.alerts import AlertFilter
from loopwatch_alerts.store.deliveries import Delivery
from loopwatch_collector.identity.jsontext import printable
from loopwatch_collector.runs.summary import timestamp
from loopwatch_dashboards.access import local_path
from loopwatch_dashboards.pages import shapes
from loopwatch_dashboards.pages.choices import choices
from loopwatch_dashboards.pages.shapes import Json, StateFilter
from loopwatch_dashboards.rendering import render
from loopwatch_dashboards.scope import PAGE, CurrentScope, Page
from loopwatch_dashboards.site import CurrentSite, Site
from loopwatch_dashboards.trace.evidence import evidence_of

router = APIRouter(tags=["Alerts"])


class Note(BaseModel):
    note: str = Field("", max_length=1000)


async def _filter(
    scope: CurrentScope, rule: str = "", tool: str = "", severity: str = "", state: StateFilter = ""
) -> AlertFilter:
    return scope.alerts(rule=rule, tool=tool, severity=severity, state=state)


Wanted = Annotated[AlertFilter, Depends(_filter)]


def shown(site: Site, alerts: list[Alert]) -> list[Json]:
    acknowledged = site.stores.acknowledgements.some(alert.id for alert in alerts)
    silences = site.stores.silences.all(site.now).values() if alerts else ()
    return [
        alert.public(site.alerting.base_url)
        | {
            "title": alert.title,
            "acknowledged": alert.id in acknowledged,
            "silenced_by": next((each.id for each in silences if each.covers(alert, site.now)), None),
        }
        for alert in alerts
    ]


def listed(site: Site, wanted: AlertFilter, limit: int, offset: int = 0) -> list[Json]:
    return shown(site, site.stores.alerts.newest(wanted, limit, offset))


def shown_delivery(delivery: Delivery) -> Json:
    about = delivery.alert.summary if delivery.alert else delivery.blind_spot and delivery.blind_spot.problem
    return {name: getattr(delivery, name) for name in ("channel", "kind", "state", "attempts", "error")} | {
        "alert_id": delivery.alert.id if delivery.alert else None,
        "about": about,
        "updated_at": timestamp(delivery.updated),
        "next_attempt_at": timestamp(delivery.next_attempt) if delivery.state == "pending" else None,
    }


def _find(site: Site, alert_id: str) -> Alert:
    alert = site.stores.alerts.by_id([alert_id]).get(alert_id)
    if not alert:
        raise HTTPException(404, f"There is no such alert. Alerts are kept for {site.facts_days:g} days.")
    return alert


@router.get("/api/alerts", responses={200: {"model": shapes.Alerts}})
def alerts(
    site: CurrentSite,
    scope: CurrentScope,
    wanted: Wanted,
    limit: Annotated[int, Query(ge=0)] = 100,
    offset: Annotated[int, Query(ge=0, le=10**9)] = 0,
) -> Json:
    """Newest first, at most 10,000. Without a range, of any age."""
    return {"alerts": listed(site, wanted if scope.range else replace(wanted, since=0), min(limit, 10_000), offset)}


@router.get("/api/alerts/{alert_id}", responses={200: {"model": shapes.Alert}})
def alert(site: CurrentSite, alert_id: str) -> Json:
    """One alert, with the calls behind it and the state of each delivery."""
    found = _find(site, alert_id)
    cause = RULES[found.rule].causes.get(found.cause or "") if found.rule in RULES else None
    taken = site.stores.acknowledgements.get(alert_id)
    return shown(site, [found])[0] | {
        "cause_evidence": cause.evidence if cause else None,
        "acknowledgement": {"at": timestamp(taken.at), "note": taken.note} if taken else None,
        "deliveries": [shown_delivery(each) for each in site.stores.deliveries.of_alerts([alert_id])],
        **evidence_of(site, found),
    }


@router.post("/api/alerts/{alert_id}/acknowledge")
def acknowledge(site: CurrentSite, alert_id: str, body: Note | None = None) -> Json:
    """Someone is on it, so it is not reported again as its cost grows."""
    found = _find(site, alert_id)
    site.stores.acknowledgements.put(
        alert_id, Acknowledgement(site.now, printable(body.note) if body else ""), site.now
    )
    return shown(site, [found])[0]


@router.get("/alerts", include_in_schema=False)
def list_page(request: Request, site: CurrentSite, wanted: Wanted, page: Page = 1) -> Response:
    rows, total = listed(site, wanted, PAGE, (page - 1) * PAGE), site.stores.alerts.count(wanted)
    return render(
        request, "alerts.html", alerts=rows, total=total, page=page, more=total > page * PAGE, **choices(site)
    )


@router.get("/alerts/{alert_id}", include_in_schema=False)
def alert_page(request: Request, site: CurrentSite, alert_id: str) -> Response:
    return render(request, "alert.html", alert=alert(site, alert_id), has_channels=bool(site.alerting.couriers))


@router.post("/alerts/{alert_id}/acknowledge", include_in_schema=False)
def acknowledge_form(site: CurrentSite, alert_id: str, back: Annotated[str, Form()] = "/alerts") -> Response:
    acknowledge(site, alert_id)
    return RedirectResponse(local_path(back), 303)


@router.get("/rules/{name}", include_in_schema=False)
def rule_page(request: Request, site: CurrentSite, name: str) -> Response:
    if name not in RULES:
        raise HTTPException(404, "There is no such rule.")
    settings = site.alerting.policy.settings.rules.model_dump(mode="json", exclude_none=True)[name]
    return render(request, "rule.html", rule=RULES[name], settings=settings)
