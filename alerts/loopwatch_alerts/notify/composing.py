"""Puts a message together from its deliveries and what the store knows about their alerts."""

from loopwatch_alerts.notify.channels.channel import Audience, Message
from loopwatch_alerts.notify.refusals import message_id_of
from loopwatch_alerts.store.deliveries import Delivery
from loopwatch_alerts.store.stores import Stores


def compose(owed: list[Delivery], more_to_come: int, audience: Audience, stores: Stores, base_url: str) -> Message:
    first = owed[0]
    alerts = list({each.alert.id: each.alert for each in owed if each.alert}.values())
    problems = set() if audience == "programs" else {alert.problem_id for alert in alerts}
    is_summary = audience == "people" and first.silence_id
    return Message(
        first.message_id or message_id_of(owed),
        "summary" if is_summary else first.kind,
        base_url,
        alerts,
        list({(spot.service, spot.kind): spot for each in owed if (spot := each.blind_spot)}.values()),
        more_to_come=more_to_come,
        stops=stores.orders.stops_of(alerts),
        regressions=frozenset(each.alert.id for each in owed if each.alert and each.is_regression),
        statuses=stores.problems.statuses(problems),
        sizes=stores.problems.sizes(problems),
        silence=stores.silences.get(first.silence_id) if is_summary else None,
        resolves=first.resolves,
    )
