"""For operators and their tools: health, metrics, backtests and erasure."""

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import BaseModel, Field

from loopwatch_alerts.config.judging_settings import JudgingSettings
from loopwatch_alerts.store.stores import Erasable
from loopwatch_dashboards.actions.erasure import erase_named
from loopwatch_dashboards.queries.backtest import backtest_report
from loopwatch_dashboards.queries.status import health_of, metrics_of, span_count
from loopwatch_dashboards.web.parameters import CurrentSite, Who
from loopwatch_dashboards.web.rendering import as_json
from loopwatch_dashboards.web.shapes import Json

router = APIRouter(tags=["Operations"])


class BacktestRequest(BaseModel):
    since: str = "7d"
    settings: JudgingSettings


class Erasure(BaseModel):
    kind: Erasable
    name: str = Field(min_length=1, max_length=4096)


@router.get("/healthz")
def health(site: CurrentSite) -> Response:
    """200 when all is well, and otherwise 503 with what is wrong. It needs no token."""
    answer = health_of(site)
    return JSONResponse(as_json(answer), 503 if answer.problems else 200)


@router.get("/metrics")
def metrics(site: CurrentSite) -> Response:
    """For Prometheus."""
    return Response(metrics_of(site), media_type=CONTENT_TYPE_LATEST)


@router.get("/api/stats")
def stats(site: CurrentSite) -> Json:
    """The number of distinct spans stored."""
    return {"spans": span_count(site)}


@router.post("/api/backtest")
def backtest(site: CurrentSite, wanted: BacktestRequest) -> Json:
    """What these settings would have fired on the stored data, against what did fire. Nothing is stored or sent."""
    return as_json(backtest_report(site, wanted.settings, wanted.since))


@router.post("/api/erase")
def erase(site: CurrentSite, wanted: Erasure, who: Who) -> Json:
    """Deletes a trace's run, a conversation or a service from disk, with its alerts. Its late spans are refused."""
    return as_json(erase_named(site, wanted.kind, wanted.name, who))
