"""Loopwatch itself: the rules in force, channels, the engine and storage."""

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse

from loopwatch_dashboards.actions.channels import retry_deliveries, send_test
from loopwatch_dashboards.queries.channels import channel_rows, page_of_undelivered
from loopwatch_dashboards.queries.status import status_of
from loopwatch_dashboards.web.parameters import CurrentSite, Page, Who
from loopwatch_dashboards.web.rendering import address, as_json, render
from loopwatch_dashboards.web.roles import open_to
from loopwatch_dashboards.web.shapes import Json

router = APIRouter(tags=["Status"])


@router.get("/api/channels")
def channels(site: CurrentSite) -> Json:
    """Each channel's counts, last error and oldest undelivered notifications. Never its address."""
    return as_json({"channels": channel_rows(site)})


@router.get("/api/channels/{name}/undelivered")
def undelivered(site: CurrentSite, name: str, page: Page = 1) -> Json:
    """All that a channel is still owed, oldest first."""
    return as_json(page_of_undelivered(site, name, page))


@router.post("/api/channels/{name}/test")
@open_to("responder")
def test_channel(site: CurrentSite, name: str, who: Who) -> Json:
    """Sends a test message now. `error` is null when it was delivered."""
    return {"error": send_test(site, name, who)}


@router.post("/api/channels/{name}/retry")
@open_to("responder")
def retry_channel(site: CurrentSite, name: str, who: Who) -> Json:
    """Sends again what the channel failed to take, even during a pause that it asked for."""
    return {"retried": retry_deliveries(site, name, who)}


@router.get("/api/status")
def status(site: CurrentSite) -> Json:
    """Rules and limits in force, channels, routes, silences, engine lag, internal errors and storage."""
    return as_json(status_of(site))


@router.get("/status", include_in_schema=False)
def page(request: Request, site: CurrentSite, tested: str = "") -> Response:
    return render(request, "status.html", status_of(site), tested=tested)


@router.get("/channels/{name}/undelivered", include_in_schema=False)
def undelivered_page(request: Request, site: CurrentSite, name: str, page: Page = 1) -> Response:
    return render(request, "undelivered.html", page_of_undelivered(site, name, page))


@router.post("/channels/{name}/test", include_in_schema=False)
@open_to("responder")
def test_form(site: CurrentSite, name: str, who: Who) -> Response:
    send_test(site, name, who)
    return RedirectResponse(address("/status", {"tested": name}) + "#channels", 303)


@router.post("/channels/{name}/retry", include_in_schema=False)
@open_to("responder")
def retry_form(site: CurrentSite, name: str, who: Who) -> Response:
    retry_deliveries(site, name, who)
    return RedirectResponse("/status#channels", 303)
