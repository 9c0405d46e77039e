"""Which run a decorated function is called for."""

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Generic, TypeVar

Run = TypeVar("Run")
REMEMBERED_GUARDS = 16  # a thread that makes a guard for each request must not keep them all


@dataclass(eq=False)
class _Visit(Generic[Run]):
    """Only contexts hold one, so it is gone once its thread or task has ended or moved on."""

    follower: object
    run: Run


_visits: ContextVar[tuple[object, ...]] = ContextVar("loopwatch_runs", default=())


@contextmanager
def staying_in_run() -> Iterator[None]:
    """A tool may start a run of its own, which ends with it."""
    before = _visits.get()
    try:
        yield
    finally:
        _visits.set(before)


class CurrentRun(Generic[Run]):
    """For each thread and task, the run that it last worked for."""

    def __init__(self) -> None:
        self._open: weakref.WeakSet[_Visit[Run]] = weakref.WeakSet()
        self._lock = threading.Lock()

    def enter(self, run: Run) -> None:
        visit, own = _Visit(self, run), self._own()
        with self._lock:
            self._open.add(visit)
        _visits.set((*(each for each in _visits.get()[-REMEMBERED_GUARDS:] if each is not own), visit))

    def candidates(self) -> set[Run]:
        """A pool's thread inherits no context, so it may be working for any open run."""
        if own := self._own():
            return {own.run}
        with self._lock:
            return {visit.run for visit in self._open}

    def _own(self) -> _Visit[Run] | None:
        return next((each for each in _visits.get() if isinstance(each, _Visit) and each.follower is self), None)
