"""The list of traces, and one trace with the rest of its run."""

import json
from typing import Annotated

from fastapi import APIRouter, Depends, HTTPException, Query, Request, Response

from loopwatch_collector.extract.no_content import span_from_facts
from loopwatch_collector.model.run import Run
from loopwatch_collector.otlp.to_json import write_document
from loopwatch_collector.runs.summary import rfc3339, summarise
from loopwatch_collector.store.browsing import Order, TraceFilter
from loopwatch_dashboards.pages import shapes
from loopwatch_dashboards.pages.alerts import shown
from loopwatch_dashboards.pages.choices import choices
from loopwatch_dashboards.pages.shapes import Json
from loopwatch_dashboards.rendering import render
from loopwatch_dashboards.scope import PAGE, CurrentScope, Page
from loopwatch_dashboards.site import CurrentSite, Site
from loopwatch_dashboards.trace.details import span_details
from loopwatch_dashboards.trace.waterfall import waterfall_of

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
    texts = {"tool": tool, "model": model, "conversation": conversation, "user": user, "call_id": call_id}
    flags = {"error": error, "prevented": prevented, "without_calls": without_calls}
    return scope.traces(alert=alert, **{name: text.strip() for name, text in texts.items()}, **flags)


Wanted = Annotated[TraceFilter, Depends(_filter)]


def trace_rows(site: Site, wanted: TraceFilter, order: Order, limit: int, offset: int = 0) -> list[Json]:
    rows = site.stores.browse.traces(wanted, order, limit, offset)
    for row in rows:
        row["started_at"], row["received_at"] = rfc3339(row.pop("start_ns")), rfc3339(row.pop("received_ms") * 10**6)
    return rows


def _run(site: Site, trace_id: str) -> Run:
    run = site.stores.runs.run_of(trace_id.lower(), site.alerting.prices)
    if not run:
        raise HTTPException(404, f"There is no such trace. Traces are kept for {site.facts_days:g} days.")
    return run


@router.get("/api/traces")
def traces(site: CurrentSite, wanted: Wanted, sort: Order = "newest", page: Page = 1) -> Json:
    """Traces with their totals."""
    rows = trace_rows(site, wanted, sort, PAGE + 1, (page - 1) * PAGE)
    return {"traces": rows[:PAGE], "page": page, "more": len(rows) > PAGE}


@router.get("/api/traces/{trace_id}", responses={200: {"model": shapes.Trace}})
def trace(site: CurrentSite, trace_id: str) -> Json:
    """One trace's totals and tool calls. A call that was traced or delivered twice counts once."""
    run = _run(site, trace_id)
    own = next(each for each in run.traces if each.trace_id == trace_id.lower())
    return summarise(own) | {"run": [each.trace_id for each in run.traces]}


def _waterfall(site: Site, run: Run, all_spans: bool) -> Json:
    alerts = [a for a in site.stores.alerts.of_traces(t.trace_id for t in run.traces) if a.state != "retracted"]
    return waterfall_of(run, site.alerting.policy, all_spans) | {"alerts": shown(site, alerts)}


@router.get("/api/traces/{trace_id}/waterfall")
def waterfall(site: CurrentSite, trace_id: str, all_spans: AllSpans = False) -> Json:
    """The spans of the trace's whole run, in the order of the page."""
    return _waterfall(site, _run(site, trace_id), all_spans)


@router.get("/api/traces/{trace_id}/spans/{span_id}")
def span(site: CurrentSite, trace_id: str, span_id: str) -> Json:
    """One span of the run, with its recovered content and what changed since the previous model call."""
    details = span_details(site, _run(site, trace_id), span_id)
    if not details:
        raise HTTPException(404, "There is no such span in this run.")
    return details


@router.get("/api/traces/{trace_id}/otlp")
def download(site: CurrentSite, trace_id: str) -> Response:
    """The whole run as OTLP/JSON, which `loopwatch check` reads. A span whose content expired carries its facts."""
    trace_ids = [each.trace_id for each in _run(site, trace_id).traces]
    spans = {(span.trace_id, span.span_id): span for span in site.stores.spans.content_of(trace_ids)}
    for facts in site.stores.spans.facts_of(trace_ids):
        if (facts.trace_id, facts.span_id) not in spans:
            spans[facts.trace_id, facts.span_id] = span_from_facts(facts)
    headers = {"Content-Disposition": f'attachment; filename="trace-{trace_id.lower()}.json"'}
    return Response(json.dumps(write_document(spans.values())), headers=headers, media_type="application/json")


@router.get("/traces", include_in_schema=False)
def list_page(request: Request, site: CurrentSite, wanted: Wanted, sort: Order = "newest", page: Page = 1) -> Response:
    return render(request, "traces.html", sort=sort, **traces(site, wanted, sort, page), **choices(site))


@router.get("/traces/{trace_id}", include_in_schema=False)
def trace_page(
    request: Request, site: CurrentSite, trace_id: str, span: str = "", all_spans: AllSpans = False
) -> Response:
    run = _run(site, trace_id)
    data = _waterfall(site, run, all_spans)
    details = span_details(site, run, span or data["suggested_span"])
    return render(request, "trace.html", trace_id=trace_id.lower(), span=details, chosen=bool(span), **data)


@router.get("/traces/{trace_id}/spans/{span_id}", include_in_schema=False)
def span_panel(request: Request, site: CurrentSite, trace_id: str, span_id: str) -> Response:
    return render(request, "span.html", span=span(site, trace_id, span_id))
