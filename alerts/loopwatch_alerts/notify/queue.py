"""Chooses what a channel is sent next. It reads whole only the deliveries that are due."""

from collections.abc import Callable, Iterator

from msgspec.structs import replace

from loopwatch_alerts.model.alert import Alert
from loopwatch_alerts.model.notification import Kind
from loopwatch_alerts.model.silences import Silence
from loopwatch_alerts.notify import refusals
from loopwatch_alerts.store.deliveries import MOST_AT_ONCE, Batch, Delivery
from loopwatch_alerts.store.stores import Stores

BATCH = 100  # alerts in one webhook request
LONGEST_WAIT_BEHIND_RETRY = 3600
Due = tuple[list[Delivery], int]  # the deliveries of one message, and how many of its group are left for a digest


class Queue:
    def __init__(
        self, channel: str, digest_every: float | None, stores: Stores, save: Callable[[list[Delivery]], None]
    ) -> None:
        """With no `digest_every`, every alert is due at once."""
        self._channel, self._digest_every, self._stores, self._save = channel, digest_every, stores, save
        self._silences: list[Silence] = []
        self._silence_ids: set[str] | None = None  # those in force when what is held was last read
        self.next_due = float("inf")  # of what the latest call of `due` has left

    def due(self, now: float, retries_from: float) -> Iterator[Due]:
        self.next_due = float("inf")
        self._follow_silences(now)
        batches = self._stores.deliveries.pending(self._channel, "kind" if self._digest_every is None else "group")
        new = [batch for batch in batches if not batch.message_id]
        retries = [batch for batch in batches if batch.message_id]
        if self._digest_every is None:
            yield from self._at_once(new, now)
        elif new:
            yield from self._first_or_digest(new, retries, self._digest_every, now)
        # Retries go last, so that one message that a channel chokes on holds up nothing new.
        for batch in sorted(retries, key=lambda each: (each.next_attempt, each.size)):
            has_stepped_back = batch.updated > now + 0.001
            is_time = self._is_time(max(retries_from, now if has_stepped_back else batch.next_attempt), now)
            if is_time and (deliveries := self._sendable(batch, now)):
                yield deliveries, 0

    def retry_refused(self, now: float) -> None:
        """Whatever made the channel refuse them may have been put right."""
        lately = now - refusals.RETRY_REFUSED_AFTER, now + refusals.RETRY_REFUSED_AFTER
        for refused in self._stores.deliveries.all_in_state(self._channel, "failed", not_updated=lately):
            if self._digest_every is not None:  # people get one digest, however the message was split
                refused = [replace(each, message_id="") for each in refused]
            self._save([replace(each, state="pending", updated=now, next_attempt=0.0) for each in refused])

    def _at_once(self, new: list[Batch], now: float) -> Iterator[Due]:
        for batch in new:
            if batch.size > BATCH:
                self.next_due = now
            if deliveries := self._sendable(batch, now, BATCH):
                yield deliveries, 0

    def _first_or_digest(self, new: list[Batch], retries: list[Batch], interval: float, now: float) -> Iterator[Due]:
        last_sent = self._stores.deliveries.last_sent(self._channel, min(new[0].oldest, now) - interval, now)
        # A group waits for its retry, or an outage would pile up messages. But that one may never be taken.
        retrying = {batch.key for batch in retries if abs(now - batch.newest) < LONGEST_WAIT_BEHIND_RETRY}
        for batch in new:
            quiet_from = last_sent.get(batch.key, float("-inf")) + interval
            if batch.key not in retrying and self._is_time(quiet_from, now) and (waiting := self._sendable(batch, now)):
                first = waiting[0]  # one that was held or refused has been updated, and goes with the others
                is_first = quiet_from <= first.created == first.updated <= now and first.kind == "alert"
                yield (waiting[:1], len(waiting) - 1) if is_first else (waiting, 0)

    def _is_time(self, due: float, now: float) -> bool:
        if due > now:
            self.next_due = min(self.next_due, due)
        return due <= now

    def _follow_silences(self, now: float) -> None:
        """A long silence can hold a great many, so they are read only when the silences have changed."""
        self._silences = [silence for silence in self._stores.silences.all(now).values() if silence.is_in_force(now)]
        ids = {silence.id for silence in self._silences}
        if ids != self._silence_ids:
            for held in self._stores.deliveries.all_in_state(self._channel, "held"):
                free = (each for each in held if not self._is_silenced(each, now))
                self._save([replace(each, state="pending", updated=now) for each in free])
            self._silence_ids = ids

    def _is_silenced(self, delivery: Delivery, now: float) -> bool:
        about = delivery.alert or delivery.blind_spot
        return about is not None and any(silence.covers(about, now) for silence in self._silences)

    def _sendable(self, batch: Batch, now: float, limit: int = MOST_AT_ONCE) -> list[Delivery]:
        """With each alert as it is now. What is silenced or moot leaves the queue."""
        owed = self._stores.deliveries.of_batch(batch, limit)
        current = self._stores.alerts.by_id({each.alert.id for each in owed if each.alert})
        follow_ups = {each.alert.id for each in owed if each.alert and each.kind != "alert"}
        acknowledged = self._stores.acknowledgements.some(follow_ups)
        earlier = self._stores.deliveries.of_alerts(follow_ups)
        told = {e.alert.id for e in earlier if e.alert and e.channel == self._channel and e.state == "sent"}
        sendable, settled = [], []
        for each in owed:
            alert = each.alert and current.get(each.alert.id, each.alert)
            if alert and each.alert and alert.reports < each.alert.reports:
                alert = each.alert  # its own write is still on its way
            latest = replace(each, alert=alert)
            if alert and _is_moot(each.kind, alert, alert.id in told, alert.id in acknowledged):
                settled.append(replace(each, state="cancelled", updated=now))
            elif self._is_silenced(latest, now):
                settled.append(replace(latest, state="held", updated=now))
            else:
                sendable.append(latest)
        self._save(settled)
        return sendable


def _is_moot(kind: Kind, alert: Alert, was_told: bool, is_acknowledged: bool) -> bool:
    if (alert.state == "retracted") != (kind == "retraction"):
        return True
    # A follow-up needs a first message. While that waits, it will carry the news itself.
    return (kind != "alert" and not was_told) or (kind == "tenfold" and is_acknowledged)
