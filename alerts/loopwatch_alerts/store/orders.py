"""Stops, pauses and budget orders. One that has expired stays on record for as long as alerts do."""

from collections.abc import Callable, Iterable, Sequence

import msgspec
from msgspec.structs import replace

from loopwatch_alerts.model.alert import Alert
from loopwatch_alerts.model.orders import StoredOrder
from loopwatch_alerts.store.notes import Notes
from loopwatch_collector.store.database import Database, chunks, ms
from loopwatch_collector.store.revisions import advance_past, next_revision

KIND = "order"
_decoder = msgspec.json.Decoder(StoredOrder)


class OrderStore:
    def __init__(self, database: Database) -> None:
        self._database, self._notes = database, Notes(database, KIND, StoredOrder)
        self.changes = 0  # made by this process
        self.on_change: Callable[[], None] = lambda: None

    def put(self, *orders: StoredOrder) -> None:
        """Each replaces the order of its id."""
        if not orders:
            return
        advance_past(self._database.value(f"SELECT max(revision) FROM notes WHERE kind = '{KIND}'"))
        rows = [
            {"kind": KIND, "key": order.id, "revision": next_revision(), "updated_ms": ms(order.expires)}
            | {"body": msgspec.json.encode(order).decode()}
            for order in orders
        ]
        try:
            self._database.insert("notes", rows)
        finally:
            self._changed()

    def withdraw(self, order_ids: Iterable[str], now: float) -> None:
        standing = (order for order in self.some(order_ids).values() if order.expires > now)
        self.put(*(replace(order, expires=now) for order in standing))

    def some(self, order_ids: Iterable[str]) -> dict[str, StoredOrder]:
        return self._notes.some(order_ids)

    def in_force(self, now: float) -> list[StoredOrder]:
        """Oldest first."""
        standing = (order for order in self._notes.all(now).values() if order.expires > now)
        return sorted(standing, key=lambda order: (order.created, order.id))

    def of_alerts(self, alert_ids: Iterable[str]) -> list[StoredOrder]:
        """Newest first, also those that have expired."""
        return self._select("JSONExtractString(body, 'alert_id') IN {ids:Array(String)}", alert_ids)

    def stops_of(self, alerts: Iterable[Alert]) -> dict[str, StoredOrder]:
        """The latest of each, by alert id."""
        own = self.of_alerts(alert.id for alert in alerts if alert.trace_id)
        return {order.alert_id: order for order in reversed(own)}

    def naming(self, keys: Iterable[str]) -> list[StoredOrder]:
        """Likewise."""
        return self._select("hasAny(JSONExtract(body, 'keys', 'Array(String)'), {ids:Array(String)})", keys)

    def all(self) -> list[StoredOrder]:
        return list(self._notes.all().values())

    def version(self) -> object:
        """It changes whenever an order does."""
        if self._database.folder:  # no other process can open it, so there is no need to ask
            return self.changes
        return self._database.value(f"SELECT sum(cityHash64(key, revision)) FROM notes WHERE kind = '{KIND}'")

    def erase(self, order_ids: Sequence[str]) -> None:
        if order_ids:
            try:
                self._notes.erase(order_ids)
            finally:
                self._changed()

    def expire(self, cutoff: float) -> None:
        self._notes.expire(cutoff)

    def _select(self, where: str, ids: Iterable[str]) -> list[StoredOrder]:
        sql = f"SELECT body FROM notes FINAL WHERE kind = '{KIND}' AND {where}"
        found = (order for some in chunks(ids) for order in self._database.documents(_decoder, sql, ids=some))
        return sorted(found, key=lambda order: order.created, reverse=True)

    def _changed(self) -> None:
        self.changes += 1
        self.on_change()
