"""Stores and judges what `loopwatch import` sends."""

from collections.abc import Sequence

from loopwatch_alerts.engine.evaluation.imported_runs import judge_imported
from loopwatch_collector.otlp.batch import MalformedRequest
from loopwatch_collector.store.upkeep import cutoffs_at
from loopwatch_dashboards.actions.activity import record
from loopwatch_dashboards.queries.errors import Invalid
from loopwatch_dashboards.site import Site


def begin_import(site: Site, who: str) -> dict[str, float | None]:
    """Returns the retention in force."""
    record(site, who, "began an import")
    return {"content_days": site.content_days, "facts_days": site.facts_days, "max_gb": site.size_limit.max_gb}


def store_spans(site: Site, body: bytes) -> dict[str, int]:
    try:
        return site.importer.store(body, site.now, cutoffs_at(site.now, site.content_days, site.facts_days))
    except MalformedRequest as problem:
        raise Invalid(str(problem)) from None


def judge_traces(site: Site, trace_ids: Sequence[str]) -> None:
    alerting = site.alerting
    judge_imported(trace_ids, site.stores, alerting.setup, alerting.clock, alerting.runs.lock)
