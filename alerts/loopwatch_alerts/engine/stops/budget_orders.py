"""Keeps an order in force for each subject that is over a budget with `stop: true`, and for no other."""

from collections.abc import Mapping

from loopwatch_alerts.model.alert import stable_id
from loopwatch_alerts.model.orders import StoredOrder
from loopwatch_alerts.rules.rule import BudgetRefusal
from loopwatch_alerts.store.orders import OrderStore

REASON = "the spending limit has been reached"
Refusals = Mapping[str, BudgetRefusal]  # by alert id


def update_budget_orders(store: OrderStore, rule: str, before: Refusals, refusals: Refusals, now: float) -> None:
    """`before` has refusals whose orders are known to be stored. Only the others are looked at."""
    in_force = {order.id: order for order in store.in_force(now, "budget") if order.by == rule}
    unchanged = {alert_id for alert_id, refusal in refusals.items() if refusal == before.get(alert_id)}
    wanted = {
        order_id: StoredOrder(
            id=order_id,
            kind="budget",
            reason=REASON,
            service_patterns=refusal.services,
            environment=environment,
            keys=tuple(filter(None, (refusal.key, refusal.plain_key))),
            attribute=refusal.attribute,
            by=rule,
            alert_id=alert_id,
            created=in_force[order_id].created if order_id in in_force else now,
            expires=refusal.until,
        )
        for alert_id, refusal in refusals.items()
        if alert_id not in unchanged
        for environment in refusal.environments
        for order_id in [stable_id(rule, refusal.key, environment)]
    }
    store.put(*(order for order in wanted.values() if order != in_force.get(order.id)))
    store.withdraw((o.id for o in in_force.values() if o.alert_id not in unchanged and o.id not in wanted), now)
