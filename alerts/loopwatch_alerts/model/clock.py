"""Wall-clock time, which can jump, and monotonic time, which measures all waits."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from loopwatch_collector.store.database import Database

MIN_CLOCK_STEP = 5  # seconds; the engine's look-back window absorbs smaller steps


@dataclass(frozen=True)
class Clock:
    """The two time sources. Tests pass in their own."""

    now: Callable[[], float]  # Unix seconds, for what is stored or shown
    steady: Callable[[], float]  # monotonic seconds


class ClockStepDetector:
    """Detects jumps of the wall clock, by comparing it with monotonic time."""

    def __init__(self, clock: Clock) -> None:
        self._steady = clock.steady
        self._offset = clock.now() - clock.steady()

    def since_last_asked(self, now: float) -> float:
        """The jump since the last call, in seconds. Negative for a jump back, and 0 for none."""
        before, self._offset = self._offset, now - self._steady()
        step = self._offset - before
        return step if abs(step) >= MIN_CLOCK_STEP else 0.0


class StoreTime:
    """The ClickHouse server's wall clock. Every process that shares the server uses it in place of its own."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._offset = time.time() - time.monotonic()

    def now(self) -> float:
        return time.monotonic() + self._offset

    def synchronize(self) -> None:
        sent_at = time.monotonic()
        server_time = self._database.value("SELECT toUnixTimestamp64Micro(now64(6))") / 1e6
        # The server read its clock at some point during the round trip. Correct the offset only if it is outside that.
        self._offset = min(max(self._offset, server_time - time.monotonic()), server_time - sent_at)
