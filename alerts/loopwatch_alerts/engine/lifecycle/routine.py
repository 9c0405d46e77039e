"""Tells once a week of a limit that a service keeps passing. Its other alerts are `info`, which tells no channel."""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from loopwatch_alerts.model.alert import Alert
from loopwatch_alerts.model.normals import WEEK
from loopwatch_alerts.rules.rule import Finding
from loopwatch_alerts.store.alerts import AlertStore

Found = tuple[Finding, Alert | None, Alert]  # a finding, with its alert as it was and as it is now
UNTIL_LEARNED = "Until this service's own limit is learned from 20 runs, others like this one tell no channel."
UNTIL_ACCEPTED = (
    "Most of this service's runs now pass its limit, so others like this one tell no channel. If that is its new "
    "normal, choose Learn anew on the Status page."
)


def told_once(found: Iterable[Found], store: AlertStore, now: float) -> Iterator[Found]:
    told: set[tuple[str, str, str]] | None = None  # read only if a new alert needs it
    for finding, known, alert in found:
        if finding.limit and finding.limit.is_routine:
            if known:
                is_quiet = known.severity == "info"
            else:
                told = store.told_of_limits(now - WEEK) if told is None else told
                is_quiet = (key := (alert.service, alert.environment, alert.rule)) in told
                told.add(key)
            advice = f"{alert.advice} {UNTIL_ACCEPTED if finding.limit.is_learned else UNTIL_LEARNED}"
            alert = replace(alert, advice=advice, severity="info" if is_quiet else alert.severity)
        elif finding.limit and known and known.severity == "info" and known.state != "open":
            alert = replace(alert, severity="info")  # a run that is over is no news under a later limit
        yield finding, known, alert
