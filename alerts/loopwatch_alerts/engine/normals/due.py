"""Which services have runs that their normals don't know of yet."""

import threading
from collections import defaultdict
from collections.abc import Iterable

from loopwatch_collector.model.run import IDLE
from loopwatch_collector.model.totals import TotalsRow

SLOT = 10  # seconds


class DueServices:
    """Times are steady. A run that shows no end counts once it has been idle for long enough."""

    def __init__(self) -> None:
        self._due: dict[str, None] = {}  # the longest due first
        self._later: dict[float, set[str]] = defaultdict(set)
        self._lock = threading.Lock()

    def note(self, rows: Iterable[TotalsRow], steady: float) -> None:
        tasks = [(row.service, row.task) for row in rows if row.task]
        self.add(service for service, task in tasks if task.is_finished)
        self.add_once_idle((service for service, task in tasks if not task.is_finished), steady)

    def add(self, services: Iterable[str]) -> None:
        with self._lock:
            self._due |= dict.fromkeys(services)

    def add_once_idle(self, services: Iterable[str], steady: float) -> None:
        with self._lock:
            self._later[((steady + IDLE) // SLOT + 1) * SLOT].update(services)

    def take(self, steady: float, limit: int) -> list[str]:
        with self._lock:
            for at in [at for at in self._later if at <= steady]:
                self._due |= dict.fromkeys(self._later.pop(at))
            due = list(self._due)
            self._due = dict.fromkeys(due[limit:])
        return due[:limit]
