"""Moves the unsent deliveries of a renamed or removed channel to the channels that the routes name now."""

from collections.abc import Callable, Iterator, Sequence
from itertools import product

from msgspec.structs import replace

from loopwatch_alerts.model.alert import stable_id
from loopwatch_alerts.store.deliveries import UNSENT, Delivery, DeliveryStore

Routing = Callable[[Delivery], Sequence[str]]


def handed_over(store: DeliveryStore, channels: Sequence[str], route: Routing, now: float) -> Iterator[list[Delivery]]:
    """Yields batches to write. A delivery with no successor is left as it is, since its channel may come back."""
    gone = {channel for channel, _ in store.counts()} - set(channels)
    for channel, state in product(sorted(gone), UNSENT):
        for unsent in store.all_in_state(channel, state):
            had = store.channels_of(unsent)
            changed = []
            for delivery in unsent:
                successors = [name for name in route(delivery) if name not in had[delivery.id]]
                changed += [_for_successor(delivery, successor, now) for successor in successors]
                if successors or delivery.resolves:  # the successor works out its own resolves
                    changed.append(replace(delivery, state="cancelled", updated=now))
            yield changed


def _for_successor(delivery: Delivery, successor: str, now: float) -> Delivery:
    """The successor may be another type of channel, so the delivery starts as if it had never been tried."""
    untried = replace(delivery, attempts=0, next_attempt=0.0, message_id="", silence_id="", error="")
    return replace(untried, id=stable_id(delivery.id, successor), channel=successor, state="pending", updated=now)
