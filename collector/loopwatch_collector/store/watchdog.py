"""Tells a server that hangs from a query that is only long.

No one timeout suits both: a migration may take an hour, and a sender must hear in seconds that nothing is being stored.
So while a query waits, a trivial one is sent beside it. If that goes unanswered too, every caller is let go, and new
ones are refused until the server answers again.
"""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

from loopwatch_collector.store.errors import StoreError

T = TypeVar("T")
PROBE_AFTER = 1.0  # seconds that a query waits before the server is probed, and between probes
HUNG_AFTER = 3.0  # seconds without an answer to a probe; with the above, well within an exporter's 10
POLL_INTERVAL = 0.1


class Watchdog:
    """Runs each query in a thread, and gives up on it if the server stops answering probes."""

    def __init__(self, probe: Callable[[], bool]) -> None:
        """`probe` says whether the server answered."""
        self._probe = probe
        self._lock = threading.Lock()
        self._probed_at = 0.0
        self._answered, self._closed = threading.Event(), threading.Event()
        self._answered.set()

    def run(self, query: Callable[[], T]) -> T:
        """A query that is given up on may still take effect, as after any timeout."""
        self._require_answer()
        outcome: Future[T] = Future()
        # An executor's threads are joined at exit, and one that hangs would keep the process alive.
        threading.Thread(target=_run_into, args=[outcome, query], name="loopwatch-query", daemon=True).start()
        began = time.monotonic()
        while not wait([outcome], POLL_INTERVAL).done:
            if time.monotonic() - began > PROBE_AFTER:
                self._start_probe()
                self._require_answer()
        return outcome.result()

    def close(self) -> None:
        self._closed.set()

    def _require_answer(self) -> None:
        with self._lock:
            is_overdue = not self._answered.is_set() and time.monotonic() - self._probed_at > HUNG_AFTER
        if is_overdue and not self._answered.wait(POLL_INTERVAL):
            raise StoreError("ClickHouse does not answer")

    def _start_probe(self) -> None:
        with self._lock:
            if self._answered.is_set() and time.monotonic() - self._probed_at > PROBE_AFTER:
                self._probed_at = time.monotonic()
                self._answered.clear()
                threading.Thread(target=self._probe_until_answered, name="loopwatch-probe", daemon=True).start()

    def _probe_until_answered(self) -> None:
        try:
            while not self._probe() and not self._closed.wait(POLL_INTERVAL):
                pass
        finally:
            self._answered.set()


def _run_into(outcome: Future[T], query: Callable[[], T]) -> None:
    try:
        outcome.set_result(query())
    except Exception as error:
        outcome.set_exception(error)
