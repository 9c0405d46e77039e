"""The setting that would have kept an alert quiet."""

from fastapi import APIRouter, Request, Response

from loopwatch_dashboards.queries.alerts import find_alert
from loopwatch_dashboards.queries.quieting import quiet_setting
from loopwatch_dashboards.web.parameters import CurrentSite
from loopwatch_dashboards.web.rendering import as_json, render
from loopwatch_dashboards.web.shapes import Json

router = APIRouter(tags=["Alerts"])


@router.get("/api/alerts/{alert_id}/quiet")
def quiet(site: CurrentSite, alert_id: str) -> Json:
    """The smallest setting that would have kept it quiet, and its effect on the last week. Nothing is changed."""
    return as_json(quiet_setting(site, alert_id))


@router.get("/alerts/{alert_id}/quiet", include_in_schema=False)
def quiet_page(request: Request, site: CurrentSite, alert_id: str) -> Response:
    return render(request, "quiet.html", quiet_setting(site, alert_id), alert=find_alert(site, alert_id))
