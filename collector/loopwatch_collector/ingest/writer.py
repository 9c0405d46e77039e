"""The one writer of spans. ClickHouse pays for each insert, so the requests that wait are stored together."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager

from loopwatch_collector.ingest.screening import ErasureScreen, ScreenedRequest
from loopwatch_collector.store.errors import StoreError
from loopwatch_collector.store.pieces import PieceDictionary
from loopwatch_collector.store.rows import EncodedSpans
from loopwatch_collector.store.spans import SpanStore

INSERT_INTERVAL = 0.2  # seconds between small inserts: 20 a second took most of a core
# When many requests wait and no more come, the senders are probably out of connections, and waiting gathers nothing.
MANY_REQUESTS, LULL = 16, 0.03  # requests, and seconds
PAUSE_EVERY = 50  # inserts of a single request
FULL_REQUEST = 500  # spans; its sender has more waiting, and must not be slowed
LARGE_INSERT = 4000  # spans; short of this, large requests that are still being read are waited for
INSERT_TIMEOUT = 20  # seconds; the engine looks back further than this for rows that committed late


class PendingInsert:
    """The requests that will be stored together."""

    def __init__(self) -> None:
        self.requests: list[EncodedSpans] = []
        self.spans = 0
        self.is_urgent = False
        # It succeeds once the spans are on disk, with what became of each request. Otherwise it holds a StoreError.
        self.stored: Future[list[ScreenedRequest]] = Future()
        self.stored.set_running_or_notify_cancel()  # a sender that hangs up doesn't take back its spans


class Writer:
    """A thread that screens the submitted requests for erased data, and stores them."""

    def __init__(self, store: SpanStore, clock: Callable[[], float], after_insert: Callable[[int], None]) -> None:
        """`after_insert` is told the most bytes that an insert can have taken, before any sender is answered."""
        self._store, self._clock, self._after_insert = store, clock, after_insert
        self._screen, self._dictionary = ErasureScreen(store.erasures), PieceDictionary()
        self._pending = PendingInsert()
        self._changed = threading.Condition()
        self._closed = False
        self._expected = 0
        self._thread = threading.Thread(target=self._work, name="loopwatch-writer", daemon=True)
        self._thread.start()

    @contextmanager
    def expecting(self) -> Iterator[None]:
        """Held while a large request is read, so that it can join those that already wait."""
        with self._changed:
            self._expected += 1
        try:
            yield
        finally:
            with self._changed:
                self._expected -= 1
                if self._pending.is_urgent:
                    self._changed.notify()

    def submit(self, request: EncodedSpans) -> tuple[Future[list[ScreenedRequest]], int]:
        """The future of the insert that takes the request, and the request's index in it."""
        with self._changed:
            if self._closed:
                raise StoreError("the server is shutting down")
            pending = self._pending
            pending.requests.append(request)
            pending.spans += request.count
            pending.is_urgent |= request.count >= FULL_REQUEST or pending.spans >= LARGE_INSERT
            if pending.is_urgent or len(pending.requests) == 1:  # waking the thread costs as much as reading a request
                self._changed.notify()
            return pending.stored, len(pending.requests) - 1

    def close(self) -> None:
        """Stores what still waits."""
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()

    def _work(self) -> None:
        due_at, lone_requests = 0.0, 0
        while (pending := self._gather(due_at)).requests:
            # A lone sender waits for each answer, so a pause would gather nothing and only slow it. But only a pause
            # shows whether there are other senders, so one is tried now and then.
            lone_requests = lone_requests + 1 if len(pending.requests) == 1 else 0
            due_at = time.monotonic() + (0 if lone_requests % PAUSE_EVERY else INSERT_INTERVAL)
            try:
                pending.stored.set_result(self._insert(pending.requests))
            except StoreError as problem:
                pending.stored.set_exception(problem)
            except Exception as error:
                pending.stored.set_exception(StoreError(f"insert failed: {type(error).__name__}"))
            del pending  # or its content would stay in memory until the next request

    def _gather(self, due_at: float) -> PendingInsert:
        """Waits until the next insert is due. It has no requests once the writer is closed."""
        with self._changed:
            pending, seen = self._pending, 0
            self._changed.wait_for(lambda: pending.requests or self._closed)
            while not (pending.is_urgent or self._closed) and (left := due_at - time.monotonic()) > 0:
                if len(pending.requests) == seen >= MANY_REQUESTS:
                    break
                seen = len(pending.requests)
                self._changed.wait(min(left, LULL))
            if pending.is_urgent:
                self._changed.wait_for(
                    lambda: pending.spans >= LARGE_INSERT or not self._expected or self._closed, INSERT_INTERVAL
                )
            self._pending = PendingInsert()
            return pending

    def _insert(self, requests: list[EncodedSpans]) -> list[ScreenedRequest]:
        with self._store.erasures.inserting:
            began, now = time.monotonic(), self._clock()
            screened = self._screen.screen(requests, now)
            if kept := [rows for request in screened for rows in request.rows]:
                self._store.insert(kept, now, self._dictionary)
        if time.monotonic() - began > INSERT_TIMEOUT:
            raise StoreError("the store is too slow; send the spans again")
        self._after_insert(sum(rows.size for rows in kept))
        return screened
