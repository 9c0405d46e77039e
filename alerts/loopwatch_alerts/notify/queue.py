"""Chooses what a channel is sent next. It reads the bodies of only those deliveries that are due."""

from collections.abc import Iterator

from msgspec.structs import replace

from loopwatch_alerts.notify.channels.channel import Channel
from loopwatch_alerts.notify.fairness import FairOrder
from loopwatch_alerts.notify.open_incidents import OpenIncidents
from loopwatch_alerts.notify.relevance import RelevanceCheck
from loopwatch_alerts.notify.silencing import Silencing
from loopwatch_alerts.store.deliveries import MAX_AT_ONCE, Delivery, PendingBatch, Save, group_of
from loopwatch_alerts.store.stores import Stores

BATCH = 100  # alerts in one webhook request
MAX_WAIT_BEHIND_RETRY = 3600
Due = tuple[list[Delivery], int]  # the deliveries of one message, and how many of its group are left for a digest


class DeliveryQueue:
    """The pending deliveries of one channel, as first alerts, digests and retries."""

    def __init__(self, name: str, channel: Channel, digest_every: float, stores: Stores, save: Save) -> None:
        self._channel, self._audience, self._stores, self._save = name, channel.audience, stores, save
        self._digest_every = None if channel.audience == "programs" else digest_every
        self._silencing, self._fairness = Silencing(name, channel.audience, stores, save), FairOrder()
        self.incidents = OpenIncidents(name, scope, stores, save) if (scope := channel.incident_scope) else None
        self.next_due = float("inf")  # when the earliest delivery that `due` passed over will be due

    def due(self, now: float, retries_from: float) -> Iterator[Due]:
        self.next_due = float("inf")
        self._silencing.refresh(now)
        if self.incidents:
            self.incidents.refresh(now)
        batches = self._stores.deliveries.pending(self._channel, "kind" if self._digest_every is None else "group")
        new = [batch for batch in batches if not batch.message_id]
        # Retries go last, so that one message that a channel chokes on holds up nothing new of its service.
        retries = sorted(
            (batch for batch in batches if batch.message_id), key=lambda batch: (batch.next_attempt, batch.size)
        )
        if self._digest_every is None:
            yield from self._at_once(new, now)
            for batch in retries:
                yield from self._retry(batch, now, retries_from)
        elif batches:
            yield from self._with_digests(new, retries, self._digest_every, now, retries_from)

    def _at_once(self, new: list[PendingBatch], now: float) -> Iterator[Due]:
        for batch in new:
            if batch.size > BATCH:
                self.next_due = now
            if deliveries := self._sendable(batch, now, BATCH):
                yield deliveries, 0

    def _with_digests(
        self, new: list[PendingBatch], retries: list[PendingBatch], interval: float, now: float, retries_from: float
    ) -> Iterator[Due]:
        last_sent = (
            self._stores.deliveries.last_sent(self._channel, min(new[0].oldest, now) - interval, now) if new else {}
        )
        # A group waits for its retry, or an outage would pile up messages. The wait is bounded, since the
        # channel may never accept that message.
        retrying = {batch.key for batch in retries if abs(now - batch.newest) < MAX_WAIT_BEHIND_RETRY}
        for batch in self._fairness.in_order([*(batch for batch in new if batch.key not in retrying), *retries]):
            is_urgent = batch.has_regression or (self.incidents and batch.key not in self.incidents.open_groups)
            quiet_from = float("-inf") if is_urgent else last_sent.get(batch.key, float("-inf")) + interval
            is_new = not batch.message_id
            for due in (
                self._first_or_digest(batch, quiet_from, now) if is_new else self._retry(batch, now, retries_from)
            ):
                self._fairness.record_sent(batch)
                yield due

    def _first_or_digest(self, batch: PendingBatch, quiet_from: float, now: float) -> Iterator[Due]:
        if not (self._is_time(quiet_from, now) and (waiting := self._sendable(batch, now))):
            return
        first = next((delivery for delivery in waiting if delivery.is_regression), waiting[0])
        # One that was held or refused has been updated, and goes with the others.
        is_first = quiet_from <= first.created == first.updated <= now and first.kind == "alert"
        goes_alone = (is_first or first.is_regression) and not first.silence_id
        yield ([first], len(waiting) - 1) if goes_alone else (waiting, 0)

    def _retry(self, batch: PendingBatch, now: float, retries_from: float) -> Iterator[Due]:
        has_stepped_back = batch.updated > now + 0.001
        is_time = self._is_time(max(retries_from, now if has_stepped_back else batch.next_attempt), now)
        if is_time and (deliveries := self._sendable(batch, now)):
            yield deliveries, 0

    def _is_time(self, due: float, now: float) -> bool:
        if due > now:
            self.next_due = min(self.next_due, due)
        return due <= now

    def _sendable(self, batch: PendingBatch, now: float, limit: int = MAX_AT_ONCE) -> list[Delivery]:
        """The batch's deliveries, with each alert as it is now. Those that are silenced or obsolete leave the queue."""
        deliveries = self._with_latest_alerts(self._stores.deliveries.of_batch(batch, limit))
        relevance = RelevanceCheck(self._channel, self._audience, self._stores, deliveries)
        sendable, settled = [], []
        for delivery in deliveries:
            is_stale_resolve = delivery.resolves and not (self.incidents and delivery.id in self.incidents.due_resolves)
            if is_stale_resolve or (delivery.alert and relevance.is_obsolete(delivery, delivery.alert)):
                settled.append(replace(delivery, state="cancelled", updated=now))
            elif self._silencing.holds(delivery, now):
                settled.append(replace(delivery, state="held", updated=now))
            elif (group := self._group_now(delivery)) != delivery.group:
                settled.append(replace(delivery, group=group))
                self.next_due = now
            else:
                sendable.append(delivery)
        self._save(settled)
        return sendable

    def _with_latest_alerts(self, deliveries: list[Delivery]) -> list[Delivery]:
        current = self._stores.alerts.by_id({delivery.alert.id for delivery in deliveries if delivery.alert})
        # A stored alert with fewer reports is older than the copy: its own write is still on its way.
        return [
            replace(delivery, alert=alert)
            if delivery.alert and (alert := current.get(delivery.alert.id)) and alert.reports >= delivery.alert.reports
            else delivery
            for delivery in deliveries
        ]

    def _group_now(self, delivery: Delivery) -> str:
        """An alert can change problems while it waits."""
        is_settled = self._digest_every is None or delivery.message_id or delivery.silence_id
        alert = delivery.alert
        return group_of(delivery.kind, alert.problem_id) if alert and not is_settled else delivery.group
