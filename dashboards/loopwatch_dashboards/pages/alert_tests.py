"""A pytest file that is made from an alert."""

from fastapi import APIRouter, Request, Response

from loopwatch_dashboards.queries.alert_tests.source import alert_test
from loopwatch_dashboards.queries.alerts import find_alert
from loopwatch_dashboards.queries.errors import Invalid
from loopwatch_dashboards.web.parameters import CurrentSite
from loopwatch_dashboards.web.rendering import as_json, render
from loopwatch_dashboards.web.shapes import Json

router = APIRouter(tags=["Alerts"])


@router.get("/api/alerts/{alert_id}/test")
def made_test(site: CurrentSite, alert_id: str) -> Json:
    """A pytest file with the run's input and its tools' recorded results. A 400 says why none can be made."""
    return as_json(alert_test(site, alert_id))


@router.get("/alerts/{alert_id}/test", include_in_schema=False)
def made_test_page(request: Request, site: CurrentSite, alert_id: str) -> Response:
    alert = find_alert(site, alert_id)
    try:
        return render(request, "alert_test.html", alert_test(site, alert_id), alert=alert, why_none=None)
    except Invalid as refusal:
        return render(request, "alert_test.html", alert=alert, why_none=str(refusal))


@router.get("/api/alerts/{alert_id}/test.py", include_in_schema=False)
def download(site: CurrentSite, alert_id: str) -> Response:
    made = alert_test(site, alert_id)
    headers = {"Content-Disposition": f'attachment; filename="{made.filename}"'}
    return Response(made.source, headers=headers, media_type="text/x-python")
