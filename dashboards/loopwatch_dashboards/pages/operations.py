"""For operators and their tools: health, metrics, backtests and erasure."""

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import BaseModel, Field

from loopwatch_alerts.config.judging_settings import JudgingSettings
from loopwatch_alerts.engine.backtest import backtest as replay
from loopwatch_alerts.store.stores import Erasable
from loopwatch_collector.extract.dialects.common import label
from loopwatch_dashboards.pages.shapes import Json
from loopwatch_dashboards.scope import duration
from loopwatch_dashboards.site import CurrentSite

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
    problems = site.alerting.problems()
    return JSONResponse({"status": "unhealthy" if problems else "ok", "problems": problems}, 503 if problems else 200)


@router.get("/metrics")
def metrics(site: CurrentSite) -> Response:
    """For Prometheus."""
    return Response(site.alerting.metrics.exposition(), media_type=CONTENT_TYPE_LATEST)


@router.get("/api/stats")
def stats(site: CurrentSite) -> Json:
    """The number of distinct spans stored."""
    return {"spans": site.stores.spans.count()}


@router.post("/api/backtest")
def backtest(site: CurrentSite, wanted: BacktestRequest) -> Json:
    """What these settings would have fired on the stored data, against what did fire. Nothing is stored or sent."""
    now, settings = site.now, wanted.settings
    since = max(0, now - duration(wanted.since, "since"))
    result = replay(site.stores, settings.policy(), settings.custom_rules, settings.price_list(), since, now)
    return {
        "traces": result.traces,
        "added": [alert.public(None) for alert in result.added],
        "removed": [alert.public(site.alerting.base_url) for alert in result.removed],
        "unchanged": dict(result.unchanged),
        "notes": result.notes,
    }


@router.post("/api/erase")
def erase(site: CurrentSite, wanted: Erasure) -> Json:
    """Deletes a trace's run, a conversation or a service from disk, with its alerts. Its late spans are refused."""
    name = label(wanted.name.lower() if wanted.kind == "trace" else wanted.name)  # as the store spells it
    return dict(site.alerting.erase(wanted.kind, name))
