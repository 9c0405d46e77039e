"""Stores alerts together with their deliveries, so that a crash loses no message."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from msgspec.structs import replace

from loopwatch_alerts.model.alert import Alert, stable_id
from loopwatch_alerts.model.notification import Kind
from loopwatch_alerts.model.problems import HistoryEvent
from loopwatch_alerts.notify.handover import handed_over
from loopwatch_alerts.notify.refused import requeued
from loopwatch_alerts.notify.routes import Route
from loopwatch_alerts.store.deliveries import Delivery, group_of
from loopwatch_alerts.store.stores import Stores
from loopwatch_collector.runs.blind_spots import BlindSpot

Change = tuple[Alert | None, Alert]  # as it was, and as it is now
TENFOLD = 10


class Outbox:
    """Turns changes of alerts into stored deliveries, one for each channel that the routes name."""

    def __init__(
        self, stores: Stores, channels: Sequence[str], routes: Sequence[Route], require_lease: Callable[[], None]
    ) -> None:
        self._stores, self._channels, self._routes = stores, list(channels), routes
        self._require_lease = require_lease
        self._handed_over_for: object = None
        self.on_news: Callable[[str], None] = lambda channel: None
        self.on_retry: Callable[[str], None] = lambda channel: None
        # Called once a person's resolution is stored, with the problem's latest alert.
        self.on_resolved: Callable[[Alert, HistoryEvent], None] = lambda latest, resolution: None

    def reroute(self, channels: Sequence[str], routes: Sequence[Route]) -> None:
        self._channels, self._routes = list(channels), routes

    def channels_for(self, service: str, environment: str, rule: str, severity: str) -> Sequence[str]:
        """The first route that matches decides. An alert that matches none goes everywhere, and is never lost."""
        if severity == "info":
            return ()
        taking = (route.channels for route in self._routes if route.takes(service, environment, rule, severity))
        return next(taking, self._channels)

    def _channels_of(self, alert: Alert) -> Sequence[str]:
        """A route that names a rule also gets the alerts which that rule's findings have joined."""
        where = alert.service, alert.environment
        channels = list(self.channels_for(*where, alert.rule, alert.severity))
        for part in (part for part in alert.joined if part.severity != "info" and part.rule != alert.rule):
            route = next((route for route in self._routes if route.takes(*where, part.rule, part.severity)), None)
            channels += route.channels if route and not route.takes(*where, alert.rule, part.severity) else ()
        return list(dict.fromkeys(channels))

    def record(self, changes: Sequence[Change], now: float) -> list[Alert]:
        """Returns the alerts as stored."""
        alerts: list[Alert] = []
        deliveries: list[Delivery] = []
        regressions = self._stores.problems.regressions(changes)
        regressed = {alert.id for alert in regressions.values()}
        for before, alert in changes:
            if alert.imported:
                alerts.append(alert)
                continue
            kind = _news(before, alert)
            if kind in ("alert", "tenfold") or alert.reported_cost is None:
                alert = replace(alert, reported_cost=alert.cost_usd)
            has_moved = before is not None and (
                before.problem_id != alert.problem_id or not {*self._channels_of(alert)} <= {*self._channels_of(before)}
            )
            is_move = has_moved and kind != "alert" and alert.state != "retracted"
            if kind or is_move:
                alert = replace(alert, reports=alert.reports + 1)
            if kind:
                deliveries += self._deliveries(alert, kind, now, kind == "alert" and alert.id in regressed)
            if is_move:
                deliveries += self._deliveries(alert, "alert", now, alert.id in regressed, is_move=True)
            alerts.append(alert)
        # Deliveries go first: a crash between the two writes then repeats work, and loses none.
        channels = self._enqueue(deliveries)
        self._stores.problems.record(changes, regressions, now)
        self._stores.alerts.write(alerts)
        self._announce(channels)
        return alerts

    def notify_blind_spots(
        self, spots: Sequence[BlindSpot], back: Mapping[tuple[str, str, str], int], now: float
    ) -> None:
        """Queues one notice for each blind spot, ever. Those in `back` had gone and have returned, so they get another.

        `back` is keyed by service, kind and model, and its times tell one return from the next.
        """
        deliveries = [
            Delivery(
                id=stable_id(*key, channel, back[key]) if key in back else stable_id(*key, channel),
                channel=channel,
                kind="blind_spot",
                group="blind_spot",
                blind_spot=spot,
                created=now,
                updated=now,
            )
            for spot in spots
            for key in [(spot.service, spot.kind, model) for model in spot.models[:20] or ("",)]
            for channel in self.channels_for(spot.service, spot.environment, "blind_spot", "warning")
        ]
        self._announce(self._enqueue(deliveries))

    def retry(self, channel: str, is_for_people: bool, now: float) -> int:
        """Makes the channel's failed deliveries due at once, and ends its Retry-After pause. Returns their count."""
        if (health := self._stores.channel_health.get(channel)) and health.paused_until:
            self._stores.channel_health.put(channel, replace(health, paused_until=0.0), now)
        stuck = [
            delivery for delivery in self._stores.deliveries.in_state(channel, "failed", "pending") if delivery.attempts
        ]
        self._stores.deliveries.write(requeued(stuck, self._stores.deliveries, is_for_people, now))
        self.on_retry(channel)
        return len(stuck)

    def hand_over(self, now: float) -> None:
        """Reroutes the unsent deliveries of removed channels. It looks only when the settings have changed."""
        settings = self._channels, self._routes
        if settings != self._handed_over_for:
            for changed in handed_over(self._stores.deliveries, self._channels, self._route_again, now):
                self._require_lease()
                self._stores.deliveries.write(changed)
                self._announce({delivery.channel for delivery in changed if delivery.state == "pending"})
            self._handed_over_for = settings

    def _route_again(self, delivery: Delivery) -> Sequence[str]:
        if alert := delivery.alert:
            return self._channels_of(alert)
        spot = delivery.blind_spot
        return self.channels_for(spot.service, spot.environment, "blind_spot", "warning") if spot else ()

    def _deliveries(
        self, alert: Alert, kind: Kind, now: float, is_regression: bool, is_move: bool = False
    ) -> Iterator[Delivery]:
        for channel in self._channels_of(alert):
            yield Delivery(
                id=stable_id(alert.id, channel, kind, alert.reports),
                channel=channel,
                kind=kind,
                group=group_of(kind, alert.problem_id),
                alert=alert,
                created=now,
                updated=now,
                is_regression=is_regression,
                is_move=is_move,
            )

    def _enqueue(self, deliveries: list[Delivery]) -> set[str]:
        known = {delivery.id for delivery in self._stores.deliveries.by_id(delivery.id for delivery in deliveries)}
        self._require_lease()  # or this could make pending again what the next leader has sent
        self._stores.deliveries.write([delivery for delivery in deliveries if delivery.id not in known])
        return {delivery.channel for delivery in deliveries}

    def _announce(self, channels: set[str]) -> None:
        for channel in channels:
            self.on_news(channel)


def _news(before: Alert | None, alert: Alert) -> Kind | None:
    """The kind of message that this change calls for, if any."""
    if alert.state == "retracted":
        return "retraction" if before and before.state != "retracted" and not alert.merged else None
    if before is None or before.state == "retracted":
        return "alert"
    if alert.cost_usd and before.reported_cost and alert.cost_usd >= TENFOLD * before.reported_cost:
        return "tenfold"
    return None
