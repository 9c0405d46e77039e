"""Spares people a message for each run where many pass a limit. Such an alert is `info`, which tells no channel."""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from loopwatch_alerts.model.alert import Alert
from loopwatch_alerts.model.normals import WEEK
from loopwatch_alerts.rules.rule import Finding, PassedLimit
from loopwatch_alerts.store.alerts import ToldAlert
from loopwatch_alerts.store.stores import Stores

Found = tuple[Finding, Alert | None, Alert]  # a finding, with its alert as it was and as it is now
MAX_TOLD = 3  # alerts in a week, of one problem and version
STANDS_OUT = 3  # times the costliest of those
UNTIL_LEARNED = "Until this service's own limit is learned from 20 runs, others like this one tell no channel."
UNTIL_ACCEPTED = (
    "This service keeps passing its limit, so others like this one tell no channel. If such runs are normal, choose "
    "Learn anew on the Status page."
)


def with_routine_quiet(found: Iterable[Found], stores: Stores, now: float) -> Iterator[Found]:
    every = list(found)
    services = {alert.service for finding, known, alert in every if _may_be_quiet(finding, known)}
    told = stores.alerts.told_of_limits(now - WEEK, services, MAX_TOLD) if services else []
    statuses = stores.problems.statuses({each.problem_id for each in told}) if told else {}
    # A problem that comes back after it was resolved is news again.
    resolved_at = {key: status.resolution.at for key, status in statuses.items() if status.resolution}
    told = [each for each in told if each.created > resolved_at.get(each.problem_id, 0)]
    for finding, known, alert in every:
        live = known if known and not known.imported else None
        if finding.limit and live and live.severity != "info":
            notice = next((each for each in (UNTIL_LEARNED, UNTIL_ACCEPTED) if each in live.advice), "")
            alert = replace(alert, advice=f"{alert.advice} {notice}".strip())
        elif finding.limit and live and live.state != "open" and alert.cost_usd == live.cost_usd:
            alert = replace(alert, severity="info", advice=live.advice)  # a run that is over is no news later
        elif finding.limit and _may_be_quiet(finding, known):
            left = _messages_left(alert, finding.limit, told)
            if left <= 1:
                notice = UNTIL_ACCEPTED if finding.limit.is_learned else UNTIL_LEARNED
                alert = replace(alert, advice=f"{alert.advice} {notice}", severity=alert.severity if left else "info")
            if left:
                told.append(ToldAlert(*_place(alert), alert.problem_id, alert.version, now, alert.cost_usd))
        yield finding, known, alert


def _may_be_quiet(finding: Finding, known: Alert | None) -> bool:
    limit = finding.limit
    is_untold = known is None or known.imported or known.severity == "info"
    return is_untold and not finding.is_imported and limit is not None and (limit.is_routine or limit.is_told_few_times)


def _messages_left(alert: Alert, limit: PassedLimit, told: list[ToldAlert]) -> int:
    if limit.is_routine:
        return int(all(each[:3] != _place(alert) for each in told))
    alike = [
        each.cost_usd or 0 for each in told if (each.problem_id, each.version) == (alert.problem_id, alert.version)
    ]
    if alike and (alert.cost_usd or 0) > STANDS_OUT * max(alike):
        return MAX_TOLD
    return max(MAX_TOLD - len(alike), 0)


def _place(alert: Alert) -> tuple[str, str, str]:
    return alert.service, alert.environment, alert.rule
