"""Keeps an order in force for each subject that is over a budget with `stop: true`, and for no other."""

from collections.abc import Container, Iterable, Iterator

from msgspec.structs import replace

from loopwatch_alerts.model.alert import Alert, stable_id
from loopwatch_alerts.model.orders import StoredOrder
from loopwatch_alerts.rules.rule import Refusal
from loopwatch_alerts.store.orders import OrderStore

REASON = "the spending limit has been reached"


class BudgetOrders:
    def __init__(self, store: OrderStore, now: float) -> None:
        self._store = store
        self._standing = {order.id: order for order in store.in_force(now) if order.kind == "budget"}

    def keep(self, rule: str, refused: Iterable[tuple[Alert, Refusal]], now: float) -> None:
        wanted = {order.id: order for alert, refusal in refused for order in self._orders(alert, refusal, now)}
        self._store.put(*(order for order in wanted.values() if order != self._standing.get(order.id)))
        self._standing |= wanted
        self._withdraw([each.id for each in self._standing.values() if each.by == rule and each.id not in wanted], now)

    def withdraw_all_but(self, rules: Container[str], now: float) -> None:
        self._withdraw([each.id for each in self._standing.values() if each.by not in rules], now)

    def _withdraw(self, order_ids: list[str], now: float) -> None:
        self._store.withdraw(order_ids, now)
        for order_id in order_ids:
            del self._standing[order_id]

    def _orders(self, alert: Alert, refusal: Refusal, now: float) -> Iterator[StoredOrder]:
        for environment in refusal.environments:
            order = StoredOrder(
                id=stable_id(alert.rule, refusal.key, environment),
                kind="budget",
                reason=REASON,
                service_patterns=refusal.services,
                environment=environment,
                keys=tuple(filter(None, (refusal.key, refusal.plain_key))),
                attribute=refusal.attribute,
                by=alert.rule,
                alert_id=alert.id,
                created=now,
                expires=refusal.until,
            )
            yield replace(order, created=known.created) if (known := self._standing.get(order.id)) else order
