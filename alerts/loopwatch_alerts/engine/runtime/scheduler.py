"""Repeats jobs, each in a thread of its own. It waits by steady time, so a step of the clock stalls none."""

import logging
import threading
import time
from collections.abc import Callable

from loopwatch_collector.internal_errors import report_internal_error
from loopwatch_collector.store.errors import StoreError

logger = logging.getLogger("loopwatch")
Job = Callable[[], object]


class Scheduler:
    def __init__(self) -> None:
        self.stopping = self._is_started = False
        self._threads: list[threading.Thread] = []
        self._wakers: dict[str, threading.Event] = {}
        self._waiting_for_store: set[str] = set()
        self._broken: set[str] = set()

    @property
    def broken(self) -> list[str]:
        """The jobs whose latest run ended in an internal error."""
        return sorted(self._broken)

    def add(self, name: str, every: float, job: Job) -> None:
        self._wakers[name] = threading.Event()
        self._threads.append(threading.Thread(target=self._repeat, args=(name, every, job), name=name, daemon=True))
        if self._is_started:
            self._threads[-1].start()

    def start(self) -> None:
        self._is_started = True
        for thread in self._threads:
            thread.start()

    def wake(self, name: str) -> None:
        if waker := self._wakers.get(name):
            waker.set()

    def stop(self) -> None:
        """Waits for the jobs that are running."""
        self.stopping = True
        for waker in list(self._wakers.values()):
            waker.set()
        for thread in self._threads:
            if thread.is_alive():
                thread.join()

    def attempt(self, name: str, job: Job) -> object:
        """Returns None if the job fails. An outage is logged when it begins and ends, not on every try."""
        try:
            result = job()
        except StoreError as problem:
            if name not in self._waiting_for_store:
                logger.error("Can't %s, and will keep trying: %s", name, problem)
            self._waiting_for_store.add(name)
            return None
        except Exception:
            self._broken.add(name)
            report_internal_error(name)
            return None
        if name in self._waiting_for_store or name in self._broken:
            logger.warning("Able to %s again", name)
        self._waiting_for_store.discard(name)
        self._broken.discard(name)
        return result

    def _repeat(self, name: str, every: float, job: Job) -> None:
        waker = self._wakers[name]
        while not self.stopping:
            due = time.monotonic() + every
            self.attempt(name, job)
            waker.wait(due - time.monotonic())
            waker.clear()
