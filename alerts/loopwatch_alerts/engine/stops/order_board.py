"""Answers guards' requests for orders from memory, so that their number costs the store nothing."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import msgspec
from cachetools import TTLCache

from loopwatch_alerts.model.alert import stable_id
from loopwatch_alerts.model.orders import StoredOrder
from loopwatch_alerts.store.orders import OrderStore, OrderUpdate
from loopwatch_collector.model.orders import Orders

READ_EVERY = 0.5  # seconds; how late another server's order can be seen
MAX_STOPS = 1000  # the newest of a service, since each of its guards is sent them all
MAX_LOG = 10_000  # changes; a guard that is further behind gets the whole list
MAX_ANSWER_AGE = 1  # seconds for which an encoded answer is reused, although its `seconds_left` ages
RECONNECT_TIMEOUT = 5  # seconds; a guard asks again sooner than this after each answer
Wake = Callable[[], object]


class _ServiceOrders:
    """One service's orders, and a log of their changes. The version is a digest of the orders, so servers agree."""

    def __init__(self, service: str) -> None:
        self._service, self._digest = service, 0
        self._orders: dict[str, StoredOrder] = {}  # as guards are told them
        self._stops: dict[str, StoredOrder] = {}  # including those past MAX_STOPS
        self._log: deque[tuple[str, str]] = deque(maxlen=MAX_LOG)  # the version before a change, and the order's id
        self._answers: dict[str, tuple[float, bytes]] = {}  # by the version that they build on

    @property
    def version(self) -> str:
        return f"{self._digest:020x}"

    def update(self, updates: list[OrderUpdate]) -> None:
        had_too_many = len(self._stops) > MAX_STOPS
        for order_id, order in updates:
            own = order if order and order.is_for(self._service) else None
            self._stops.pop(order_id, None)
            if own and own.kind == "stop":
                self._stops[order_id] = own
            self._set(order_id, own)
        if had_too_many or len(self._stops) > MAX_STOPS:
            for rank, stop in enumerate(sorted(self._stops.values(), key=_position, reverse=True)):
                self._set(stop.id, stop if rank < MAX_STOPS else None)

    def answer(self, since: str, now: float) -> bytes:
        """The changes since that version as JSON, or all the orders if the log doesn't reach back to it."""
        changed = self.changed_since(since) if since else None
        key = "" if changed is None else since
        if key not in self._answers or abs(now - self._answers[key][0]) >= MAX_ANSWER_AGE:
            ids = self._orders.keys() if changed is None else changed
            orders = sorted((self._orders[order_id] for order_id in ids if order_id in self._orders), key=_position)
            removed = tuple(order_id for order_id in ids if order_id not in self._orders)
            answer = Orders(self.version, tuple(order.for_guards(now) for order in orders), key, removed)
            self._answers[key] = now, msgspec.json.encode(answer)
        return self._answers[key][1]

    def changed_since(self, since: str) -> set[str] | None:
        """The ids of the orders that have changed, or None if the version is unknown."""
        changed: set[str] = set()
        version = self.version
        for version_before, order_id in reversed(self._log):
            if version == since:
                break
            changed.add(order_id)
            version = version_before
        return changed if version == since else None

    def _set(self, order_id: str, order: StoredOrder | None) -> None:
        before = self._orders.pop(order_id, None)
        if order:
            self._orders[order_id] = order
        if before is not order and (difference := _digest_of(before) ^ _digest_of(order)):
            self._log.append((self.version, order_id))
            self._digest ^= difference
            self._answers.clear()


def _digest_of(order: StoredOrder | None) -> int:
    return int(stable_id(order.for_guards(0)), 16) if order else 0


def _position(order: StoredOrder) -> tuple[bool, float, str]:
    return order.kind == "stop", order.created, order.id


class OrderBoard:
    """The orders in force by service, and the guards that are waiting for a change."""

    def __init__(self, store: OrderStore, now: Callable[[], float]) -> None:
        self._store, self._now, self._lock = store, now, threading.Lock()
        self._orders: dict[str, StoredOrder] = {}
        self._services: TTLCache[str, _ServiceOrders] = TTLCache(4096, 3600)  # those that guards have asked about
        self._waiting: dict[str, set[Wake]] = {}
        self._just_left: TTLCache[str, bool] = TTLCache(4096, RECONNECT_TIMEOUT)
        self.listeners, self.is_closed = 0, False
        store.follow(self._update)
        self.refresh()

    def refresh(self) -> None:
        self._store.refresh(self._now())

    def may_be_behind(self, service: str, version: str) -> bool:
        """Whether a guard's version may be one that another server has read, and this one has yet to."""
        with self._lock:
            return self._store.is_shared and self._of(service).changed_since(version) is None

    def version_for(self, service: str) -> str:
        with self._lock:
            return self._of(service).version

    def answer_for(self, service: str, since: str) -> bytes:
        with self._lock:
            return self._of(service).answer(since, self._now())

    def changes_for(self, known: Mapping[str, str]) -> dict[str, bytes]:
        """The answer for each service whose version differs. All of them count as having a listener."""
        with self._lock:
            self._just_left.update(dict.fromkeys(known, True))
            changed = (service for service, version in known.items() if self._of(service).version != version)
            return {service: self._of(service).answer(known[service], self._now()) for service in changed}

    def listeners_of(self, service: str) -> int:
        return len(self._waiting.get(service, ()))

    def has_listener(self, service: str) -> bool:
        """Counts a guard that is between two polls."""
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
        """Ends every wait, so that a shutdown is not held up."""
        with self._lock:
            self.is_closed = True
            for wake in set().union(*self._waiting.values()):
                wake()

    def _update(self, updates: list[OrderUpdate]) -> None:
        with self._lock:
            before = {service: self._of(service).version for service in self._waiting}
            for order_id, order in updates:
                self._orders.pop(order_id, None)
                if order:
                    self._orders[order_id] = order
            for orders in self._services.values():
                orders.update(updates)
            for service, version in before.items():
                for wake in self._waiting[service] if self._of(service).version != version else ():
                    wake()

    def _of(self, service: str) -> _ServiceOrders:
        if (orders := self._services.get(service)) is None:
            orders = _ServiceOrders(service)
            orders.update(list(self._orders.items()))
        self._services[service] = orders  # renews its place in the cache
        return orders
