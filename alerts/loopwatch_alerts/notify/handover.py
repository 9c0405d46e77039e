"""Passes what a channel was owed to those that the routes name now, once it is renamed or replaced."""

from collections.abc import Callable, Iterator, Sequence
from itertools import product

from msgspec.structs import replace

from loopwatch_alerts.model.alert import stable_id
from loopwatch_alerts.store.deliveries import UNSENT, Delivery, DeliveryStore

Routing = Callable[[Delivery], Sequence[str]]


def handed_over(store: DeliveryStore, channels: Sequence[str], route: Routing, now: float) -> Iterator[list[Delivery]]:
    """Portions to write. A delivery with no heir is left as it is, since its channel may come back."""
    gone = {channel for channel, _ in store.counts()} - set(channels)
    for channel, state in product(sorted(gone), UNSENT):
        for owed in store.all_in_state(channel, state):
            had = store.channels_of(owed)
            changed = []
            for each in owed:
                heirs = [name for name in route(each) if name not in had[each.id]]
                changed += [_for_heir(each, heir, now) for heir in heirs]
                if heirs or each.resolves:  # the heir works out its own resolves
                    changed.append(replace(each, state="cancelled", updated=now))
            yield changed


def _for_heir(delivery: Delivery, heir: str, now: float) -> Delivery:
    """It may be another type of channel, so it makes its own messages."""
    untried = replace(delivery, attempts=0, next_attempt=0.0, message_id="", silence_id="", error="")
    return replace(untried, id=stable_id(delivery.id, heir), channel=heir, state="pending", updated=now)
