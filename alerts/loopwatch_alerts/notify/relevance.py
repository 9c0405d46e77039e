"""Decides whether a delivery is still worth sending when it is due."""

from collections.abc import Sequence

from loopwatch_alerts.model.alert import Alert
from loopwatch_alerts.notify.channels.channel import Audience
from loopwatch_alerts.store.deliveries import UNSENT, Delivery
from loopwatch_alerts.store.stores import Stores


class RelevanceCheck:
    """Checks the deliveries of one message, for which it reads the store once."""

    def __init__(self, channel: str, audience: Audience, stores: Stores, due: Sequence[Delivery]) -> None:
        self._channel, self._audience = channel, audience
        self._earlier: dict[str, list[Delivery]] = {}  # by alert id, where a follow-up is due
        followed_up = {delivery.alert.id for delivery in due if delivery.alert and delivery.kind != "alert"}
        for delivery in stores.deliveries.of_alerts(followed_up):
            if delivery.alert and delivery.kind != "retraction" and not delivery.is_move:
                self._earlier.setdefault(delivery.alert.id, []).append(delivery)
        alerts = [] if audience == "programs" else [delivery.alert for delivery in due if delivery.alert]
        self._acknowledged = stores.acknowledgements.some(alert.id for alert in alerts)
        self._statuses = stores.problems.statuses(alert.problem_id for alert in alerts)
        self._sizes = stores.problems.sizes(key for key, status in self._statuses.items() if status.acknowledgement)

    def is_obsolete(self, delivery: Delivery, alert: Alert) -> bool:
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
        """If this channel has no delivery of the alert, it may have had another name, so any channel counts."""
        earlier = self._earlier.get(alert.id, [])
        return any(delivery.state == "sent" for delivery in self._own(earlier) or earlier)

    def _first_is_waiting(self, alert: Alert) -> bool:
        own = self._own(self._earlier.get(alert.id, []))
        return any(delivery.kind == "alert" and delivery.state in UNSENT for delivery in own)

    def _own(self, deliveries: list[Delivery]) -> list[Delivery]:
        return [delivery for delivery in deliveries if delivery.channel == self._channel]
