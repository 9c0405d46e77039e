"""Loads a trace's run and the other runs that share an alert with it, for both the page and the download."""

from collections.abc import Sequence
from typing import NamedTuple

from loopwatch_alerts.model.alert import Alert, SpanRef
from loopwatch_collector.model.run import Run, Trace
from loopwatch_dashboards.queries.traces import find_run
from loopwatch_dashboards.site import Site


class AlertedRuns(NamedTuple):
    """A trace's own run, the runs that share an alert with it, and those alerts."""

    own: Run
    runs: list[Run]  # with `own`, in the order of their start
    alerts: list[Alert]  # with `chosen` first
    chosen: Alert | None
    spans: dict[str, Sequence[SpanRef]]  # all of each alert's, by its id

    @property
    def traces(self) -> list[Trace]:
        return [trace for run in self.runs for trace in run.traces]


def alerted_runs(site: Site, trace_id: str, alert_id: str = "") -> AlertedRuns:
    """`alert_id` is ignored if that alert has expired or is about other runs, so that the trace still opens."""
    own = find_run(site, trace_id)
    own_ids = _trace_ids(own)
    stored = {alert.id: alert for alert in site.stores.alerts.of_traces(own_ids)}
    chosen = stored.get(alert_id) or (site.stores.alerts.by_id([alert_id]).get(alert_id) if alert_id else None)
    alerts = [alert for alert in stored.values() if alert.state != "retracted" and alert is not chosen]
    spans = {alert.id: site.stores.alerts.all_spans(alert) for alert in filter(None, [chosen, *alerts])}
    runs = _runs_of(site, spans[chosen.id], own) if chosen else []
    if chosen and all(own_ids.isdisjoint(_trace_ids(run)) for run in runs):
        chosen, runs = None, []
    runs += [run for alert in alerts for run in _runs_of(site, spans[alert.id], own)]
    distinct = _distinct([own, *runs])
    own = next(run for run in distinct if trace_id.lower() in _trace_ids(run))
    return AlertedRuns(own, distinct, [chosen, *alerts] if chosen else alerts, chosen, spans)


def _runs_of(site: Site, spans: Sequence[SpanRef], in_hand: Run) -> list[Run]:
    named = {span.trace_id for span in spans}
    if named and named <= _trace_ids(in_hand):
        return [in_hand]
    runs = site.stores.runs.load(named, site.alerting.setup.prices).runs
    return [run for run in runs if not named.isdisjoint(_trace_ids(run))]


def _distinct(runs: list[Run]) -> list[Run]:
    """A run may have grown between two loads, so the largest of those that overlap is kept."""
    kept, seen = [], set[str]()
    for run in sorted(runs, key=lambda run: -len(run.traces)):
        if seen.isdisjoint(trace_ids := _trace_ids(run)) or (run is runs[0] and not trace_ids <= seen):
            kept.append(run)
            seen |= trace_ids
    return sorted(kept, key=lambda run: run.traces[0].start)


def _trace_ids(run: Run) -> set[str]:
    return {trace.trace_id for trace in run.traces}
