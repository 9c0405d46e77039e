"""One problem, with its trend, its worst runs and its history."""

from msgspec import Struct
from msgspec.structs import asdict

from loopwatch_collector.runs.summary import rfc3339
from loopwatch_dashboards.queries.alerts import AlertRow, alert_rows
from loopwatch_dashboards.queries.errors import NotFound
from loopwatch_dashboards.queries.fix_checks import FixCheck, fix_check
from loopwatch_dashboards.queries.history import EventRow, event_rows
from loopwatch_dashboards.queries.in_common import InCommon, in_common
from loopwatch_dashboards.queries.problems import ProblemRow, RankedProblem, problem_rows
from loopwatch_dashboards.queries.scope import QueryScope
from loopwatch_dashboards.site import Site

WORST_RUNS = 10
MIN_TREND_SECONDS = 3600


class TrendPoint(Struct, frozen=True):
    """The number of new alerts in one time bucket."""

    at: str
    alerts: int


class ProblemDetails(ProblemRow, frozen=True):
    """Everything that a problem's page shows."""

    fix_check: FixCheck | None
    in_common: InCommon | None
    trend: list[TrendPoint]
    worst_runs: list[AlertRow]
    history: list[EventRow]


def lifetime_of(site: Site, problem: RankedProblem) -> QueryScope:
    now = max(site.now, problem.summary.last_seen)
    return QueryScope("", "", max(0, min(problem.summary.first_seen, now - MIN_TREND_SECONDS)), now)


def problem_details(site: Site, problem: RankedProblem, lifetime: QueryScope) -> ProblemDetails:
    summaries, problem_id = site.stores.problem_summaries, problem.summary.id
    if not (rows := problem_rows(site, [problem])):
        raise NotFound("This problem was erased.")
    trend = summaries.trend(problem_id, lifetime.buckets[0], lifetime.step)
    worst_ids = summaries.worst_alert_ids(problem_id, WORST_RUNS)
    worst = site.stores.alerts.by_id(worst_ids)
    return ProblemDetails(
        **asdict(rows[0]),
        fix_check=fix_check(site, problem),
        in_common=in_common(site, problem),
        trend=[TrendPoint(rfc3339(at * 10**9), trend.get(at, 0)) for at in lifetime.buckets],
        worst_runs=alert_rows(site, [worst[alert_id] for alert_id in worst_ids if alert_id in worst]),
        history=event_rows(problem.status.history),
    )
