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
        followed_up = {each.alert.id for each in due if each.alert and (each.kind != "alert" or each.is_move)}
        for delivery in stores.deliveries.of_alerts(followed_up):
            if delivery.alert and delivery.kind != "retraction":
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
        is_old_news = delivery.is_move and self._is_told_by_another(delivery, alert)
        if self._audience == "programs":
            return is_old_news
        if is_old_news and self._audience == "people" and not delivery.is_regression:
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

    def _is_told_by_another(self, move: Delivery, alert: Alert) -> bool:
        """Not so where the alert has only now come to this channel, or was silenced or handled in its last problem."""
        own = self._own(self._earlier.get(alert.id, []))
        reports = move.alert.reports if move.alert else 0
        earlier = (each for each in own if each.kind == "alert" and each.alert and each.alert.reports < reports)
        return any(each.state in ("sent", "pending", "failed") for each in earlier)

    def _first_is_waiting(self, alert: Alert) -> bool:
        own = self._own(self._earlier.get(alert.id, []))
        return any(each.kind == "alert" and not each.is_move and each.state in UNSENT for each in own)

    def _own(self, deliveries: list[Delivery]) -> list[Delivery]:
        return [delivery for delivery in deliveries if delivery.channel == self._channel]
