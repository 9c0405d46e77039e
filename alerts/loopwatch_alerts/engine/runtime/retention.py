"""Deletes what has expired. Deleting can't be undone, so a clock that has jumped ahead is not trusted at once."""

import logging
import math
from functools import partial
from typing import NamedTuple

from msgspec import Struct

from loopwatch_alerts.engine.intake.stamps import StampBreaks
from loopwatch_alerts.model.clock import Clock
from loopwatch_alerts.store.notes import Notes
from loopwatch_alerts.store.stores import Stores
from loopwatch_collector.store.upkeep import DAY, attempt_all

logger = logging.getLogger("loopwatch")
HOUR = 3600
TRUST_JUMP_AFTER = DAY  # of running; long enough for someone to set the clock right
EXPIRE_EVERY = 10  # seconds between checks of whether deleting is due
SAVE_EVERY = 300  # seconds; well under an hour, so that a takeover is not mistaken for a jump


class KeptDays(NamedTuple):
    """How many days each kind of data is kept."""

    content: float
    facts: float


class TrustedTime(Struct, frozen=True):
    """The time that retention goes by."""

    at: float
    doubted_for: float | None = None  # how long the clock has been far ahead of it
    jump: float = 0.0  # how far ahead it was when that began
    steady: float | None = None  # the machine's steady time at `at`


class Retention:
    """Advances the trusted time, and deletes by it."""

    def __init__(self, stores: Stores, clock: Clock) -> None:
        self._stores, self._clock = stores, clock
        self._notes = Notes(stores.database, "retention", TrustedTime)
        now, self._checked_at = clock.now(), clock.steady()
        self._saved_at = self._expired_for = self._expired_until = -math.inf
        self._trusted = saved = self._notes.get("time") or TrustedTime(stores.engine.get("cursor") or now)
        # Steady time runs on while the server is down, though not across a reboot. Only it tells downtime from a jump.
        if saved.steady is not None and abs(now - saved.at - (self._checked_at - saved.steady)) <= HOUR:
            self._trusted = TrustedTime(now)

    def run(self, kept: KeptDays, judged_until: float) -> None:
        """Deletes about once an hour, however often it is called, and each time while the disk is full."""
        self._advance()
        attempt_all([partial(self._expire_if_due, kept, judged_until), self._save_if_due])

    def _advance(self) -> None:
        now, steady, before = self._clock.now(), self._clock.steady(), self._trusted
        elapsed, self._checked_at = steady - self._checked_at, steady
        at, doubted_for, jump = before.at + elapsed, before.doubted_for, before.jump
        if doubted_for is not None and (doubted_for := doubted_for + elapsed) >= TRUST_JUMP_AFTER:
            at, doubted_for = at + jump, None  # a further jump since then gets a day of its own
        if now <= at + HOUR:
            self._trusted = TrustedTime(now, steady=steady)
            return
        if doubted_for is None:
            doubted_for, jump = 0.0, now - at
            logger.warning(
                "The clock is %.1f days ahead of the time that this server saw pass. "
                "In case it is wrong, retention will follow it only after a day of running",
                jump / DAY,
            )
        self._trusted = TrustedTime(at, doubted_for, jump, steady)

    def _expire_if_due(self, kept: KeptDays, judged_until: float) -> None:
        now = self._trusted.at
        until = min(now, judged_until)
        is_due = max(abs(now - self._expired_for), abs(until - self._expired_until)) >= HOUR
        if is_due or not self._stores.database.has_space():
            expire = partial(self._stores.expire, now, kept.content, kept.facts, until)
            attempt_all([expire, StampBreaks(self._stores.database).delete_read])
            self._expired_for, self._expired_until = now, until

    def _save_if_due(self) -> None:
        if self._checked_at - self._saved_at >= SAVE_EVERY or self._trusted.doubted_for is not None:
            self._notes.put("time", self._trusted, self._trusted.at)
            self._saved_at = self._checked_at
