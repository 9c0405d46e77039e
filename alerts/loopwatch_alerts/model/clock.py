"""The time of day, which can step, and steady time, which measures every wait."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from loopwatch_collector.store.database import Database

MIN_CLOCK_STEP = 5  # seconds; the engine's look back covers a smaller one


@dataclass(frozen=True)
class Clock:
    now: Callable[[], float]  # Unix seconds, for what is stored or shown
    steady: Callable[[], float]  # seconds from no fixed start


class Steps:
    """Notices when the time of day moves against steady time."""

    def __init__(self, clock: Clock) -> None:
        self._steady = clock.steady
        self._offset = clock.now() - clock.steady()

    def since_last_asked(self, now: float) -> float:
        """Seconds, negative for a step back, and 0 for none."""
        before, self._offset = self._offset, now - self._steady()
        step = self._offset - before
        return step if abs(step) >= MIN_CLOCK_STEP else 0.0


class StoreTime:
    """A ClickHouse server's time of day. Processes that share the server all keep it, whatever their own clocks say."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._offset = time.time() - time.monotonic()

    def now(self) -> float:
        return time.monotonic() + self._offset

    def synchronize(self) -> None:
        asked = time.monotonic()
        told = self._database.value("SELECT toUnixTimestamp64Micro(now64(6))") / 1e6
        # The server read its clock between question and answer, so a slow answer moves nothing that was right.
        self._offset = min(max(self._offset, told - time.monotonic()), told - asked)
