"""The list of traces, and one trace with the rest of its run."""

from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.responses import StreamingResponse

from loopwatch_collector.store.run_list import Order
from loopwatch_dashboards.queries.run_list import Filters, page_of_runs
from loopwatch_dashboards.queries.scope import choices
from loopwatch_dashboards.queries.trace.details import find_span
from loopwatch_dashboards.queries.trace.download import run_as_otlp
from loopwatch_dashboards.queries.trace.waterfall import waterfall_at_span, waterfall_of
from loopwatch_dashboards.queries.traces import trace_in_run
from loopwatch_dashboards.web import shapes
from loopwatch_dashboards.web.parameters import CurrentScope, CurrentSite, Page
from loopwatch_dashboards.web.rendering import as_json, render
from loopwatch_dashboards.web.shapes import Json

router = APIRouter(tags=["Traces"])
AllSpans = Annotated[
    bool, Query(alias="all", description="Also show duplicate spans, and spans with no call under them.")
]
AlertId = Annotated[str, Query(alias="alert", description="The id of the alert whose evidence is wanted.")]


CurrentFilters = Annotated[Filters, Depends()]


@router.get("/api/traces")
def traces(
    site: CurrentSite, scope: CurrentScope, wanted: CurrentFilters, sort: Order = "newest", page: Page = 1
) -> Json:
    """Runs, each with the sums of its traces. `call_id` also takes a trace id, and `alert` a rule or `any`."""
    return as_json(page_of_runs(site, scope, wanted, sort, page))


@router.get("/api/traces/{trace_id}", responses={200: {"model": shapes.Trace}})
def trace(site: CurrentSite, trace_id: str) -> Json:
    """One trace's totals, model calls and tool calls. A call that was traced or delivered twice counts once."""
    return as_json(trace_in_run(site, trace_id))


@router.get("/api/traces/{trace_id}/waterfall")
def waterfall(site: CurrentSite, trace_id: str, all_spans: AllSpans = False, alert_id: AlertId = "") -> Json:
    """The spans of the trace's whole run and of the others that its alerts are about, in the order of the page."""
    return as_json(waterfall_of(site, trace_id, all_spans, alert_id))


@router.get("/api/traces/{trace_id}/spans/{span_id}")
def span(site: CurrentSite, trace_id: str, span_id: str, alert_id: AlertId = "") -> Json:
    """One span of the run, with its recovered content and what changed since the previous model call."""
    return as_json(find_span(site, trace_id, span_id, alert_id))


@router.get("/api/traces/{trace_id}/otlp")
def download(site: CurrentSite, trace_id: str, alert_id: AlertId = "") -> Response:
    """The run and those of its alerts as OTLP/JSON, for `loopwatch check`. Expired content is replaced by facts."""
    headers = {"Content-Disposition": f'attachment; filename="trace-{trace_id.lower()}.json"'}
    return StreamingResponse(run_as_otlp(site, trace_id, alert_id), headers=headers, media_type="application/json")


@router.get("/traces", include_in_schema=False)
def list_page(
    request: Request,
    site: CurrentSite,
    scope: CurrentScope,
    wanted: CurrentFilters,
    sort: Order = "newest",
    page: Page = 1,
) -> Response:
    runs = page_of_runs(site, scope, wanted, sort, page, may_leave_range=True)
    return render(request, "traces.html", runs, choices(site), sort=sort)


@router.get("/traces/{trace_id}", include_in_schema=False)
def trace_page(
    request: Request,
    site: CurrentSite,
    trace_id: str,
    span: str = "",
    all_spans: AllSpans = False,
    alert_id: AlertId = "",
) -> Response:
    answer, details = waterfall_at_span(site, trace_id, span, all_spans, alert_id)
    return render(
        request, "trace.html", answer, trace_id=trace_id.lower(), span=details, chosen=bool(span or answer.chosen_alert)
    )


@router.get("/traces/{trace_id}/spans/{span_id}", include_in_schema=False)
def span_panel(request: Request, site: CurrentSite, trace_id: str, span_id: str, alert_id: AlertId = "") -> Response:
    return render(request, "span.html", span=find_span(site, trace_id, span_id, alert_id))
