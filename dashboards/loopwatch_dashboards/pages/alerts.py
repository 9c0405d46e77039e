"""The list of alerts, and one alert with its evidence."""

from dataclasses import replace
from typing import Annotated, Literal

from fastapi import APIRouter, Depends, Form, Query, Request, Response
from fastapi.responses import RedirectResponse

from loopwatch_alerts.store.alerts import AlertFilter
from loopwatch_dashboards.actions.alerts import Verb, act_on_alert, act_on_matching
from loopwatch_dashboards.assistants.explanation import explanation_of
from loopwatch_dashboards.assistants.markdown import as_markdown
from loopwatch_dashboards.queries.alert_details import alert_details
from loopwatch_dashboards.queries.alerts import alerted_versions, current_revision, newest_alerts, page_of_alerts
from loopwatch_dashboards.queries.channels import has_channels
from loopwatch_dashboards.queries.pauses import obeys_orders, pause_orders, pause_row
from loopwatch_dashboards.queries.rules import count_label, mark_of, rule_details
from loopwatch_dashboards.queries.scope import choices
from loopwatch_dashboards.web import shapes
from loopwatch_dashboards.web.login import local_path
from loopwatch_dashboards.web.notes import FormNote, Note
from loopwatch_dashboards.web.parameters import CurrentScope, CurrentSite, Page, Who
from loopwatch_dashboards.web.rendering import as_json, render, with_outcome
from loopwatch_dashboards.web.roles import open_to
from loopwatch_dashboards.web.shapes import Json, StateFilter

router = APIRouter(tags=["Alerts"])


async def _filter(
    scope: CurrentScope,
    rule: str = "",
    tool: str = "",
    severity: str = "",
    state: StateFilter = "",
    version: str = "",
    problem: str = "",
    kind: Literal["", "loops", "duplicates"] = "",
) -> AlertFilter:
    return replace(
        scope.alerts,
        rule=rule,
        tool=tool,
        severity=severity,
        state=state,
        version=version,
        problem_id=problem,
        kind=kind,
    )


CurrentFilter = Annotated[AlertFilter, Depends(_filter)]
ReturnPath = Annotated[str, Form()]
Revision = Annotated[int | None, Form(ge=0, lt=2**64)]
UnixTime = Annotated[float, Form(ge=0, le=2**40)]


@router.get("/api/alerts", responses={200: {"model": shapes.Alerts}})
def alerts(
    site: CurrentSite,
    scope: CurrentScope,
    wanted: CurrentFilter,
    limit: Annotated[int, Query(ge=0)] = 100,
    offset: Annotated[int, Query(ge=0, le=10**9)] = 0,
) -> Json:
    """Newest first, at most 10,000. Without a range, of any age."""
    return as_json(
        {"alerts": newest_alerts(site, replace(wanted, since=0) if scope.is_default else wanted, limit, offset)}
    )


@router.get("/api/alerts/{alert_id}", responses={200: {"model": shapes.Alert}})
def alert(site: CurrentSite, alert_id: str) -> Json:
    """One alert, with the calls behind it and the state of each delivery."""
    return as_json(alert_details(site, alert_id))


@router.post("/api/alerts/{verb}")
@open_to("responder")
def act_on_all(
    site: CurrentSite, who: Who, scope: CurrentScope, wanted: CurrentFilter, verb: Verb, body: Note | None = None
) -> Json:
    """Acknowledges every alert that `GET /api/alerts` has for the same query, or undoes that."""
    matching = replace(wanted, since=0) if scope.is_default else wanted
    return {"changed": act_on_matching(site, matching, verb, who, body.note if body else "").changed}


@router.post("/api/alerts/{alert_id}/acknowledge")
@open_to("responder")
def acknowledge(site: CurrentSite, who: Who, alert_id: str, body: Note | None = None) -> Json:
    """Marks the alert as being handled, which leaves it out of digests. With its last alert, a problem is too."""
    return as_json(act_on_alert(site, alert_id, "acknowledge", who, body.note if body else ""))


