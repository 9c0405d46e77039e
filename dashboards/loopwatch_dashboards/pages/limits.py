"""The limits on one run that are in force for each service."""

from typing import Annotated

from fastapi import APIRouter, Form, Request, Response
from fastapi.responses import RedirectResponse
from pydantic import BaseModel, ConfigDict

from loopwatch_dashboards.actions.limits import learn_anew
from loopwatch_dashboards.queries.limits import page_of_limits
from loopwatch_dashboards.queries.scope import PAGE_SIZE
from loopwatch_dashboards.web.login import local_path
from loopwatch_dashboards.web.parameters import CurrentSite, Page, Who
from loopwatch_dashboards.web.rendering import as_json, render
from loopwatch_dashboards.web.roles import open_to
from loopwatch_dashboards.web.shapes import Json

router = APIRouter(tags=["Status"])
Field = Annotated[str, Form()]


class WhichService(BaseModel):
    model_config = ConfigDict(extra="forbid", str_max_length=4096)

    service: str
    environment: str = ""


@router.get("/api/limits")
def limits(site: CurrentSite, service: str = "", environment: str = "", page: Page = 1) -> Json:
    """Each service's limits on one run, and what they were learned from."""
    return as_json(page_of_limits(site, service, environment, (page - 1) * PAGE_SIZE))


@router.post("/api/limits/learn-anew")
@open_to("responder")
def restart(site: CurrentSite, which: WhichService, who: Who) -> Json:
    """Only runs that begin from now on count for the service's normal. The defaults hold until there are 20."""
    learn_anew(site, which.service, which.environment, who)
    return {"restarted": True}


@router.get("/limits", include_in_schema=False)
def list_page(
    request: Request, site: CurrentSite, service: str = "", environment: str = "", page: Page = 1
) -> Response:
    found = page_of_limits(site, service, environment, (page - 1) * PAGE_SIZE)
    return render(request, "limits.html", found, page=page, more=found.limit_count > page * PAGE_SIZE)


@router.post("/limits/learn-anew", include_in_schema=False)
@open_to("responder")
def restart_form(
    site: CurrentSite, who: Who, service: Field = "", environment: Field = "", back: Field = "/status#limits"
) -> Response:
    learn_anew(site, service, environment, who)
    return RedirectResponse(local_path(back), 303)
