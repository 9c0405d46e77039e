"""Chooses what a channel is sent next. It reads whole only the deliveries that are due."""

from collections.abc import Iterator

from msgspec.structs import replace

from loopwatch_alerts.notify import refusals
from loopwatch_alerts.notify.channels.channel import Channel
from loopwatch_alerts.notify.open_incidents import OpenIncidents
from loopwatch_alerts.notify.screening import Screening
from loopwatch_alerts.notify.silencing import Silencing
from loopwatch_alerts.notify.turns import Turns
from loopwatch_alerts.store.deliveries import MAX_AT_ONCE, Batch, Delivery, Save, group_of
from loopwatch_alerts.store.stores import Stores

BATCH = 100  # alerts in one webhook request
MAX_WAIT_BEHIND_RETRY = 3600
Due = tuple[list[Delivery], int]  # the deliveries of one message, and how many of its group are left for a digest


class Queue:
    def __init__(self, name: str, channel: Channel, digest_every: float, stores: Stores, save: Save) -> None:
        self._channel, self._audience, self._stores, self._save = name, channel.audience, stores, save
        self._digest_every = None if channel.audience == "programs" else digest_every
        self._silencing, self._turns = Silencing(name, channel.audience, stores, save), Turns()
        self.incidents = OpenIncidents(name, scope, stores, save) if (scope := channel.incident_scope) else None
        self.next_due = float("inf")  # of what the latest call of `due` has left

    def due(self, now: float, retries_from: float) -> Iterator[Due]:
        self.next_due = float("inf")
        self._silencing.follow(now)
        if self.incidents:
            self.incidents.follow(now)
        batches = self._stores.deliveries.pending(self._channel, "kind" if self._digest_every is None else "group")
        new = [batch for batch in batches if not batch.message_id]
        # Retries go last, so that one message that a channel chokes on holds up nothing new of its service.
        retries = sorted((each for each in batches if each.message_id), key=lambda each: (each.next_attempt, each.size))
        if self._digest_every is None:
            yield from self._at_once(new, now)
            for batch in retries:
                yield from self._retry(batch, now, retries_from)
        elif batches:
            yield from self._in_turns(new, retries, self._digest_every, now, retries_from)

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

    def _in_turns(
        self, new: list[Batch], retries: list[Batch], interval: float, now: float, retries_from: float
    ) -> Iterator[Due]:
        last_sent = (
            self._stores.deliveries.last_sent(self._channel, min(new[0].oldest, now) - interval, now) if new else {}
        )
        # A group waits for its retry, or an outage would pile up messages. But that one may never be taken.
        retrying = {batch.key for batch in retries if abs(now - batch.newest) < MAX_WAIT_BEHIND_RETRY}
        for batch in self._turns.in_order([*(each for each in new if each.key not in retrying), *retries]):
            is_urgent = batch.has_regression or (self.incidents and batch.key not in self.incidents.open_groups)
            quiet_from = float("-inf") if is_urgent else last_sent.get(batch.key, float("-inf")) + interval
            is_new = not batch.message_id
            for due in (
                self._first_or_digest(batch, quiet_from, now) if is_new else self._retry(batch, now, retries_from)
            ):
                self._turns.take(batch)
                yield due

    def _first_or_digest(self, batch: Batch, quiet_from: float, now: float) -> Iterator[Due]:
        if not (self._is_time(quiet_from, now) and (waiting := self._sendable(batch, now))):
            return
        first = next((each for each in waiting if each.is_regression), waiting[0])
        # One that was held or refused has been updated, and goes with the others.
        is_first = quiet_from <= first.created == first.updated <= now and first.kind == "alert"
        goes_alone = (is_first or first.is_regression) and not first.silence_id
        yield ([first], len(waiting) - 1) if goes_alone else (waiting, 0)

    def _retry(self, batch: Batch, now: float, retries_from: float) -> Iterator[Due]:
        has_stepped_back = batch.updated > now + 0.001
        is_time = self._is_time(max(retries_from, now if has_stepped_back else batch.next_attempt), now)
        if is_time and (deliveries := self._sendable(batch, now)):
            yield deliveries, 0

    def _is_time(self, due: float, now: float) -> bool:
        if due > now:
            self.next_due = min(self.next_due, due)
        return due <= now

    def _sendable(self, batch: Batch, now: float, limit: int = MAX_AT_ONCE) -> list[Delivery]:
        """With each alert as it is now. What is silenced or moot leaves the queue."""
        owed = self._with_latest_alerts(self._stores.deliveries.of_batch(batch, limit))
        screening = Screening(self._channel, self._audience, self._stores, owed)
        sendable, settled = [], []
        for each in owed:
            is_stale_resolve = each.resolves and not (self.incidents and each.id in self.incidents.owed)
            if is_stale_resolve or (each.alert and screening.is_moot(each, each.alert)):
                settled.append(replace(each, state="cancelled", updated=now))
            elif self._silencing.holds(each, now):
                settled.append(replace(each, state="held", updated=now))
            elif (group := self._group_now(each)) != each.group:
                settled.append(replace(each, group=group))
                self.next_due = now
            else:
                sendable.append(each)
        self._save(settled)
        return sendable

    def _with_latest_alerts(self, owed: list[Delivery]) -> list[Delivery]:
        current = self._stores.alerts.by_id({each.alert.id for each in owed if each.alert})
        # A stored alert with fewer reports is older than the copy: its own write is still on its way.
        return [
            replace(each, alert=alert)
            if each.alert and (alert := current.get(each.alert.id)) and alert.reports >= each.alert.reports
            else each
            for each in owed
        ]

    def _group_now(self, delivery: Delivery) -> str:
        """An alert can change problems while it waits."""
        is_settled = self._digest_every is None or delivery.message_id or delivery.silence_id
        alert = delivery.alert
        return group_of(delivery.kind, alert.problem_id) if alert and not is_settled else delivery.group
