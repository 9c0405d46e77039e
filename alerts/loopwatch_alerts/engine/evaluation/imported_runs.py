"""Judges the runs of an import, beside the engine. No live run waits for them, and a restart owes them nothing."""

import threading
from collections.abc import Collection, Sequence
from dataclasses import replace

from loopwatch_alerts.engine.evaluation.live_runs import LiveRuns
from loopwatch_alerts.engine.evaluation.reviews import Review, Reviewer
from loopwatch_alerts.engine.evaluation.verdict import Judge
from loopwatch_alerts.engine.lifecycle.recording import Recorder
from loopwatch_alerts.engine.lifecycle.totals import TotalsBatch, TotalsWriter
from loopwatch_alerts.engine.normals.due import DueServices
from loopwatch_alerts.engine.runtime.setup import ActiveSettings
from loopwatch_alerts.metrics import Metrics
from loopwatch_alerts.model.clock import Clock
from loopwatch_alerts.notify.outbox import Outbox
from loopwatch_alerts.store.stores import Stores
from loopwatch_collector.model.facts import SpanFacts


def judge_imported(
    trace_ids: Collection[str], stores: Stores, setup: ActiveSettings, clock: Clock, engine_lock: threading.Lock
) -> None:
    """Limits are those of `loopwatch check`, since what is normal today says little of the past."""
    erased = stores.erasures.follow()

    def is_erased(spans: Sequence[SpanFacts]) -> bool:
        return bool(erased) and any(erased.took(span.trace_id, span.service, span.received) for span in spans)

    metrics = Metrics()  # not the server's, whose counters would jump and set off Prometheus's own alerts
    recorder = Recorder(stores, Outbox(stores, (), (), lambda: None), setup.policy, metrics, clock)
    totals = TotalsWriter(stores, metrics, clock)
    reviewer = Reviewer(stores, LiveRuns(clock.steady), recorder, totals, DueServices(), is_erased, clock)
    judge = Judge(setup.policy, setup.custom_rules, setup.prices, stores.reusing_ids, lambda: None, clock.now)
    while True:
        erased.refresh()
        review = reviewer.judge(trace_ids, judge, threading.Lock())
        with engine_lock:  # which an erasure holds too
            if not erased.refresh():
                return reviewer.record(_without_live(review), TotalsBatch())


def _without_live(review: Review) -> Review:
    """An imported trace can share a run with live ones. Their rows and alerts are the engine's."""
    findings = [finding for finding in review.verdict.findings if finding.is_imported]
    totals = {run: [(row, calls) for row, calls in rows if row.imported] for run, rows in review.totals.items()}
    return replace(review, verdict=replace(review.verdict, findings=findings, is_of_import=True), totals=totals)
