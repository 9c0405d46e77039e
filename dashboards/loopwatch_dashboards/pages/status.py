"""Loopwatch itself: the rules in force, channels, the engine and storage."""

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse

from loopwatch_dashboards.actions.channels import retry_deliveries, send_test
from loopwatch_dashboards.queries.channels import channel_rows
from loopwatch_dashboards.queries.status import status_of
from loopwatch_dashboards.web.parameters import CurrentSite
from loopwatch_dashboards.web.rendering import as_json, render
from loopwatch_dashboards.web.roles import open_to
from loopwatch_dashboards.web.shapes import Json

router = APIRouter(tags=["Status"])


@router.get("/api/channels")
def channels(site: CurrentSite) -> Json:
    """Each channel's counts, last error and oldest undelivered notifications. Never its address."""
    return as_json({"channels": channel_rows(site)})


@router.post("/api/channels/{name}/test")
@open_to("responder")
def test_channel(site: CurrentSite, name: str) -> Json:
    """Sends a test message now. `error` is null when it was delivered."""
    return {"error": send_test(site, name)}


@router.post("/api/channels/{name}/retry")
@open_to("responder")
def retry_channel(site: CurrentSite, name: str) -> Json:
    """Sends again what the channel failed to take."""
    return {"retried": retry_deliveries(site, name)}


@router.get("/api/status")
def status(site: CurrentSite) -> Json:
    """Rules in force, channels, routes, silences, engine lag, internal errors and storage."""
    return as_json(status_of(site))


@router.get("/status", include_in_schema=False)
def page(request: Request, site: CurrentSite) -> Response:
    return render(request, "status.html", status_of(site), tested=None)


@router.post("/channels/{name}/test", include_in_schema=False)
@open_to("responder")
def test_form(request: Request, site: CurrentSite, name: str) -> Response:
    tested = {"name": name, "error": send_test(site, name)}
    return render(request, "status.html", status_of(site), tested=tested, path="/status")


@router.post("/channels/{name}/retry", include_in_schema=False)
@open_to("responder")
def retry_form(site: CurrentSite, name: str) -> Response:
    retry_deliveries(site, name)
    return RedirectResponse("/status#channels", 303)
