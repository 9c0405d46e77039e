"""Sends what one channel is owed. Each channel has its own, so a dead one delays no other."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from loopwatch_alerts.alert import Alert, stable_id
from loopwatch_alerts.channels.channel import Channel, DeliveryError, Excerpt, Message
from loopwatch_alerts.channels.settings import ChannelSettings
from loopwatch_alerts.metrics import Metrics
from loopwatch_alerts.store.deliveries import Delivery, Kind, State
from loopwatch_alerts.store.stores import ChannelHealth, Stores
from loopwatch_collector.store.database import chunks

logger = logging.getLogger("loopwatch")
BATCH = 100  # alerts in one webhook request
LONGEST_BACKOFF = 300
GIVE_UP_AFTER = 3 * 86_400  # a weekend's outage is outlasted
POLL = 10  # seconds; another process may have ended a silence or asked for a retry


class Courier:
    def __init__(
        self,
        name: str,
        channel: Channel,
        settings: ChannelSettings,
        stores: Stores,
        metrics: Metrics,
        base_url: str,
        excerpt_of: Callable[[Alert], Excerpt | None],
        clock: Callable[[], float],
    ) -> None:
        self.name, self.settings = name, settings
        self._channel, self._stores, self._metrics = channel, stores, metrics
        self._base_url, self._excerpt_of, self._clock = base_url, excerpt_of, clock
        self._health = stores.channel_health.get(name) or ChannelHealth()
        self._free_at = self._health.paused_until
        self._look_at = 0.0
        self._unsaved: list[Delivery] = []

    def wake(self) -> None:
        self._look_at = 0.0

    def run(self) -> None:
        """Sends all that is due. It costs nothing when there is nothing to do, so call it often."""
        while self._clock() >= max(self._look_at, self._free_at):
            self._look_at = self._clock() + POLL
            try:
                self._save([])
                for deliveries, more in self._due(self._sendable()):
                    if not self._send(deliveries, more) or self._channel.spacing:
                        self._look_at = 0.0
                        self._free_at = max(self._free_at, self._clock() + (self._channel.spacing or 0.2))
                        return
            except BaseException:
                self._look_at = min(self._look_at, self._clock() + 1)
                raise

    def test(self) -> str | None:
        """Sends a test message, and returns what went wrong."""
        try:
            self._channel.send(Message(f"msg_{stable_id(self.name, self._clock())}", "test", self._base_url))
        except DeliveryError as error:
            return str(error)
        return None

    def _save(self, deliveries: list[Delivery]) -> None:
        """While the store is down nothing more is sent, or every pass would send the same again."""
        self._unsaved += deliveries
        self._stores.deliveries.write(self._unsaved)
        self._unsaved = []

    def _sendable(self) -> list[Delivery]:
        """What is owed and not silenced, with each alert as it is now."""
        owed = self._stores.deliveries.in_state(self.name, "pending", "held")
        if not owed:
            return []
        now = self._clock()
        current = self._stores.alerts.by_id({each.alert.id for each in owed if each.alert})
        silences = self._stores.silences.all(now).values()
        follow_ups = {each.alert.id for each in owed if each.alert and each.kind != "alert"}
        acknowledged = self._stores.acknowledgements.some(follow_ups)
        earlier = self._stores.deliveries.of_alerts(follow_ups)
        told = {each.alert.id for each in earlier if each.alert and each.channel == self.name and each.state == "sent"}
        sendable, settled = [], []
        for each in owed:
            alert = each.alert and current.get(each.alert.id, each.alert)
            if alert and each.alert and alert.reports < each.alert.reports:
                alert = each.alert  # its own write is still on its way
            about = alert or each.blind_spot
            state: State = "pending"
            if alert and _is_moot(each.kind, alert, alert.id in told, alert.id in acknowledged):
                state = "cancelled"
            elif about and any(silence.covers(about, now) for silence in silences):
                state = "held" if alert is None or alert.state == "open" else "silenced"
            elif each.state == "held" and alert and alert.state != "open":
                state = "silenced"
            if state == "pending":
                sendable.append(replace(each, alert=alert))
            elif state != each.state:
                settled.append(replace(each, state=state, updated=now))
        self._save(settled)
        return sendable

    def _due(self, owed: list[Delivery]) -> Iterator[tuple[list[Delivery], int]]:
        """The deliveries of each message to send now, and how many of its group are left for a digest."""
        now, interval = self._clock(), self.settings.digest_every
        retries: dict[str, list[Delivery]] = defaultdict(list)
        groups: dict[str, list[Delivery]] = defaultdict(list)
        for each in owed:
            if each.message_id:
                retries[each.message_id].append(each)
            else:
                groups[each.group if self._channel.for_people else each.kind].append(each)
        if self._channel.for_people and groups:
            last_sent = self._stores.deliveries.last_sent(self.name, owed[0].created - interval)
            retrying = {deliveries[0].group for deliveries in retries.values()}
            for group, waiting in groups.items():
                quiet_from = last_sent.get(group, float("-inf")) + interval
                if group in retrying or not self._is_time(quiet_from, now):
                    continue
                is_first = waiting[0].created >= quiet_from and waiting[0].kind == "alert"
                yield (waiting[:1], len(waiting) - 1) if is_first else (waiting, 0)
        else:
            yield from ((batch, 0) for waiting in groups.values() for batch in chunks(waiting, BATCH))
        # Retries go last, so that one message that a channel chokes on holds up nothing new.
        for deliveries in sorted(retries.values(), key=lambda each: each[0].next_attempt):
            if self._is_time(deliveries[0].next_attempt, now):
                yield deliveries, 0

    def _is_time(self, due: float, now: float) -> bool:
        if due > now:
            self._look_at = min(self._look_at, due)
        return due <= now

    def _send(self, deliveries: list[Delivery], more_to_come: int) -> bool:
        first = deliveries[0]
        message_id = first.message_id or f"msg_{stable_id(*sorted(each.id for each in deliveries))}"
        alerts = list({each.alert.id: each.alert for each in deliveries if each.alert}.values())
        spots = list({(spot.service, spot.kind): spot for each in deliveries if (spot := each.blind_spot)}.values())
        quoted = alerts if self.settings.include_content and (len(alerts) == 1 or not self._channel.for_people) else []
        excerpts = {alert.id: excerpt for alert in quoted if (excerpt := self._excerpt_of(alert))}
        try:
            self._channel.send(Message(message_id, first.kind, self._base_url, alerts, spots, excerpts, more_to_come))
        except DeliveryError as error:
            self._failed(deliveries, message_id, error)
            return False
        except Exception as error:
            # Only the type: a library's own message may quote the address.
            self._failed(deliveries, message_id, DeliveryError(f"could not be sent ({type(error).__name__})"))
            return False
        now = self._clock()
        self._save([replace(e, state="sent", updated=now, attempts=e.attempts + 1, error="") for e in deliveries])
        self._metrics.delivered(self.name, len(deliveries))
        self._note(replace(self._health, last_success=now))
        return True

    def _failed(self, deliveries: list[Delivery], message_id: str, error: DeliveryError) -> None:
        now, attempts = self._clock(), deliveries[0].attempts + 1
        final = error.permanent or now - deliveries[0].created > GIVE_UP_AFTER
        pause = 0 if final else error.retry_after or 0
        next_attempt = now + max(pause, min(2 ** min(attempts - 1, 20), LONGEST_BACKOFF))
        self._free_at = now + pause
        logger.warning("Channel %s: %s; %s", self.name, error, "giving up" if final else "will retry")
        self._metrics.delivery_failed(self.name)
        state: State = "failed" if final else "pending"
        outcome = {"attempts": attempts, "next_attempt": next_attempt, "message_id": message_id, "error": str(error)}
        self._save([replace(each, state=state, updated=now, **outcome) for each in deliveries])
        self._note(replace(self._health, last_error=str(error), last_error_at=now, paused_until=now + pause))

    def _note(self, health: ChannelHealth) -> None:
        self._health = health
        self._stores.channel_health.put(self.name, health, self._clock())


def _is_moot(kind: Kind, alert: Alert, was_told: bool, is_acknowledged: bool) -> bool:
    if (alert.state == "retracted") != (kind == "retraction"):
        return True
    # A follow-up needs a first message. While that waits, it will carry the news itself.
    return (kind != "alert" and not was_told) or (kind == "tenfold" and is_acknowledged)
