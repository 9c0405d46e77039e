"""Lists of alerts."""

from collections.abc import Sequence
from dataclasses import replace

from msgspec import Struct, convert

from loopwatch_alerts.model.alert import Alert, Evidence, Part, Severity, State
from loopwatch_alerts.model.problems import ProblemState
from loopwatch_alerts.store.acknowledgements import Handling
from loopwatch_alerts.store.alerts import AlertFilter
from loopwatch_dashboards.queries.errors import NotFound
from loopwatch_dashboards.queries.history import EventRow, event_row
from loopwatch_dashboards.queries.scope import PAGE_SIZE, last_page
from loopwatch_dashboards.site import Site

MAX_ALERTS = 10_000
MAX_VERSIONS = 50


class PublicAlert(Struct, frozen=True):
    """The fields of `Alert.public`, which webhooks also get."""

    id: str
    problem_id: str
    rule: str
    severity: Severity
    state: State
    service: str
    environment: str
    version: str
    trace_id: str | None
    tool: str | None
    count: int | None
    cause: str | None
    summary: str
    diagnosis: str
    advice: str
    cost_usd: float | None
    wasted_usd: float | None
    since_turn: int | None
    limit: float | None
    joined: tuple[Part, ...]
    evidence: Evidence
    subject: str
    merged: bool
    url: str | None
    fix_url: str | None
    created_at: str | None
    updated_at: str | None


class AlertRow(PublicAlert, frozen=True):
    """An alert as lists show it, with how it is being handled."""

    title: str
    needs_someone: bool
    acknowledged: bool
    acknowledgement: EventRow | None  # its own, or else its problem's
    problem_state: ProblemState
    silenced_by: str | None


class AlertPage(Struct, frozen=True):
    """One page of alerts, with counts over all pages."""

    alerts: list[AlertRow]
    total: int
    unacknowledged: int
    acknowledged: int
    page: int
    more: bool


def find_alert(site: Site, alert_id: str) -> Alert:
    alert = site.stores.alerts.by_id([alert_id]).get(alert_id)
    if not alert:
        raise NotFound(f"There is no such alert. Alerts are kept for {site.facts_days:g} days.")
    return alert


def alert_rows(site: Site, alerts: Sequence[Alert]) -> list[AlertRow]:
    handled = site.stores.acknowledgements.handling(alert.id for alert in alerts)
    problems = site.stores.problems.statuses(alert.problem_id for alert in alerts)
    silences = site.stores.silences.all(site.now).values() if alerts else ()

    def row(alert: Alert) -> AlertRow:
        silenced_by = next((silence.id for silence in silences if silence.covers(alert, site.now)), None)
        needs_someone, acknowledgement = handled.get(alert.id, Handling())
        handling = {
            "title": alert.title,
            "needs_someone": needs_someone,
            "acknowledged": acknowledgement is not None,
            "acknowledgement": event_row(acknowledgement) if acknowledgement else None,
            "problem_state": problems[alert.problem_id].state,
            "silenced_by": silenced_by,
        }
        return convert(alert.public(site.base_url) | handling, AlertRow)

    return list(map(row, alerts))


def newest_alerts(site: Site, wanted: AlertFilter, limit: int, offset: int = 0) -> list[AlertRow]:
    return alert_rows(site, site.stores.alerts.newest(wanted, min(limit, MAX_ALERTS), offset))


def page_of_alerts(site: Site, wanted: AlertFilter, page: int) -> AlertPage:
    total = site.stores.alerts.count(wanted)
    page = min(page, last_page(total))
    unacknowledged, acknowledged = (
        site.stores.alerts.count(replace(wanted, acknowledged=flag)) for flag in (False, True)
    )
    rows = newest_alerts(site, wanted, PAGE_SIZE, (page - 1) * PAGE_SIZE)
    return AlertPage(rows, total, unacknowledged, acknowledged, page, total > page * PAGE_SIZE)


def alerted_versions(site: Site, wanted: AlertFilter) -> list[str]:
    in_scope = AlertFilter(wanted.service, wanted.environment, since=wanted.since, until=wanted.until)
    return site.stores.alerts.versions(in_scope, MAX_VERSIONS)


def current_revision(site: Site) -> int:
    """Read it before a page's alerts. Its forms send it back, which tells what the page could not show."""
    return site.stores.acknowledgements.history.latest_revision()
