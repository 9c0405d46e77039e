"""Active silences."""

from msgspec import Struct

from loopwatch_alerts.model.matchers import matches
from loopwatch_alerts.model.silences import Matcher, Silence
from loopwatch_collector.runs.summary import timestamp
from loopwatch_dashboards.queries.problems import RankedProblem
from loopwatch_dashboards.queries.scope import QueryScope
from loopwatch_dashboards.site import Site


class SilenceRow(Struct, frozen=True):
    id: str
    matchers: dict[Matcher, str]
    reason: str
    created_at: str | None
    expires_at: str | None
    by: str
    covers_everything: bool
    warning: str | None


def silence_row(silence: Silence) -> SilenceRow:
    created, expires = timestamp(silence.created), timestamp(silence.expires)
    is_total = not any(pattern.strip("*") for pattern in silence.matchers.values())
    unknown = " or ".join(f"{label} '{silence.matchers[label]}'" for label in silence.unmatched)
    warning = f"No {unknown} was known when this silence was added." if unknown else None
    return SilenceRow(silence.id, silence.matchers, silence.reason, created, expires, silence.by, is_total, warning)


def silences_in_force(site: Site) -> list[SilenceRow]:
    active = (silence for silence in site.stores.silences.all(site.now).values() if silence.is_in_force(site.now))
    return [silence_row(silence) for silence in sorted(active, key=lambda silence: silence.expires)]


def silences_in_scope(site: Site, scope: QueryScope) -> list[SilenceRow]:
    """Those in force that can hold an alert of this service and environment, the widest first."""
    wanted: dict[Matcher, str] = {"service": scope.service, "environment": scope.environment}
    found = (
        row
        for row in silences_in_force(site)
        if all(matches((row.matchers.get(label, "*"),), name) for label, name in wanted.items() if name)
    )
    return sorted(found, key=lambda row: (not row.covers_everything, len(row.matchers)))


def silences_of_problem(site: Site, problem: RankedProblem) -> list[SilenceRow]:
    """Those that hold its latest alert."""
    latest = site.stores.alerts.by_id([problem.summary.latest_alert_id]).values()
    silences = site.stores.silences.all(site.now).values()
    return [silence_row(silence) for silence in silences for alert in latest if silence.covers(alert, site.now)]
