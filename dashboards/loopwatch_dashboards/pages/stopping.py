"""Stops and pauses. Only a POST gives one, so a link that is previewed stops nothing."""

from typing import Annotated

from fastapi import APIRouter, Form, Response
from fastapi.responses import RedirectResponse

from loopwatch_dashboards.actions.stopping import pause_service, resume_service, stop_run
from loopwatch_dashboards.queries.pauses import pauses_in_force
from loopwatch_dashboards.web.login import local_path
from loopwatch_dashboards.web.parameters import CurrentSite, Who
from loopwatch_dashboards.web.rendering import as_json
from loopwatch_dashboards.web.roles import open_to
from loopwatch_dashboards.web.shapes import Json

router = APIRouter(tags=["Stopping"])
Field = Annotated[str, Form()]


@router.post("/api/alerts/{alert_id}/stop")
@open_to("responder")
def stop(site: CurrentSite, alert_id: str, who: Who) -> Json:
    """Has the guard end the alert's run. `state` and `detail` say what came of it."""
    return as_json(stop_run(site, alert_id, who))


@router.get("/api/pauses")
def pauses(site: CurrentSite) -> Json:
    """The pauses in force. `state` says whether each is obeyed."""
    return as_json({"pauses": pauses_in_force(site)})


@router.post("/api/services/{service:path}/pause")
@open_to("responder")
def pause(site: CurrentSite, service: str, who: Who) -> Json:
    """Ends every guarded run of the service, and each new one, until it is resumed."""
    return as_json(pause_service(site, service, who))


@router.post("/api/services/{service:path}/resume")
@open_to("responder")
def resume(site: CurrentSite, service: str, who: Who) -> Json:
    """Lets its new runs go on."""
    return {"service": service, "was_paused": resume_service(site, service, who)}


@router.post("/alerts/{alert_id}/stop", include_in_schema=False)
@open_to("responder")
def stop_form(site: CurrentSite, alert_id: str, who: Who) -> Response:
    stop_run(site, alert_id, who)
    return RedirectResponse(f"/alerts/{alert_id}", 303)


@router.post("/pause", include_in_schema=False)
@open_to("responder")
def pause_form(site: CurrentSite, who: Who, service: Field, back: Field = "/") -> Response:
    pause_service(site, service, who)
    return RedirectResponse(local_path(back), 303)


@router.post("/resume", include_in_schema=False)
@open_to("responder")
def resume_form(site: CurrentSite, who: Who, service: Field, back: Field = "/") -> Response:
    resume_service(site, service, who)
    return RedirectResponse(local_path(back), 303)
