"""The incidents that a pager was told to open. Each gets a resolve once its problem is over.

They are compared with the stored problems, so no crash, erasure or other server can make a resolve go missing.
"""

from collections.abc import Sequence

from loopwatch_alerts.model.alert import Alert, stable_id
from loopwatch_alerts.store.deliveries import Delivery, Save, group_of
from loopwatch_alerts.store.stores import Stores, Trigger

MAX_WAIT_FOR_ALERT = 600  # seconds; a delivery is stored before its alert, and a crash can come between


class OpenIncidents:
    """The open incidents of one pager."""

    def __init__(self, channel: str, scope: str, stores: Stores, save: Save) -> None:
        self._channel, self._scope, self._stores, self._save = channel, scope, stores, save
        self.due_resolves: set[str] = set()  # the ids of the resolves that are right to send now
        self.open_groups: set[str] = set()  # their news can wait for a digest, since someone has been paged

    def record_triggers(self, alerts: Sequence[Alert], now: float) -> None:
        """Call it before sending, since a request that gets no answer may still open an incident."""
        if triggers := {alert.problem_id: Trigger(alert.id, alert.reports, now) for alert in alerts}:
            self._stores.incidents.put(self._scope, self._read() | triggers, now)

    def refresh(self, now: float) -> None:
        """Queues a resolve for each incident whose problem is over, and forgets those whose resolve was sent."""
        triggers = self._read()
        resolves = {
            stable_id("resolve", self._channel, problem_id, triggers[problem_id].at): problem_id
            for problem_id in self._over(triggers, now)
        }
        states = {delivery.id: delivery.state for delivery in self._stores.deliveries.by_id(resolves)}
        self._save(
            [
                Delivery(
                    id=key, channel=self._channel, kind="resolve", group=key, resolves=problem, created=now, updated=now
                )
                for key, problem in resolves.items()
                if states.get(key, "cancelled") == "cancelled"
            ]
        )
        if closed := {problem for key, problem in resolves.items() if states.get(key) == "sent"}:
            self._stores.incidents.put(self._scope, {k: v for k, v in triggers.items() if k not in closed}, now)
        self.due_resolves = set(resolves)
        still_open = triggers.keys() - resolves.values()
        self.open_groups = {group_of("alert", problem_id) for problem_id in still_open}
        self.open_groups |= {group_of("tenfold", problem_id) for problem_id in still_open}

    def _read(self) -> dict[str, Trigger]:
        return self._stores.incidents.get(self._scope) or {}

    def _over(self, triggers: dict[str, Trigger], now: float) -> list[str]:
        alerts = self._stores.alerts.by_id(trigger.alert_id for trigger in triggers.values())
        statuses, sizes = self._stores.problems.statuses(triggers), self._stores.problems.sizes(triggers)
        over = []
        for problem_id, trigger in triggers.items():
            status, alert = statuses[problem_id], alerts.get(trigger.alert_id)
            is_stored = alert is not None and alert.reports >= trigger.reports
            # A problem that has already come back needs a new incident, which pages again.
            is_outdated = status.regression and status.resolution and trigger.at <= status.resolution.at
            has_ended = status.state == "resolved" or is_outdated or not sizes[problem_id].live.alert_count
            if has_ended and (is_stored or abs(now - trigger.at) > MAX_WAIT_FOR_ALERT):
                over.append(problem_id)
        return over
