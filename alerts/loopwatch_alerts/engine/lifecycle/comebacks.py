"""Brings back a problem that was cleared by a change of settings, as soon as those settings find it."""

from collections.abc import Sequence

from msgspec.structs import replace

from loopwatch_alerts.model.alert import Alert
from loopwatch_alerts.notify.outbox import Change
from loopwatch_alerts.store.problems import ProblemStore


def with_comebacks(changes: Sequence[Change], problems: ProblemStore, now: float) -> list[Change]:
    """A fix can't help a run that began before it, but new settings judge that run too. So its alert counts as new."""
    statuses = problems.statuses(alert.problem_id for before, alert in changes if _is_newly_found(before, alert))

    def revived(before: Alert | None, alert: Alert) -> Change:
        status = statuses[alert.problem_id] if _is_newly_found(before, alert) else None
        if not (status and status.clearing) or status.began_after_resolution(alert):
            return before, alert
        # A second later at least, in case the clock has stepped back.
        alert = replace(alert, began=max(now, status.clearing.at + 1))
        return None if before and before.problem_id == alert.problem_id else before, alert

    return [revived(*change) for change in changes]


def _is_newly_found(before: Alert | None, alert: Alert) -> bool:
    if alert.state == "retracted" or alert.imported:
        return False
    if before is None or before.state == "retracted":
        return True
    # An alert that only ends keeps its count, also where the settings that found it are back.
    return (before.problem_id, before.policy, before.count) != (alert.problem_id, alert.policy, alert.count)
