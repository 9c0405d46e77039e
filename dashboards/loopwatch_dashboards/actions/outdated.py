"""Refuses an action from an old page or message, where it would overwrite what has happened since."""

from collections.abc import Iterable

from loopwatch_alerts.model.problems import Action, HistoryEvent
from loopwatch_dashboards.queries.errors import Outdated

_HAPPENED: dict[Action, str] = {
    "acknowledged": "{by} acknowledged it",
    "unacknowledged": "{by} undid its acknowledgement",
    "resolved": "{by} resolved it",
    "reopened": "{by} reopened it",
    "regressed": "it came back{in_version}",
    "regression_withdrawn": "the alert that brought it back was disproved",
    "cleared": "new settings cleared it",
}


def require_current(action: Action, unseen: Iterable[HistoryEvent], about: str) -> None:
    """`unseen` are the events that the person's view did not show, oldest first."""
    harmless = ("noted", "acknowledged") if action == "resolved" else ("noted",)
    if changes := [event for event in unseen if event.action not in harmless]:
        last = changes[-1]
        what = _HAPPENED[last.action].format(by=last.by or "someone", in_version=last.version and f" in {last.version}")
        raise Outdated(f"This {about} has changed since you saw it: {what}. Nothing was done.")
