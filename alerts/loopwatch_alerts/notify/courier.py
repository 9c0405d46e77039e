"""Sends what one channel is owed. Each channel has its own, so a dead one delays no other."""

import dataclasses
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from loopwatch_alerts.metrics import Metrics
from loopwatch_alerts.model.alert import Alert, stable_id
from loopwatch_alerts.model.clock import Clock
from loopwatch_alerts.model.silences import Silence
from loopwatch_alerts.notify import refusals
from loopwatch_alerts.notify.channels.channel import Channel, DeliveryError, Excerpt, Message
from loopwatch_alerts.notify.channels.settings import ChannelSettings
from loopwatch_alerts.store.deliveries import Delivery, Kind
from loopwatch_alerts.store.stores import ChannelHealth, Stores
from loopwatch_collector.internal_errors import report_internal_error
from loopwatch_collector.store.database import chunks
from loopwatch_collector.store.errors import StoreError

logger = logging.getLogger("loopwatch")
BATCH = 100  # alerts in one webhook request
LONGEST_WAIT_BEHIND_RETRY = 3600
AT_ONCE = float("-inf")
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
        clock: Clock,
    ) -> None:
        self.name, self.settings = name, settings
        self._channel, self._stores, self._metrics = channel, stores, metrics
        self._base_url, self._excerpt_of, self._clock = base_url, excerpt_of, clock
        self._health = stores.channel_health.get(name) or ChannelHealth()
        pause = self._health.paused_until - max(clock.now(), self._health.last_error_at)
        self._free_at, self._look_at = clock.steady() + pause, AT_ONCE  # both in steady time
        self._refusals_read_at = AT_ONCE
        self._silence_ids: set[str] | None = None  # those in force when what is held was last read
        self._unsaved: list[Delivery] = []

    def wake(self) -> None:
        self._look_at = AT_ONCE

    def run(self) -> None:
        """Sends all that is due. It costs nothing when there is nothing to do, so call it often."""
        steady = self._clock.steady
        while steady() >= max(self._look_at, self._free_at):
            self._look_at = steady() + POLL
            try:
                self._save([])
                self._retry_refused()
                for deliveries, more in self._due(self._sendable()):
                    if not self._send(deliveries, more) or self._channel.spacing:
                        self.wake()
                        self._free_at = max(self._free_at, steady() + (self._channel.spacing or 0.2))
                        return
            except BaseException:
                self.wake()
                raise

    def test(self) -> str | None:
        """Sends a test message, and returns what went wrong."""
        error = self._attempt(Message(f"msg_{stable_id(self.name, self._clock.now())}", "test", self._base_url))
        return str(error) if error else None

    def _save(self, deliveries: list[Delivery]) -> None:
        """While the store is down nothing more is sent, or every pass would send the same again."""
        self._unsaved += deliveries
        self._stores.deliveries.write(self._unsaved)
        self._unsaved = []

    def _retry_refused(self) -> None:
        """Whatever made the channel refuse them may have been put right."""
        now, steady = self._clock.now(), self._clock.steady()
        if steady - self._refusals_read_at < 6 * POLL:
            return
        lately = now - refusals.RETRY_REFUSED_AFTER, now + refusals.RETRY_REFUSED_AFTER
        for refused in self._stores.deliveries.all_in_state(self.name, "failed", not_updated=lately):
            if self._channel.for_people:  # they get one digest, however the message was split
                refused = [replace(each, message_id="") for each in refused]
            self._save([replace(each, state="pending", updated=now, next_attempt=0.0) for each in refused])
        self._refusals_read_at = steady

    def _release_held(self, silences: list[Silence], now: float) -> None:
        """A long silence can hold a great many, so they are read only when the silences have changed."""
        ids = {silence.id for silence in silences}
        if ids != self._silence_ids:
            for held in self._stores.deliveries.all_in_state(self.name, "held"):
                free = (each for each in held if not _is_silenced(each, silences, now))
                self._save([replace(each, state="pending", updated=now) for each in free])
            self._silence_ids = ids

    def _sendable(self) -> list[Delivery]:
        """What is owed and not silenced, with each alert as it is now."""
        now = self._clock.now()
        silences = [silence for silence in self._stores.silences.all(now).values() if silence.is_in_force(now)]
        self._release_held(silences, now)
        owed = self._stores.deliveries.in_state(self.name, "pending")
        if not owed:
            return []
        current = self._stores.alerts.by_id({each.alert.id for each in owed if each.alert})
        follow_ups = {each.alert.id for each in owed if each.alert and each.kind != "alert"}
        acknowledged = self._stores.acknowledgements.some(follow_ups)
        earlier = self._stores.deliveries.of_alerts(follow_ups)
        told = {each.alert.id for each in earlier if each.alert and each.channel == self.name and each.state == "sent"}
        sendable, settled = [], []
        for each in owed:
            alert = each.alert and current.get(each.alert.id, each.alert)
            if alert and each.alert and alert.reports < each.alert.reports:
                alert = each.alert  # its own write is still on its way
            latest = replace(each, alert=alert)
            if alert and _is_moot(each.kind, alert, alert.id in told, alert.id in acknowledged):
                settled.append(replace(each, state="cancelled", updated=now))
            elif _is_silenced(latest, silences, now):
                settled.append(replace(latest, state="held", updated=now))
            else:
                sendable.append(latest)
        self._save(settled)
        return sendable

    def _due(self, owed: list[Delivery]) -> Iterator[tuple[list[Delivery], int]]:
        """The deliveries of each message to send now, and how many of its group are left for a digest."""
        now, interval = self._clock.now(), self.settings.digest_every
        retries: dict[str, list[Delivery]] = defaultdict(list)
        groups: dict[str, list[Delivery]] = defaultdict(list)
        for each in owed:
            if each.message_id:
                retries[each.message_id].append(each)
            else:
                groups[each.group if self._channel.for_people else each.kind].append(each)
        if self._channel.for_people and groups:
            last_sent = self._stores.deliveries.last_sent(self.name, min(owed[0].created, now) - interval, now)
            # A group waits for its retry, or an outage would pile up messages. But that one may never be taken.
            retrying = {e.group for e in owed if e.message_id and abs(now - e.created) < LONGEST_WAIT_BEHIND_RETRY}
            for group, waiting in groups.items():
                quiet_from = last_sent.get(group, float("-inf")) + interval
                if group in retrying or not self._is_time(quiet_from, now):
                    continue
                first = waiting[0]  # one that was held or refused has been updated, and goes with the others
                is_first = quiet_from <= first.created == first.updated <= now and first.kind == "alert"
                yield (waiting[:1], len(waiting) - 1) if is_first else (waiting, 0)
        else:
            yield from ((batch, 0) for waiting in groups.values() for batch in chunks(waiting, BATCH))
        # Retries go last, so that one message that a channel chokes on holds up nothing new.
        for deliveries in sorted(retries.values(), key=lambda each: each[0].next_attempt):
            has_stepped_back = deliveries[0].updated > now
            if has_stepped_back or self._is_time(deliveries[0].next_attempt, now):
                yield deliveries, 0

    def _is_time(self, due: float, now: float) -> bool:
        if due > now:
            self._look_at = min(self._look_at, self._clock.steady() + due - now)
        return due <= now

    def _send(self, deliveries: list[Delivery], more_to_come: int) -> bool:
        """Returns whether to go on with the next message."""
        message_id = deliveries[0].message_id or refusals.message_id_of(deliveries)
        alerts = list({each.alert.id: each.alert for each in deliveries if each.alert}.values())
        spots = list({(spot.service, spot.kind): spot for each in deliveries if (spot := each.blind_spot)}.values())
        message = Message(message_id, deliveries[0].kind, self._base_url, alerts, spots, {}, more_to_come)
        excerpts = self._excerpts(alerts)
        error = self._attempt(dataclasses.replace(message, excerpts=excerpts))
        if error and error.permanent and error.may_be_the_message and excerpts and len(deliveries) == 1:
            error = self._attempt(message)  # the alert matters more than its content
        now = self._clock.now()
        if error:
            return self._failed(deliveries, message_id, error, now)
        self._save([replace(e, state="sent", updated=now, attempts=e.attempts + 1, error="") for e in deliveries])
        self._metrics.delivered(self.name, len(deliveries))
        self._note(
            replace(
                self._health, last_success=now, last_error_at=min(self._health.last_error_at, now), paused_until=0.0
            )
        )
        return True

    def _excerpts(self, alerts: list[Alert]) -> dict[str, Excerpt]:
        quoted = alerts if self.settings.include_content and (len(alerts) == 1 or not self._channel.for_people) else []
        excerpts = {}
        for alert in quoted:
            try:
                if excerpt := self._excerpt_of(alert):
                    excerpts[alert.id] = excerpt
            except StoreError:
                raise
            except Exception:
                report_internal_error("quote content in a message")
        return excerpts

    def _attempt(self, message: Message) -> DeliveryError | None:
        try:
            self._channel.send(message)
        except DeliveryError as error:
            return error
        except Exception as error:
            # Only its type and its place are logged: a library's own text may quote the address.
            bug = DeliveryError(f"could not be sent ({type(error).__name__})", may_be_the_message=True)
            bug.permanent = len(message.alerts) > 1  # so it is split at once, while a lone alert is retried
            try:
                raise bug.with_traceback(error.__traceback__) from None
            except DeliveryError:
                report_internal_error(f"write a message for {self.name}")
            return bug
        return None

    def _failed(self, deliveries: list[Delivery], message_id: str, error: DeliveryError, now: float) -> bool:
        # In an outage, splitting on doubt would turn one digest into hundreds of messages to people.
        may_split_on_doubt = not self._channel.for_people or self._health.last_success > deliveries[0].updated
        if refusals.calls_for_split(deliveries, error, may_split_on_doubt and not error.retry_after):
            logger.info("Channel %s: %s; splitting a message of %d", self.name, error, len(deliveries))
            self._save(refusals.halved(deliveries, error, now))
            self.wake()
            return error.permanent
        pause = error.retry_after or 0
        self._free_at = self._clock.steady() + pause
        logger.warning("Channel %s: %s; will retry%s", self.name, error, " in an hour" if error.permanent else "")
        self._metrics.delivery_failed(self.name)
        self._save(refusals.postponed(deliveries, message_id, error, now))
        self._note(ChannelHealth(min(self._health.last_success, now - 0.001), str(error), now, now + pause))
        return False

    def _note(self, health: ChannelHealth) -> None:
        """The later of its two times says whether the channel works, so neither is left in the future."""
        self._health = health
        self._stores.channel_health.put(self.name, health, self._clock.now())


def _is_silenced(delivery: Delivery, silences: list[Silence], now: float) -> bool:
    about = delivery.alert or delivery.blind_spot
    return about is not None and any(silence.covers(about, now) for silence in silences)


def _is_moot(kind: Kind, alert: Alert, was_told: bool, is_acknowledged: bool) -> bool:
    if (alert.state == "retracted") != (kind == "retraction"):
        return True
    # A follow-up needs a first message. While that waits, it will carry the news itself.
    return (kind != "alert" and not was_told) or (kind == "tenfold" and is_acknowledged)
