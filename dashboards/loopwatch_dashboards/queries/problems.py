"""Lists of problems, ranked by how much they need attention."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from msgspec import Struct

from loopwatch_alerts.model.alert import Severity
from loopwatch_alerts.model.problems import ProblemSize, ProblemState, ProblemStatus
from loopwatch_alerts.store.alerts import AlertFilter
from loopwatch_alerts.store.problem_summaries import Summary
from loopwatch_alerts.store.problems import ANY_TIME
from loopwatch_collector.runs.summary import rfc3339, timestamp
from loopwatch_dashboards.queries.errors import NotFound
from loopwatch_dashboards.queries.history import EventRow, event_row
from loopwatch_dashboards.queries.scope import PAGE_SIZE, QueryScope, last_page
from loopwatch_dashboards.site import Site

ProblemFilter = Literal["", "open", "acknowledged", "resolved", "regressed"]


@dataclass(frozen=True)
class RankedProblem:
    """A problem's aggregates in a range, and how it is being handled now."""

    summary: Summary
    size: ProblemSize
    status: ProblemStatus
    whole_size: ProblemSize | None  # of any time, if it is acknowledged

    @property
    def needs_someone(self) -> bool:
        return self.status.needs_someone(self.whole_size or self.size)

    @property
    def rank(self) -> tuple[bool, bool, float, int, str]:
        """The sort key: problems that need attention first, and resolved ones last.

        Ties go by waste, or by cost if the waste is unknown.
        """
        usd = self.size.cost_usd if self.size.wasted_usd is None else self.size.wasted_usd
        is_resolved = self.status.state == "resolved"
        return not self.needs_someone, is_resolved, -(usd or 0), -self.size.alert_count, self.summary.id


class VersionRow(Struct, frozen=True):
    """A problem's alerts in one version of the service."""

    version: str
    alert_count: int
    first_seen_at: str


class ProblemRow(Struct, frozen=True):
    """A problem as lists and the API show it. Its counts and sums are those of the range that was asked for."""

    id: str
    service: str
    environment: str
    rule: str
    tool: str | None
    cause: str | None
    state: ProblemState
    alert_count: int
    open_alerts: int
    title: str
    summary: str  # of its latest alert
    diagnosis: str  # of the same
    advice: str
    severity: Severity
    needs_someone: bool
    regression: EventRow | None
    acknowledgement: EventRow | None
    history_length: int  # to be sent back as `seen`
    first_seen_at: str | None  # also before the range
    first_version: str  # the service's at that time
    last_seen_at: str | None
    runs: int
    users: int
    versions: list[VersionRow]
    cost_usd: float | None
    wasted_usd: float | None  # the sum of what is known
    alerts_with_unknown_waste: int
    url: str


class ProblemPage(Struct, frozen=True):
    problems: list[ProblemRow]
    total: int
    page: int
    more: bool


class TopProblems(Struct, frozen=True):
    """The overview's problems: those that need attention."""

    problems: list[ProblemRow]
    total: int
    older: int  # problems that need attention but have no alert in the range
    acknowledged: int


def ranked_problems(site: Site, wanted: AlertFilter, state: ProblemFilter = "") -> list[RankedProblem]:
    found = _ranked(site, site.stores.problem_summaries.matching(wanted), wanted)
    return [problem for problem in found if _matches_state(state, problem.status)]


def _ranked(site: Site, summaries: Sequence[Summary], scope: AlertFilter) -> list[RankedProblem]:
    ids, stored = [summary.id for summary in summaries], site.stores.problems
    sizes, statuses = stored.sizes(ids, scope), stored.statuses(ids)
    whole = stored.sizes(each for each in ids if statuses[each].acknowledgement)
    found = (RankedProblem(each, sizes[each.id], statuses[each.id], whole.get(each.id)) for each in summaries)
    return sorted(found, key=lambda problem: problem.rank)


def find_problem(site: Site, problem_id: str) -> RankedProblem:
    found = ranked_problems(site, AlertFilter(problem_id=problem_id)) if problem_id else []
    if not found:
        raise NotFound(
            f"There is no such problem. It lasts as long as its alerts, which are kept for {site.facts_days:g} days, "
            "and an alert moves to another problem if its cause changes."
        )
    return found[0]


def problem_rows(site: Site, problems: Sequence[RankedProblem], scope: AlertFilter = ANY_TIME) -> list[ProblemRow]:
    ids, summaries = [problem.summary.id for problem in problems], site.stores.problem_summaries
    affected, versions = summaries.affected(ids, scope), summaries.versions(ids, scope)
    alerts = site.stores.alerts.by_id(problem.summary.latest_alert_id for problem in problems)
    return [
        ProblemRow(
            id=summary.id,
            service=latest.service,
            environment=latest.environment,
            rule=latest.rule,
            tool=latest.tool,
            cause=latest.cause,
            state=status.state,
            alert_count=size.alert_count,
            open_alerts=summary.open_alerts,
            title=latest.title,
            summary=latest.summary,
            diagnosis=latest.diagnosis,
            advice=latest.advice,
            severity=summary.severity,
            needs_someone=problem.needs_someone,
            regression=event_row(status.regression) if status.regression else None,
            acknowledgement=event_row(status.acknowledgement) if status.acknowledgement else None,
            history_length=len(status.history),
            first_seen_at=timestamp(summary.first_seen),
            first_version=summary.first_version,
            last_seen_at=timestamp(summary.last_seen),
            runs=affected[summary.id].runs,
            users=affected[summary.id].users,
            versions=[
                VersionRow(row["version"], row["alert_count"], rfc3339(int(row["first_seen"] * 1e9)))
                for row in versions[summary.id]
            ],
            cost_usd=size.cost_usd,
            wasted_usd=size.wasted_usd,
            alerts_with_unknown_waste=summary.alerts_with_unknown_waste,
            url=f"{site.base_url}/problems/{summary.id}",
        )
        for problem in problems
        for summary, size, status in [(problem.summary, problem.size, problem.status)]
        if (latest := alerts.get(summary.latest_alert_id))  # unless it was erased meanwhile
    ]


def page_of_problems(site: Site, wanted: AlertFilter, state: ProblemFilter, page: int) -> ProblemPage:
    found = ranked_problems(site, wanted, state)
    page = min(page, last_page(len(found)))
    rows = problem_rows(site, found[(page - 1) * PAGE_SIZE : page * PAGE_SIZE], wanted)
    return ProblemPage(rows, len(found), page, len(found) > page * PAGE_SIZE)


def top_problems(site: Site, scope: QueryScope, limit: int) -> TopProblems:
    """The `limit` costliest problems that need attention, plus up to `limit` critical ones at any cost."""
    current = ranked_problems(site, scope.alerts)
    recent = {problem.summary.id for problem in current}
    older = [
        each for each in site.stores.problem_summaries.matching(replace(scope.alerts, since=0)) if each.id not in recent
    ]
    unhandled = [problem for problem in current if problem.needs_someone]
    cheaper_critical = [problem for problem in unhandled[limit:] if problem.size.critical]
    return TopProblems(
        problems=problem_rows(site, unhandled[:limit] + cheaper_critical[:limit], scope.alerts),
        total=len(unhandled),
        older=sum(problem.needs_someone for problem in _ranked(site, older, ANY_TIME)),
        acknowledged=sum(problem.status.state == "acknowledged" for problem in current),
    )


def _matches_state(state: ProblemFilter, status: ProblemStatus) -> bool:
    return status.regression is not None if state == "regressed" else state in ("", status.state)
