"""The orders in force, in memory. Guards are answered from here, so their number costs the store nothing."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from cachetools import LRUCache, TTLCache

from loopwatch_alerts.model.alert import stable_id
from loopwatch_alerts.model.orders import StoredOrder
from loopwatch_alerts.store.orders import OrderStore
from loopwatch_collector.model.orders import Orders

READ_EVERY = 0.5  # seconds; how late another server's order can be seen
MAX_STOPS = 1000  # the newest of a service, since each of its guards is sent them all
RECONNECT_TIMEOUT = 5  # seconds; a guard asks again sooner than this after each answer
Wake = Callable[[], object]


@dataclass(frozen=True)
class Posted:
    version: str  # of the orders alone, so that every server gives the same
    orders: tuple[StoredOrder, ...]


class OrderBoard:
    def __init__(self, store: OrderStore, now: Callable[[], float]) -> None:
        self._store, self._now = store, now
        self._reading, self._lock = threading.Lock(), threading.Lock()
        self._read_version: object = None
        self._read_at = 0.0
        self._orders: list[StoredOrder] = []
        self._posted: LRUCache[str, Posted] = LRUCache(4096)
        self._waiting: dict[str, set[Wake]] = {}
        self._just_left: TTLCache[str, bool] = TTLCache(4096, RECONNECT_TIMEOUT)
        self.listeners = 0
        self.is_closed = False
        self.refresh()

    def refresh(self) -> None:
        """While the store is away, what was last read stands."""
        with self._reading:
            version, now = self._store.version(), self._now()
            has_expired = any(order.expires <= now for order in self._orders)
            if version != self._read_version or has_expired or now < self._read_at:
                self._replace(self._store.in_force(now))
                self._read_version, self._read_at = version, now

    def version_for(self, service: str) -> str:
        with self._lock:
            return self._for(service).version

    def orders_for(self, service: str) -> Orders:
        with self._lock:
            posted, now = self._for(service), self._now()
        return Orders(posted.version, tuple(order.for_guards(now) for order in posted.orders))

    def listeners_of(self, service: str) -> int:
        return len(self._waiting.get(service, ()))

    def has_listener(self, service: str) -> bool:
        """Also one that is between two polls."""
        with self._lock:
            return service in self._waiting or service in self._just_left

    @contextmanager
    def listening(self, service: str, wake: Wake) -> Iterator[None]:
        """Calls `wake`, from any thread, when the service's orders change or the board closes."""
        with self._lock:
            self._waiting.setdefault(service, set()).add(wake)
            self.listeners += 1
        try:
            yield
        finally:
            with self._lock:
                self.listeners -= 1
                self._just_left[service] = True
                self._waiting[service].remove(wake)
                if not self._waiting[service]:
                    del self._waiting[service]

    def close(self) -> None:
        """So that a shutdown waits for no listener."""
        with self._lock:
            self.is_closed = True
            for wake in set().union(*self._waiting.values()):
                wake()

    def _replace(self, orders: list[StoredOrder]) -> None:
        with self._lock:
            before = {service: self._for(service).version for service in self._waiting}
            self._orders = orders
            self._posted.clear()
            for service, version in before.items():
                for wake in self._waiting[service] if self._for(service).version != version else ():
                    wake()

    def _for(self, service: str) -> Posted:
        if (posted := self._posted.get(service)) is None:
            own = [order for order in self._orders if order.is_for(service)]
            stops = [order for order in own if order.kind == "stop"][-MAX_STOPS:]
            orders = (*(order for order in own if order.kind != "stop"), *stops)
            version = stable_id(*(order.for_guards(0) for order in orders))
            posted = self._posted[service] = Posted(version, orders)
        return posted
