"""The list of traces, and one trace with the rest of its run."""

from dataclasses import replace
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.responses import StreamingResponse

from loopwatch_collector.store.browsing import Order, TraceFilter
from loopwatch_dashboards.queries.scope import choices
from loopwatch_dashboards.queries.trace.details import find_span
from loopwatch_dashboards.queries.trace.download import run_as_otlp
from loopwatch_dashboards.queries.trace.waterfall import waterfall_at_span, waterfall_of
from loopwatch_dashboards.queries.traces import page_of_traces, trace_in_run
from loopwatch_dashboards.web import shapes
from loopwatch_dashboards.web.parameters import CurrentScope, CurrentSite, Page
from loopwatch_dashboards.web.rendering import as_json, render
from loopwatch_dashboards.web.shapes import Json

router = APIRouter(tags=["Traces"])
AllSpans = Annotated[bool, Query(alias="all", description="Also doubles, and spans with no call under them.")]


async def _filter(
    scope: CurrentScope,
    tool: str = "",
    model: str = "",
    conversation: str = "",
    user: str = "",
    call_id: Annotated[str, Query(description="Or a trace id.")] = "",
    alert: Annotated[str, Query(description="A rule, or 'any'.")] = "",
    error: bool = False,
    prevented: bool = False,
    without_calls: bool = False,
) -> TraceFilter:
    return replace(
        scope.traces,
        tool=tool.strip(),
        model=model.strip(),
        conversation=conversation.strip(),
        user=user.strip(),
        call_id=call_id.strip(),
        alert=alert,
        error=error,
        prevented=prevented,
        without_calls=without_calls,
    )


Wanted = Annotated[TraceFilter, Depends(_filter)]


@router.get("/api/traces")
def traces(site: CurrentSite, wanted: Wanted, sort: Order = "newest", page: Page = 1) -> Json:
    """Traces with their totals."""
    return as_json(page_of_traces(site, wanted, sort, page))


@router.get("/api/traces/{trace_id}", responses={200: {"model": shapes.Trace}})
def trace(site: CurrentSite, trace_id: str) -> Json:
    """One trace's totals and tool calls. A call that was traced or delivered twice counts once."""
    return as_json(trace_in_run(site, trace_id))


@router.get("/api/traces/{trace_id}/waterfall")
def waterfall(site: CurrentSite, trace_id: str, all_spans: AllSpans = False) -> Json:
    """The spans of the trace's whole run, in the order of the page."""
    return as_json(waterfall_of(site, trace_id, all_spans))


@router.get("/api/traces/{trace_id}/spans/{span_id}")
def span(site: CurrentSite, trace_id: str, span_id: str) -> Json:
    """One span of the run, with its recovered content and what changed since the previous model call."""
    return as_json(find_span(site, trace_id, span_id))


@router.get("/api/traces/{trace_id}/otlp")
def download(site: CurrentSite, trace_id: str) -> Response:
    """The whole run as OTLP/JSON, which `loopwatch check` reads. A span whose content expired carries its facts."""
    headers = {"Content-Disposition": f'attachment; filename="trace-{trace_id.lower()}.json"'}
    return StreamingResponse(run_as_otlp(site, trace_id), headers=headers, media_type="application/json")


@router.get("/traces", include_in_schema=False)
def list_page(request: Request, site: CurrentSite, wanted: Wanted, sort: Order = "newest", page: Page = 1) -> Response:
    return render(request, "traces.html", page_of_traces(site, wanted, sort, page), choices(site), sort=sort)


@router.get("/traces/{trace_id}", include_in_schema=False)
def trace_page(
    request: Request, site: CurrentSite, trace_id: str, span: str = "", all_spans: AllSpans = False
) -> Response:
    answer, details = waterfall_at_span(site, trace_id, span, all_spans)
    return render(request, "trace.html", answer, trace_id=trace_id.lower(), span=details, chosen=bool(span))


@router.get("/traces/{trace_id}/spans/{span_id}", include_in_schema=False)
def span_panel(request: Request, site: CurrentSite, trace_id: str, span_id: str) -> Response:
    return render(request, "span.html", span=find_span(site, trace_id, span_id))
