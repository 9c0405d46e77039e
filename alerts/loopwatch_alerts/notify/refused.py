"""Tries again what a channel refused, since someone may have fixed the cause."""

import math

from msgspec.structs import replace

from loopwatch_alerts.model.clock import Clock
from loopwatch_alerts.notify.refusals import message_id_of
from loopwatch_alerts.store.deliveries import Delivery, DeliveryStore, Save

# All in seconds.
RETRY_AFTER = 3600
PROBE_EVERY = 300  # one message, while the channel is failing; its success brings on the others
READ_EVERY = 60


class RefusedMessages:
    """Decides when one channel's refused deliveries go back into its queue."""

    def __init__(self, channel: str, store: DeliveryStore, clock: Clock, save: Save) -> None:
        self._channel, self._store, self._clock, self._save = channel, store, clock, save
        self._read_at, self._probed_at = -math.inf, clock.steady()
        self._at_fault: set[str] = set()
        self._signs, self._signs_acted_on = 1, 0  # a restart is one way to give a channel a new address

    def may_work_now(self) -> None:
        """Call it after a success that follows a failure, and after a change of the settings."""
        self._signs += 1

    def blame(self, deliveries: list[Delivery]) -> None:
        """A working channel has refused these again, so only the hourly retry takes them from now on."""
        self._at_fault.update(delivery.id for delivery in deliveries)

    def requeue_due(self, is_failing: bool, is_for_people: bool) -> None:
        now, steady, signs = self._clock.now(), self._clock.steady(), self._signs
        if not is_failing:
            self._probed_at = steady
        may_work, is_probe = signs != self._signs_acted_on, steady - self._probed_at >= PROBE_EVERY
        if not may_work and steady - self._read_at < READ_EVERY:
            return
        recent = (1, 0) if may_work or is_probe else (now - RETRY_AFTER, now + RETRY_AFTER)
        refused = [each for some in self._store.all_in_state(self._channel, "failed", recent) for each in some]
        early = [each for each in refused if each.id not in self._at_fault]
        if early and not may_work:
            oldest = min(early, key=lambda each: each.created)
            early = [each for each in early if each.message_id == oldest.message_id]
        overdue = [each for each in refused if abs(now - each.updated) >= RETRY_AFTER]
        self._save(
            requeued(list({each.id: each for each in early + overdue}.values()), self._store, is_for_people, now)
        )
        self._read_at, self._signs_acted_on = steady, signs
        if is_probe:
            self._probed_at = steady


def requeued(deliveries: list[Delivery], store: DeliveryStore, is_for_people: bool, now: float) -> list[Delivery]:
    """Due at once. People get at most a first message and a digest for a problem, however many were refused."""
    due = [replace(delivery, state="pending", updated=now, next_attempt=0.0) for delivery in deliveries]
    if not (due and is_for_people):
        return due  # a program knows a retry by its message's id
    last_sent = store.last_sent(due[0].channel, min(delivery.created for delivery in due), now)
    # What came meanwhile goes in the same digest.
    refused, ids = {delivery.group for delivery in due}, {delivery.id for delivery in due}
    pending = (delivery for some in store.all_in_state(due[0].channel, "pending") for delivery in some)
    due += [each for each in pending if each.group in refused and not each.message_id and each.id not in ids]
    groups: dict[str, list[Delivery]] = {}
    for delivery in sorted(due, key=lambda delivery: (not delivery.is_regression, delivery.created)):
        groups.setdefault(delivery.group, []).append(delivery)
    messages = []
    for group, (first, *rest) in groups.items():
        went_alone = first.kind == "alert" and not first.silence_id and first.message_id == message_id_of([first])
        is_news = first.is_regression or last_sent.get(group, 0) < first.created
        messages += [[first], rest] if went_alone and is_news else [[first, *rest]]
    return [
        replace(delivery, message_id=message_id)
        for message in messages
        for message_id in [message_id_of(message)]
        for delivery in message
    ]
