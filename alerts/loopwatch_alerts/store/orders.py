"""Stops, pauses and budget orders. One that has expired stays on record for as long as alerts do."""

import math
import threading
from collections.abc import Callable, Iterable, Sequence

import msgspec
from msgspec.structs import replace

from loopwatch_alerts.model.alert import Alert
from loopwatch_alerts.model.clock import MIN_CLOCK_STEP
from loopwatch_alerts.model.orders import StoredOrder
from loopwatch_collector.store.database import Database, chunks, ms
from loopwatch_collector.store.revisions import advance_past_tables, next_revision

OrderUpdate = tuple[str, StoredOrder | None]  # an id, and its order as it now is, or None if it is no longer in force
_decoder = msgspec.json.Decoder(StoredOrder)


class OrderStore:
    """The orders table, and this process's one copy of the orders in force. The copy reads only what has changed."""

    def __init__(self, database: Database) -> None:
        self._database, self._lock = database, threading.RLock()
        self.is_shared = not database.folder  # other servers may write to it
        self.on_write: Callable[[], None] = lambda: None
        self.follow(lambda updates: None)

    def follow(self, on_updates: Callable[[list[OrderUpdate]], None]) -> None:
        """The next `refresh` passes every order in force to `on_updates`, and later ones pass what has changed."""
        with self._lock:
            self._on_updates, self._is_stale = on_updates, True
            self._in_force: dict[str, dict[str, StoredOrder]] = {"stop": {}, "pause": {}, "budget": {}}  # by kind, id
            self._revisions: dict[str, int] = {}  # of those in force
            self._last_revision, self._refreshed_at, self._next_expiry = 0, -math.inf, math.inf

    def put(self, *orders: StoredOrder) -> None:
        """Each replaces the order of its id."""
        if not orders:
            return
        advance_past_tables(self._database, "orders")
        rows = [
            {
                "id": order.id,
                "revision": next_revision(),
                "expires_ms": ms(order.expires),
                "alert_id": order.alert_id,
                "keys": order.keys,
                "body": msgspec.json.encode(order).decode(),
            }
            for order in orders
        ]
        try:
            self._database.insert("orders", rows)
        finally:
            self._written()

    def withdraw(self, order_ids: Iterable[str], now: float) -> None:
        stored = self._matching("id IN {ids:Array(String)}", order_ids)
        self.put(*(replace(order, expires=now) for order in stored if order.expires > now))

    def in_force(self, now: float, *kinds: str) -> list[StoredOrder]:
        """Of the given kinds, or of all. Oldest first."""
        with self._lock:
            self.refresh(now)
            orders = [order for kind in kinds or self._in_force for order in self._in_force[kind].values()]
        return sorted(orders, key=lambda order: (order.created, order.id))

    def refresh(self, now: float) -> None:
        """Brings the copy up to date. If the store is away, it raises and the copy stays as it was."""
        with self._lock:
            if 0 < self._refreshed_at - now < MIN_CLOCK_STEP:  # threads need not arrive in the order of their times
                now = self._refreshed_at
            updates = self._drop_expired(now)
            try:
                if self._is_stale or now < self._refreshed_at or self.is_shared:
                    self._is_stale = False
                    self._read_changes(now, updates)
                self._refreshed_at = now
            except BaseException:
                self._is_stale = True
                raise
            finally:
                if updates:
                    self._on_updates(updates)

    def of_alerts(self, alert_ids: Iterable[str]) -> list[StoredOrder]:
        """Newest first, including those that have expired."""
        return self._matching("alert_id IN {ids:Array(String)}", alert_ids)

    def stops_of(self, alerts: Iterable[Alert]) -> dict[str, StoredOrder]:
        """The latest stop of each alert, by alert id."""
        stops = self.of_alerts(alert.id for alert in alerts if alert.trace_id)
        return {stop.alert_id: stop for stop in reversed(stops)}

    def naming(self, keys: Iterable[str]) -> list[StoredOrder]:
        """Those that have any of these keys. Newest first, including those that have expired."""
        return self._matching("hasAny(keys, {ids:Array(String)})", keys)

    def all(self) -> list[StoredOrder]:
        return self._database.documents(_decoder, "SELECT body FROM orders FINAL")

    def erase(self, order_ids: Sequence[str]) -> None:
        for ids in chunks(order_ids):
            try:
                self._database.delete("orders", "id IN {ids:Array(String)}", ids=ids)
            finally:
                self._written()

    def expire(self, cutoff: float) -> None:
        old = self._database.rows("SELECT id FROM orders FINAL WHERE expires_ms < {at:UInt64}", at=ms(cutoff))
        self.erase([row["id"] for row in old])

    def _written(self) -> None:
        self._is_stale = True
        self.on_write()

    def _matching(self, where: str, ids: Iterable[str]) -> list[StoredOrder]:
        sql = f"SELECT body FROM orders FINAL WHERE {where}"
        found = (order for some in chunks(ids) for order in self._database.documents(_decoder, sql, ids=some))
        return sorted(found, key=lambda order: order.created, reverse=True)

    def _drop_expired(self, now: float) -> list[OrderUpdate]:
        if ms(now) < self._next_expiry:
            return []
        expiries = sorted((ms(o.expires), o.id) for orders in self._in_force.values() for o in orders.values())
        self._next_expiry = next((at for at, _ in expiries if at > ms(now)), math.inf)
        return [self._drop(order_id) for at, order_id in expiries if at <= ms(now)]

    def _read_changes(self, now: float, updates: list[OrderUpdate]) -> None:
        """New rows miss an erasure, a slow insert and a step back of the clock. A checksum shows when they have."""
        sql = "SELECT max(revision) AS last, sumIf(revision, expires_ms > {now:UInt64}) AS checksum FROM orders FINAL"
        [stored] = self._database.rows(sql, now=ms(now))
        if self._last_revision and stored["last"] > self._last_revision:
            newer = "WHERE revision > {after:UInt64} AND revision <= {last:UInt64}"
            updates += self._apply(self._versions(newer, after=self._last_revision, last=stored["last"]), now)
        if sum(self._revisions.values()) % 2**64 != stored["checksum"]:
            versions = self._versions("FINAL WHERE expires_ms > {now:UInt64}", now=ms(now))
            updates += map(self._drop, self._revisions.keys() - {order.id for _, order in versions})
            updates += self._apply(versions, now)
        self._last_revision = stored["last"]

    def _versions(self, where: str, **parameters: int) -> list[tuple[int, StoredOrder]]:
        """In the order of writing, so that every server passes through the same states."""
        rows = self._database.rows(f"SELECT revision, body FROM orders {where} ORDER BY revision", **parameters)
        return [(row["revision"], _decoder.decode(row["body"])) for row in rows]

    def _apply(self, versions: list[tuple[int, StoredOrder]], now: float) -> list[OrderUpdate]:
        updates: list[OrderUpdate] = []
        for revision, order in versions:
            if ms(order.expires) <= ms(now):
                updates.append(self._drop(order.id))
            elif revision != self._revisions.get(order.id):
                self._in_force[order.kind][order.id], self._revisions[order.id] = order, revision
                self._next_expiry = min(self._next_expiry, ms(order.expires))
                updates.append((order.id, order))
        return updates

    def _drop(self, order_id: str) -> OrderUpdate:
        self._revisions.pop(order_id, None)
        for by_id in self._in_force.values():
            by_id.pop(order_id, None)
        return order_id, None
