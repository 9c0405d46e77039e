"""Puts internal errors on /metrics, and in the store, so that the status page of any process shows them."""

import threading

from msgspec import Struct

from loopwatch_alerts.metrics import Metrics
from loopwatch_alerts.model.clock import Clock
from loopwatch_alerts.store.notes import Notes
from loopwatch_collector.internal_errors import take_failures
from loopwatch_collector.store.database import Database
from loopwatch_collector.store.upkeep import DAY


class InternalError(Struct, frozen=True):
    error: str  # the type of the latest exception
    count: int  # since its process started
    at: float


class ErrorLog:
    """The latest internal error of each task."""

    def __init__(self, database: Database, metrics: Metrics, clock: Clock) -> None:
        self._stored = Notes(database, "internal_error", InternalError)
        self._metrics, self._clock = metrics, clock
        self._own: dict[str, InternalError] = {}
        self._saved: dict[str, InternalError] = {}
        self._lock = threading.Lock()
        take_failures()  # whatever ran earlier in this process was not this server

    def collect(self) -> dict[str, InternalError]:
        """This process's errors, by task."""
        with self._lock:
            for task, error in take_failures():
                count = self._own[task].count if task in self._own else 0
                self._own[task] = InternalError(error, count + 1, self._clock.now())
                self._metrics.internal_error(task)
            return dict(self._own)

    def save(self) -> None:
        for task, latest in self.collect().items():
            if self._saved.get(task) != latest:
                self._stored.put(task, latest, latest.at)
                self._saved[task] = latest

    def of_last_day(self) -> dict[str, InternalError]:
        """The errors of every process, by task."""
        since = self._clock.now() - DAY
        return self._stored.all(since) | {task: last for task, last in self.collect().items() if last.at >= since}
