"""Alerts in lists."""

from collections.abc import Sequence

from msgspec import Struct, convert

from loopwatch_alerts.model.alert import Alert, Evidence, Severity, State
from loopwatch_alerts.store.alerts import AlertFilter
from loopwatch_dashboards.queries.errors import NotFound
from loopwatch_dashboards.queries.scope import PAGE
from loopwatch_dashboards.site import Site

MOST_ALERTS = 10_000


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
    advice: str
    cost_usd: float | None
    wasted_usd: float | None
    evidence: Evidence
    subject: str
    merged: bool
    url: str | None
    fix_url: str | None
    created_at: str | None
    updated_at: str | None


class AlertRow(PublicAlert, frozen=True):
    title: str
    acknowledged: bool
    silenced_by: str | None


class AlertPage(Struct, frozen=True):
    alerts: list[AlertRow]
    total: int
    page: int
    more: bool


def find_alert(site: Site, alert_id: str) -> Alert:
    alert = site.stores.alerts.by_id([alert_id]).get(alert_id)
    if not alert:
        raise NotFound(f"There is no such alert. Alerts are kept for {site.facts_days:g} days.")
    return alert


def alert_rows(site: Site, alerts: Sequence[Alert]) -> list[AlertRow]:
    acknowledged = site.stores.acknowledgements.some(alert.id for alert in alerts)
    silences = site.stores.silences.all(site.now).values() if alerts else ()

    def row(alert: Alert) -> AlertRow:
        silenced_by = next((each.id for each in silences if each.covers(alert, site.now)), None)
        handling = {"title": alert.title, "acknowledged": alert.id in acknowledged, "silenced_by": silenced_by}
        return convert(alert.public(site.base_url) | handling, AlertRow)

    return list(map(row, alerts))


def newest_alerts(site: Site, wanted: AlertFilter, limit: int, offset: int = 0) -> list[AlertRow]:
    return alert_rows(site, site.stores.alerts.newest(wanted, min(limit, MOST_ALERTS), offset))


def page_of_alerts(site: Site, wanted: AlertFilter, page: int) -> AlertPage:
    total = site.stores.alerts.count(wanted)
    return AlertPage(newest_alerts(site, wanted, PAGE, (page - 1) * PAGE), total, page, total > page * PAGE)
