"""Channels and their deliveries. A channel's address is a secret, so it is never returned."""

from msgspec import Struct

from loopwatch_alerts.model.notification import Kind
from loopwatch_alerts.notify.sender import ChannelSender
from loopwatch_alerts.store.deliveries import Delivery, State
from loopwatch_alerts.store.stores import ChannelHealth
from loopwatch_collector.runs.summary import timestamp
from loopwatch_dashboards.queries.errors import NotFound
from loopwatch_dashboards.queries.scope import PAGE_SIZE
from loopwatch_dashboards.site import Site

MAX_UNDELIVERED = 10


class DeliveryRow(Struct, frozen=True):
    """One notification to one channel, and whether it was sent."""

    channel: str
    kind: Kind
    state: State
    attempts: int
    error: str
    alert_id: str | None
    service: str | None
    about: str | None
    updated_at: str | None
    next_attempt_at: str | None


class ChannelRow(Struct, frozen=True):
    """A channel's health and delivery counts."""

    name: str
    type: str
    sent: int
    pending: int
    failed: int
    held: int
    is_failing: bool
    is_known_from_test: bool
    paused_until: str | None
    last_success_at: str | None
    last_error: str | None
    last_error_at: str | None
    buttons_error: str | None  # why a Slack app's buttons don't work
    undelivered: list[DeliveryRow]


class UndeliveredPage(Struct, frozen=True):
    channel: str
    undelivered: list[DeliveryRow]
    page: int
    more: bool


class Outage(Struct, frozen=True):
    """The channels that are failing, and whether that is all of them."""

    failing: list[str]
    is_total: bool


def delivery_row(delivery: Delivery) -> DeliveryRow:
    alert, spot = delivery.alert, delivery.blind_spot
    return DeliveryRow(
        channel=delivery.channel,
        kind=delivery.kind,
        state=delivery.state,
        attempts=delivery.attempts,
        error=delivery.error,
        alert_id=alert.id if alert else None,
        service=about.service if (about := alert or spot) else None,
        about=alert.summary if alert else spot.problem if spot else "Resolve an incident",
        updated_at=timestamp(delivery.updated),
        next_attempt_at=timestamp(delivery.next_attempt) if delivery.state == "pending" else None,
    )


def has_channels(site: Site) -> bool:
    return bool(site.alerting.senders)


def find_sender(site: Site, name: str) -> ChannelSender:
    senders = site.alerting.senders
    if name not in senders:
        raise NotFound(f"There is no such channel; this server has: {', '.join(senders) or 'none'}")
    return senders[name]


def outage_of(site: Site) -> Outage:
    names, health = list(site.alerting.senders), site.stores.channel_health.all()
    failing = [name for name in names if health.get(name, ChannelHealth()).is_failing]
    return Outage(failing, bool(failing) and failing == names)


def page_of_undelivered(site: Site, name: str, page: int) -> UndeliveredPage:
    channel, offset = find_sender(site, name).name, (page - 1) * PAGE_SIZE
    undelivered = site.stores.deliveries.in_state(channel, "failed", "pending", limit=PAGE_SIZE + 1, offset=offset)
    return UndeliveredPage(
        channel, [delivery_row(delivery) for delivery in undelivered[:PAGE_SIZE]], page, len(undelivered) > PAGE_SIZE
    )


def channel_rows(site: Site) -> list[ChannelRow]:
    counts, health = site.stores.deliveries.counts(), site.stores.channel_health.all()
    rows, socket_errors = [], site.stores.socket_errors.all()
    for name, sender in site.alerting.senders.items():
        known = health.get(name, ChannelHealth())
        undelivered = site.stores.deliveries.in_state(name, "failed", "pending", limit=MAX_UNDELIVERED)
        rows.append(
            ChannelRow(
                name=name,
                type=sender.settings.type,
                sent=counts.get((name, "sent"), 0),
                pending=counts.get((name, "pending"), 0),
                failed=counts.get((name, "failed"), 0),
                held=counts.get((name, "held"), 0),
                is_failing=known.is_failing,
                is_known_from_test=known.by_test,
                paused_until=timestamp(known.paused_until) if known.paused_until > site.now else None,
                last_success_at=timestamp(known.last_success),
                last_error=known.last_error or None,
                last_error_at=timestamp(known.last_error_at),
                buttons_error=(sender.threads and socket_errors.get(name)) or None,
                undelivered=[delivery_row(delivery) for delivery in undelivered],
            )
        )
    return rows
