"""Gives each insert its time received. The engine's sweep goes by those times, so each jump in them is recorded."""

import secrets
import threading

from loopwatch_alerts.model.clock import Clock, ClockStepDetector
from loopwatch_alerts.store.notes import Notes
from loopwatch_alerts.store.stores import Stores
from loopwatch_collector.store.database import Database

PAUSE = 20  # seconds; the engine saves no cursor this soon after a step
UNREAD, READ = 1, 0  # in place of a note's time, which the clock could put anywhere


class StampBreaks:
    """Records where times received may jump: at a process's first insert, and after each step of the clock."""

    def __init__(self, database: Database) -> None:
        self._notes = Notes(database, "stamp_break", float)

    def add(self, stamp: float) -> None:
        self._notes.put(secrets.token_hex(8), stamp, UNREAD)

    def unread(self) -> dict[str, float]:
        return self._notes.all(UNREAD)

    def mark_read(self, key: str) -> None:
        self._notes.put(key, 0.0, READ)

    def delete_read(self) -> None:
        self._notes.expire(UNREAD)


class Stamps:
    """The writer's clock."""

    def __init__(self, stores: Stores, clock: Clock) -> None:
        self._engine_notes, self._breaks = stores.engine, StampBreaks(stores.database)
        self._clock, self._steps = clock, ClockStepDetector(clock)
        self._is_at_break, self._stamped_at = True, clock.steady()
        self._lock = threading.Lock()

    def next(self) -> float:
        """A break is stored before the spans are, so that no crash leaves them where the engine never looks."""
        with self._lock:
            now, steady = self._clock.now(), self._clock.steady()
            if self._steps.since_last_asked(now):
                self._is_at_break = True
            elif steady - self._stamped_at > PAUSE and now < (self._engine_notes.get("cursor") or 0):
                self._is_at_break = True  # the clock jumped forward and back, and left the cursor in the future
            if self._is_at_break:
                self._breaks.add(now)
            self._is_at_break, self._stamped_at = False, steady
            return now
