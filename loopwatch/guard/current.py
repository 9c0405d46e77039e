"""Which run a decorated function is called for."""

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Generic, TypeVar

RunT = TypeVar("RunT")
MAX_GUARDS = 16  # a thread that makes a guard for each request must not keep them all


@dataclass(eq=False)
class _Binding(Generic[RunT]):
    """Ties a thread or task to a run. Only contexts refer to it, so it is freed when they end or change runs."""

    tracker: object
    run: RunT


_bindings: ContextVar[tuple[object, ...]] = ContextVar("loopwatch_runs", default=())


@contextmanager
def restoring_current_run() -> Iterator[None]:
    """Undoes any change of the current run. A tool may start a run of its own, which must end with it."""
    before = _bindings.get()
    try:
        yield
    finally:
        _bindings.set(before)


class CurrentRun(Generic[RunT]):
    """Tracks the run that each thread and task last worked for."""

    def __init__(self) -> None:
        self._open: weakref.WeakSet[_Binding[RunT]] = weakref.WeakSet()
        self._lock = threading.Lock()

    def enter(self, run: RunT) -> None:
        binding, own = _Binding(self, run), self._own()
        with self._lock:
            self._open.add(binding)
        _bindings.set((*(other for other in _bindings.get()[-MAX_GUARDS:] if other is not own), binding))

    def candidates(self) -> set[RunT]:
        """A pool's thread inherits no context, so it may be working for any open run."""
        if own := self._own():
            return {own.run}
        with self._lock:
            return {binding.run for binding in self._open}

    def own_run(self) -> RunT | None:
        return own.run if (own := self._own()) else None

    def _own(self) -> _Binding[RunT] | None:
        return next(
            (binding for binding in _bindings.get() if isinstance(binding, _Binding) and binding.tracker is self), None
        )
