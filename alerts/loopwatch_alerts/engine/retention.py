"""Decides what time retention goes by. Deleting can't be undone, so it doubts a clock that has jumped ahead."""

import logging
from collections.abc import Callable
from typing import NamedTuple

from msgspec import Struct

from loopwatch_alerts.engine.stamps import StampBreaks
from loopwatch_alerts.model.clock import Clock
from loopwatch_alerts.store.notes import Notes
from loopwatch_alerts.store.stores import Stores
from loopwatch_collector.store.upkeep import DAY

logger = logging.getLogger("loopwatch")
HOUR = 3600
DOUBT_FOR = DAY  # of running; time enough for someone to set the clock right


class KeptDays(NamedTuple):
    content: float
    facts: float


class TrustedTime(Struct, frozen=True):
    at: float
    doubted_for: float | None = None  # how long the clock has been far ahead of it


class Retention:
    def __init__(self, stores: Stores, clock: Clock, judged_until: Callable[[], float], kept: KeptDays) -> None:
        self._stores, self._clock, self._judged_until = stores, clock, judged_until
        self.kept = kept
        self._notes = Notes(stores.database, "retention", TrustedTime)
        self._checked_at, self._expired_for = clock.steady(), float("-inf")
        now = clock.now()
        self._trusted = self._notes.get("time") or TrustedTime(stores.engine.get("cursor") or now)
        # Downtime looks like a step. It is taken for downtime unless that would delete all that is stored.
        if self._trusted.doubted_for is None and now - self._trusted.at < kept.facts * DAY:
            self._trusted = TrustedTime(now)

    def run(self) -> None:
        """Deletes about once an hour, however often it is called."""
        self._advance()
        now = min(self._trusted.at, self._judged_until())  # spans that wait for the engine are kept
        is_due = abs(now - self._expired_for) >= HOUR
        if is_due or self._trusted.doubted_for is not None:
            self._notes.put("time", self._trusted, self._trusted.at)
        if is_due:
            self._stores.expire(now, *self.kept)
            StampBreaks(self._stores.database).delete_read()
            self._expired_for = now

    def _advance(self) -> None:
        now, steady, before = self._clock.now(), self._clock.steady(), self._trusted
        elapsed, self._checked_at = steady - self._checked_at, steady
        doubted_for = 0.0 if before.doubted_for is None else before.doubted_for + elapsed
        if now <= before.at + elapsed + HOUR or doubted_for >= DOUBT_FOR:
            self._trusted = TrustedTime(now)
            return
        if before.doubted_for is None:
            days = (now - before.at - elapsed) / DAY
            logger.warning("The time has jumped %.1f days ahead; retention will follow after a day of running", days)
        self._trusted = TrustedTime(before.at + elapsed, doubted_for)
