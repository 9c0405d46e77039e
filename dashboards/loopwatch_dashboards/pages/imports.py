"""The steps of `loopwatch import`. Each is safe to repeat, and the server keeps nothing between them."""

from fastapi import APIRouter, Request
from pydantic import BaseModel, Field
from starlette.concurrency import run_in_threadpool

from loopwatch_collector.otlp.span_list import IMPORT_PATH, MAX_TRACES_AT_ONCE
from loopwatch_dashboards.actions.imports import begin_import, judge_traces, store_spans
from loopwatch_dashboards.queries.imports import findings_in
from loopwatch_dashboards.web.parameters import CurrentSite, Who
from loopwatch_dashboards.web.shapes import Json

router = APIRouter(tags=["Import"])


class ImportedTraces(BaseModel):
    trace_ids: list[str] = Field(max_length=MAX_TRACES_AT_ONCE)


@router.post("/api/import")
def begin(site: CurrentSite, who: Who) -> Json:
    """Notes an import in the activity log, and gives the retention in force."""
    return {**begin_import(site, who), "base_url": site.base_url}


@router.post(IMPORT_PATH)
async def spans(site: CurrentSite, request: Request) -> Json:
    """Stores spans at their own times, and counts what became of them."""
    return dict(await run_in_threadpool(store_spans, site, await request.body()))


@router.post("/api/import/judge")
def judge(site: CurrentSite, wanted: ImportedTraces) -> Json:
    """Applies the rules to the runs of imported traces. It tells no channel and stops nothing."""
    judge_traces(site, wanted.trace_ids)
    return {}


@router.post("/api/import/findings")
def findings(site: CurrentSite, wanted: ImportedTraces) -> Json:
    """The runs, spend, alerts and waste of these traces."""
    return findings_in(site, wanted.trace_ids)
