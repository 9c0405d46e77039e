"""Is anything wrong, and what does it cost?"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from msgspec import Struct, convert

from loopwatch_collector.runs.blind_spots import BlindSpot, Coverage
from loopwatch_collector.store.coverage import CoverageStore
from loopwatch_dashboards.queries.alerts import AlertRow, newest_alerts
from loopwatch_dashboards.queries.channels import Outage, outage_of
from loopwatch_dashboards.queries.deploys import Deploy, deploys
from loopwatch_dashboards.queries.pauses import PauseRow, pauses_in_force
from loopwatch_dashboards.queries.problems import TopProblems, top_problems
from loopwatch_dashboards.queries.scope import QueryScope
from loopwatch_dashboards.queries.series import Point, Totals, over_time, totals_of
from loopwatch_dashboards.queries.silences import SilenceRow, silences_in_scope
from loopwatch_dashboards.queries.traces import TraceRow, costliest_runs
from loopwatch_dashboards.site import Site

SHOWN = 6


class TroubledTool(Struct, frozen=True):
    service: str
    tool: str
    alerts: int
    wasted: float | None
    unpriced: int  # wasted calls that have no price


class Overview(Struct, frozen=True):
    pressing: TopProblems
    totals: Totals
    series: list[Point]
    deploys: list[Deploy]
    open_alerts: int
    unacknowledged_alerts: int
    alerts: list[AlertRow]
    worst_tools: list[TroubledTool]
    costliest: list[TraceRow]
    blind_spots: list[BlindSpot]
    seen_services: list[str]
    pauses: list[PauseRow]
    silences: list[SilenceRow]
    channels: Outage


def coverage_of(site: Site, scope: QueryScope) -> Coverage:
    def is_shown(service: str) -> bool:
        return scope.service in ("", service) and not site.alerting.setup.policy.tuning(service).ignore

    store = CoverageStore(site.stores.database, site.alerting.setup.prices.is_overridden, scope.environment)
    # A trace that went on after a pinned range still belongs to it.
    found = store.between(scope.since, max(site.now, scope.end) + 60, begun_by=scope.until)
    return Coverage([spot for spot in found.blind_spots if is_shown(spot.service)], list(filter(is_shown, found.seen)))


def overview_of(site: Site, scope: QueryScope) -> Overview:
    stored = site.stores.alerts
    still_open, untaken = replace(scope.alerts, state="open", since=0), replace(scope.alerts, state="unacknowledged")
    with ThreadPoolExecutor() as threads:  # these each read the whole range, mostly on one core
        costliest = threads.submit(costliest_runs, site, scope.traces, SHOWN)
        reading_coverage = threads.submit(coverage_of, site, scope)
        pressing = threads.submit(top_problems, site, scope, SHOWN)
        reading_series = threads.submit(over_time, site, scope)
        marks = threads.submit(deploys, site, scope)
        running = newest_alerts(site, replace(still_open, acknowledged=False), SHOWN)
        others = [alert for alert in newest_alerts(site, untaken, 2 * SHOWN) if alert.state != "open"]
        open_alerts, unacknowledged_alerts = stored.count(still_open), stored.count(untaken)
        worst_tools = convert(stored.by_tool(scope.alerts), list[TroubledTool])
    series, coverage = reading_series.result(), reading_coverage.result()
    return Overview(
        pressing=pressing.result(),
        totals=totals_of(series),
        series=series,
        deploys=marks.result(),
        open_alerts=open_alerts,
        unacknowledged_alerts=unacknowledged_alerts,
        alerts=[*running, *others][:SHOWN],
        worst_tools=worst_tools,
        costliest=costliest.result(),
        blind_spots=coverage.blind_spots,
        seen_services=coverage.seen,
        pauses=pauses_in_force(site),
        silences=silences_in_scope(site, scope),
        channels=outage_of(site),
    )