@router.post("/api/alerts/{alert_id}/unacknowledge")
@open_to("responder")
def unacknowledge(site: CurrentSite, who: Who, alert_id: str, body: Note | None = None) -> Json:
    """Undoes an acknowledgement, and reopens an acknowledged problem. The note stays in the alert's history."""
    return as_json(act_on_alert(site, alert_id, "unacknowledge", who, body.note if body else ""))


@router.post("/api/alerts/{alert_id}/note")
@open_to("responder")
def add_note(site: CurrentSite, who: Who, alert_id: str, body: Note) -> Json:
    """Adds a note to the alert's history, and changes nothing else."""
    return as_json(act_on_alert(site, alert_id, "note", who, body.note))


@router.get("/alerts", include_in_schema=False)
def list_page(request: Request, site: CurrentSite, wanted: CurrentFilter, page: Page = 1, left: int = 0) -> Response:
    shown, as_of = replace(wanted, until=site.now), current_revision(site)
    found, versions = page_of_alerts(site, wanted, page), alerted_versions(site, wanted)
    return render(request, "alerts.html", found, choices(site), versions=versions, shown=shown, as_of=as_of, left=left)


@router.post("/alerts/{verb}", include_in_schema=False)
@open_to("responder")
def act_on_all_form(
    site: CurrentSite,
    who: Who,
    wanted: CurrentFilter,
    verb: Verb,
    since: UnixTime,
    until: UnixTime,
    note: FormNote,
    back: ReturnPath = "/alerts",
    as_of: Revision = None,
) -> Response:
    """`since`, `until` and `as_of` come from the rendered page, so what arrived or was done after it stands."""
    left = act_on_matching(site, replace(wanted, since=since, until=until), verb, who, note, as_of).left
    return RedirectResponse(with_outcome(local_path(back), left=left) if left else local_path(back), 303)


@router.get("/alerts/{alert_id}", include_in_schema=False)
def alert_page(request: Request, site: CurrentSite, alert_id: str) -> Response:
    as_of, found = current_revision(site), alert_details(site, alert_id)
    mark, label = mark_of(found.rule), count_label(found.rule)
    pauses = [pause_row(site, pause)] if (pause := pause_orders(site).get(found.service)) else []
    about: Json = {"mark": mark, "count_label": label, "has_channels": has_channels(site), "pauses": pauses}
    about["can_pause"] = found.trace_id and not pauses and obeys_orders(site)(found.service)
    return render(request, "alert.html", alert=found, as_of=as_of, markdown=as_markdown(explanation_of(found)), **about)


@router.post("/alerts/{alert_id}/acknowledge", include_in_schema=False)
@open_to("responder")
def acknowledge_form(
    site: CurrentSite, who: Who, alert_id: str, note: FormNote, back: ReturnPath = "/alerts", as_of: Revision = None
) -> Response:
    act_on_alert(site, alert_id, "acknowledge", who, note, as_of)
    return RedirectResponse(local_path(back), 303)


@router.post("/alerts/{alert_id}/unacknowledge", include_in_schema=False)
@open_to("responder")
def unacknowledge_form(
    site: CurrentSite, who: Who, alert_id: str, note: FormNote, back: ReturnPath = "/alerts", as_of: Revision = None
) -> Response:
    act_on_alert(site, alert_id, "unacknowledge", who, note, as_of)
    return RedirectResponse(local_path(back), 303)


@router.post("/alerts/{alert_id}/note", include_in_schema=False)
@open_to("responder")
def note_form(site: CurrentSite, who: Who, alert_id: str, note: FormNote, back: ReturnPath = "/alerts") -> Response:
    act_on_alert(site, alert_id, "note", who, note)
    return RedirectResponse(local_path(back), 303)


@router.get("/rules/{name}", include_in_schema=False)
def rule_page(request: Request, site: CurrentSite, name: str) -> Response:
    return render(request, "rule.html", rule_details(site, name))
