"""The one writer of spans. ClickHouse pays for each insert, so it groups the requests that wait."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager

from loopwatch_collector.ingest.screening import Screen, Screened
from loopwatch_collector.store.errors import StoreError
from loopwatch_collector.store.rows import Encoded
from loopwatch_collector.store.spans import SpanStore

PAUSE = 0.2  # seconds between small inserts: 20 a second took most of a core
FULL_BATCH = 500  # spans; its sender has more waiting, and must not be paused
WORTH_AN_INSERT = 4000  # spans; short of this, requests that are still being read are waited for
INSERT_TIMEOUT = 20  # seconds; the engine looks back further than this for rows that committed late


class Writer:
    def __init__(self, store: SpanStore, clock: Callable[[], float], after_insert: Callable[[int], None]) -> None:
        """`after_insert` is told the bytes stored, before any sender is answered."""
        self._store, self._clock, self._after_insert = store, clock, after_insert
        self._screen = Screen(store.erasures)
        self._waiting: list[tuple[Encoded, Future[Screened]]] = []
        self._changed = threading.Condition()
        self._closed = False
        self._expected = 0
        self._thread = threading.Thread(target=self._work, name="loopwatch-writer", daemon=True)
        self._thread.start()

    @contextmanager
    def expecting(self) -> Iterator[None]:
        """Held while a request is read, so that it can join those that already wait."""
        with self._changed:
            self._expected += 1
        try:
            yield
        finally:
            with self._changed:
                self._expected -= 1
                self._changed.notify()

    def submit(self, request: Encoded) -> Future[Screened]:
        """The future succeeds once the spans are on disk, and otherwise holds a StoreError."""
        stored: Future[Screened] = Future()
        stored.set_running_or_notify_cancel()  # a sender that hangs up doesn't take back its spans
        with self._changed:
            if self._closed:
                raise StoreError("the server is shutting down")
            self._waiting.append((request, stored))
            self._changed.notify()
        return stored

    def close(self) -> None:
        """Stores what still waits."""
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()

    def _work(self) -> None:
        next_insert_at = 0.0
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._closed)
                self._changed.wait_for(lambda: self._holds(FULL_BATCH), next_insert_at - time.monotonic())
                self._changed.wait_for(lambda: self._holds(WORTH_AN_INSERT) or not self._expected, PAUSE)
                group, self._waiting = self._waiting, []
            if not group:
                return
            # A lone sender waits for each answer, so a pause would gather nothing and only slow it.
            next_insert_at = time.monotonic() + (PAUSE if len(group) > 1 else 0)
            self._insert(group)

    def _holds(self, spans: int) -> bool:
        return self._closed or sum(request.count for request, _ in self._waiting) >= spans

    def _insert(self, group: list[tuple[Encoded, Future[Screened]]]) -> None:
        try:
            with self._store.erasures.inserting:
                began, now = time.monotonic(), self._clock()
                screened = self._screen.screen([request for request, _ in group], now)
                if rows := [some for each in screened for some in each.rows]:
                    self._store.insert(rows, now)
            if time.monotonic() - began > INSERT_TIMEOUT:
                raise StoreError("the store is too slow; send the spans again")
            self._after_insert(sum(len(each.facts) + len(each.content) for each in rows))
        except Exception as error:
            problem = error if isinstance(error, StoreError) else StoreError(f"insert failed: {type(error).__name__}")
            for _, stored in group:
                stored.set_exception(problem)
        else:
            for (_, stored), outcome in zip(group, screened, strict=True):
                stored.set_result(outcome)
