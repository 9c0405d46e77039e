"""Puts a message together from its deliveries and what the store knows about their alerts."""

from loopwatch_alerts.notify.channels.channel import Audience, Notification
from loopwatch_alerts.notify.refusals import message_id_of
from loopwatch_alerts.store.deliveries import Delivery
from loopwatch_alerts.store.stores import Stores


def compose(
    deliveries: list[Delivery], more_to_come: int, audience: Audience, stores: Stores, base_url: str
) -> Notification:
    first = deliveries[0]
    alerts = list({delivery.alert.id: delivery.alert for delivery in deliveries if delivery.alert}.values())
    problems = set() if audience == "programs" else {alert.problem_id for alert in alerts}
    is_summary = audience == "people" and first.silence_id
    return Notification(
        first.message_id or message_id_of(deliveries),
        "summary" if is_summary else first.kind,
        base_url,
        alerts,
        list({(spot.service, spot.kind): spot for delivery in deliveries if (spot := delivery.blind_spot)}.values()),
        more_to_come=more_to_come,
        stops=stores.orders.stops_of(alerts),
        regressions=frozenset(
            delivery.alert.id for delivery in deliveries if delivery.alert and delivery.is_regression
        ),
        statuses=stores.problems.statuses(problems),
        sizes=stores.problems.sizes(problems),
        silence=stores.silences.get(first.silence_id) if is_summary else None,
        resolves=first.resolves,
    )
