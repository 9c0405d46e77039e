"""Holds a channel's deliveries while a silence is in force, and lets them go when it ends."""

from msgspec.structs import replace

from loopwatch_alerts.model.silences import Silence
from loopwatch_alerts.notify.channels.channel import Audience
from loopwatch_alerts.store.deliveries import Delivery, Save
from loopwatch_alerts.store.stores import Stores


class Silencing:
    def __init__(self, channel: str, audience: Audience, stores: Stores, save: Save) -> None:
        self._channel, self._stores, self._save = channel, stores, save
        self._summarises = audience == "people"
        self._in_force: list[Silence] = []
        self._ids: set[str] | None = None  # those in force when what is held was last read

    def holds(self, delivery: Delivery, now: float) -> bool:
        return any(_covers(silence, delivery, now) for silence in self._in_force)

    def follow(self, now: float) -> None:
        """A long silence can hold a great many, so they are read only when the silences have changed."""
        self._in_force = [silence for silence in self._stores.silences.all(now).values() if silence.is_in_force(now)]
        ids = {silence.id for silence in self._in_force}
        if ids != self._ids:
            self._release(now)
            self._ids = ids

    def _release(self, now: float) -> None:
        silences = self._stores.silences.all().values() if self._summarises else ()
        # Of two silences that held an alert, the later to end tells of it.
        ended = sorted((each for each in silences if each.expires <= now), key=lambda each: -each.expires)
        for held in self._stores.deliveries.all_in_state(self._channel, "held"):
            free = (each for each in held if not self.holds(each, now))
            self._save([_released(each, _holder(each, ended, each.updated), now) for each in free])
        # These came during a silence, but were waiting for a digest and so were never marked as held.
        for pending in self._stores.deliveries.all_in_state(self._channel, "pending") if ended else ():
            untried = (each for each in pending if not each.message_id and not each.silence_id)
            found = ((each, _holder(each, ended, each.created)) for each in untried)
            self._save([_released(each, silence, now) for each, silence in found if silence])


def _covers(silence: Silence, delivery: Delivery, at: float) -> bool:
    about = delivery.alert or delivery.blind_spot
    return about is not None and silence.covers(about, at)


def _holder(delivery: Delivery, ended: list[Silence], since: float) -> Silence | None:
    """One that was in force at `since`. What is held may also have passed to a later one."""
    over = (silence for silence in ended if since <= silence.expires)
    candidates = over if delivery.state == "held" else (silence for silence in over if silence.created < since)
    return next((silence for silence in candidates if _covers(silence, delivery, silence.created)), None)


def _released(delivery: Delivery, silence: Silence | None, now: float) -> Delivery:
    free = replace(delivery, state="pending", updated=now)
    return replace(free, silence_id=silence.id, group=silence.id, message_id="") if silence else free
