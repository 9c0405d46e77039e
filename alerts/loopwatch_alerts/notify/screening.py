"""Which deliveries are still worth sending when their turn comes."""

from collections.abc import Sequence

from loopwatch_alerts.model.alert import Alert
from loopwatch_alerts.notify.channels.channel import Audience
from loopwatch_alerts.store.deliveries import UNSENT, Delivery
from loopwatch_alerts.store.stores import Stores


class Screening:
    """Reads all that it needs for one message's deliveries at once."""

    def __init__(self, channel: str, audience: Audience, stores: Stores, owed: Sequence[Delivery]) -> None:
        self._channel, self._audience = channel, audience
        self._firsts: dict[str, list[Delivery]] = {}  # of alerts that are owed a follow-up
        for each in stores.deliveries.of_alerts({e.alert.id for e in owed if e.alert and e.kind != "alert"}):
            if each.alert and each.kind != "retraction" and not each.is_move:
                self._firsts.setdefault(each.alert.id, []).append(each)
        alerts = [] if audience == "programs" else [each.alert for each in owed if each.alert]
        self._acknowledged = stores.acknowledgements.some(alert.id for alert in alerts)
        self._statuses = stores.problems.statuses(alert.problem_id for alert in alerts)
        self._sizes = stores.problems.sizes(key for key, status in self._statuses.items() if status.acknowledgement)

    def is_moot(self, delivery: Delivery, alert: Alert) -> bool:
        if (alert.state == "retracted") != (delivery.kind == "retraction"):
            return True
        if delivery.kind == "retraction":
            return self._audience == "pager" or not self._was_told(alert)
        if delivery.kind == "tenfold" and self._first_is_waiting(alert):
            return True  # it will carry the news itself
        if self._audience == "programs":
            return delivery.is_move
        if delivery.is_move and self._audience == "people" and not delivery.is_regression:
            return True
        return not delivery.silence_id and self._is_handled(delivery, alert)

    def _is_handled(self, delivery: Delivery, alert: Alert) -> bool:
        status = self._statuses[alert.problem_id]
        if status.acknowledgement and not status.needs_someone(self._sizes[alert.problem_id]):
            return True
        was_fixed = status.state == "resolved" or status.regression is not None
        is_from_before_the_fix = was_fixed and not status.began_after_resolution(alert)
        if delivery.kind == "tenfold":  # people hear of a run that burns on, but a resolved problem has no incident
            return status.state == "resolved" and self._audience == "pager"
        return is_from_before_the_fix or alert.id in self._acknowledged

    def _was_told(self, alert: Alert) -> bool:
        """A channel that was never owed the alert may have had another name then."""
        firsts = self._firsts.get(alert.id, [])
        return any(each.state == "sent" for each in self._own(firsts) or firsts)

    def _first_is_waiting(self, alert: Alert) -> bool:
        own = self._own(self._firsts.get(alert.id, []))
        return any(each.kind == "alert" and each.state in UNSENT for each in own)

    def _own(self, deliveries: list[Delivery]) -> list[Delivery]:
        return [each for each in deliveries if each.channel == self._channel]
