"""Holds a channel's deliveries while a silence is in force, and lets them go when it ends."""

from msgspec.structs import replace

from loopwatch_alerts.model.silences import Silence
from loopwatch_alerts.notify.channels.channel import Audience
from loopwatch_alerts.store.deliveries import Delivery, Save
from loopwatch_alerts.store.stores import Stores


class Silencing:
    """The silences as they apply to one channel."""

    def __init__(self, channel: str, audience: Audience, stores: Stores, save: Save) -> None:
        self._channel, self._stores, self._save = channel, stores, save
        self._summarises = audience == "people"
        self._version: object = None
        self._silences: list[Silence] = []
        self._in_force: list[Silence] = []
        self._ids: set[str] | None = None  # of the silences in force when the held deliveries were last read

    def holds(self, delivery: Delivery, now: float) -> bool:
        return any(_covers(silence, delivery, now) for silence in self._in_force)

    def refresh(self, now: float) -> None:
        """Releases what ended silences held. Held deliveries can be many, so they are read only after a change."""
        if (version := self._stores.silences.version()) != self._version:
            self._silences, self._version = list(self._stores.silences.all().values()), version
        self._in_force = [silence for silence in self._silences if silence.is_in_force(now)]
        ids = {silence.id for silence in self._in_force}
        if ids != self._ids:
            self._release(now)
            self._ids = ids

    def _release(self, now: float) -> None:
        silences = self._silences if self._summarises else ()
        # Of two silences that held an alert, the later to end has it in its summary.
        ended = sorted(
            (silence for silence in silences if silence.expires <= now), key=lambda silence: -silence.expires
        )
        for held in self._stores.deliveries.all_in_state(self._channel, "held"):
            free = (delivery for delivery in held if not self.holds(delivery, now))
            self._save([_released(delivery, _holder(delivery, ended, delivery.updated), now) for delivery in free])
        # These came during a silence, but were waiting for a digest and so were never marked as held.
        for pending in self._stores.deliveries.all_in_state(self._channel, "pending") if ended else ():
            untried = (delivery for delivery in pending if not delivery.message_id and not delivery.silence_id)
            found = ((delivery, _holder(delivery, ended, delivery.created)) for delivery in untried)
            self._save([_released(delivery, silence, now) for delivery, silence in found if silence])


def _covers(silence: Silence, delivery: Delivery, at: float) -> bool:
    about = delivery.alert or delivery.blind_spot
    return about is not None and silence.covers(about, at)


def _holder(delivery: Delivery, ended: list[Silence], since: float) -> Silence | None:
    """The ended silence that was in force at `since`. A held delivery may also have passed on to a later one."""
    over = (silence for silence in ended if since <= silence.expires)
    candidates = over if delivery.state == "held" else (silence for silence in over if silence.created < since)
    return next((silence for silence in candidates if _covers(silence, delivery, silence.created)), None)


def _released(delivery: Delivery, silence: Silence | None, now: float) -> Delivery:
    free = replace(delivery, state="pending", updated=now)
    return replace(free, silence_id=silence.id, group=silence.id, message_id="") if silence else free
