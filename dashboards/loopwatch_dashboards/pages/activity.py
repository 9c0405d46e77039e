"""Who did what."""

from fastapi import APIRouter, Request, Response

from loopwatch_dashboards.queries.activity import latest_actions
from loopwatch_dashboards.web.parameters import CurrentSite
from loopwatch_dashboards.web.rendering import as_json, render
from loopwatch_dashboards.web.shapes import Json

router = APIRouter(tags=["Status"])


@router.get("/api/activity")
def activity(site: CurrentSite) -> Json:
    """The latest 200 silences, stops, pauses, channel tests and erasures, each with who did it."""
    return as_json({"actions": latest_actions(site)})


@router.get("/activity", include_in_schema=False)
def page(request: Request, site: CurrentSite) -> Response:
    return render(request, "activity.html", actions=latest_actions(site))
