"""Guards that are sent only what has changed end with the same orders as those that are sent everything."""

import random

import msgspec
import pytest

from loopwatch.sdk.listener import EVERY_RUN, KnownOrders
from loopwatch_alerts.engine.stops import order_board
from loopwatch_alerts.engine.stops.order_board import OrderBoard
from loopwatch_alerts.model.orders import StoredOrder
from loopwatch_alerts.store.notes import Notes
from loopwatch_alerts.store.orders import OrderStore
from loopwatch_alerts.store.schema import ORDERS
from loopwatch_collector.model.orders import Orders
from loopwatch_collector.store.migrations import render
from loopwatch_collector.store.upkeep import DAY
from tests.alerts.rules.test_budgets import BUDGET, MODEL, request

SERVICES = "shop", "desk"


def server_on(database, now):
    store = OrderStore(database)
    store.is_shared = True
    return OrderBoard(store, now)


def ask(board, service, known):
    """As the long poll and the listener do. Returns the guard's new orders, and the answer."""
    if board.version_for(service) == known.version:
        return known, None
    answer = msgspec.json.decode(board.answer_for(service, known.version), type=Orders)
    return known.updated(answer, "prod"), answer


def budget_order(name, now, **more):
    return StoredOrder(id=name, kind="budget", reason="", keys=(name,), attribute="user", created=now, **more)


def any_order(chance, now):
    kind = chance.choice(["stop", "stop", "pause", "budget"])
    return StoredOrder(
        id=f"{kind} {chance.randrange(6)}",
        kind=kind,
        reason="",
        service=chance.choice(SERVICES),
        service_patterns=chance.choice([(), ("sh*",)]),
        environment=chance.choice(["", "", "prod", "test"]),
        keys=() if kind == "pause" else tuple(chance.choices("abcd", k=2)),
        created=now,
        expires=now + chance.choice([20, 300, 10**6]),
    )


def expected_keys(store, service, now):
    own = [order for order in store.all() if order.expires > now and order.is_for(service)]
    stops = sorted((order.created, order.id) for order in own if order.kind == "stop")
    too_old = {order_id for _, order_id in stops[: -order_board.MAX_STOPS]}
    told = (order for order in own if order.id not in too_old and order.environment != "test")
    return {(key, order.id) for order in told for key in order.keys or [EVERY_RUN]}


@pytest.mark.parametrize("seed", range(4))
def test_a_guard_ends_with_the_orders_of_the_server_that_it_asks(start, monkeypatch, seed):
    monkeypatch.setattr(order_board, "MAX_LOG", 6)
    monkeypatch.setattr(order_board, "MAX_STOPS", 2)
    chance, timeline = random.Random(seed), start()
    store, database = timeline.stores.orders, timeline.stores.database
    boards = [server_on(database, lambda: timeline.now) for _ in range(2)]
    guards = [[service, KnownOrders(), eagerness] for service in SERVICES for eagerness in (1, 0.5, 0.1)]
    kinds_of_answer = set()
    for _ in range(40):
        ids = [any_order(chance, 0).id for _ in range(3)]
        action = chance.choice(["put", "put", "put", "withdraw", "erase", "clock", "restart", "slow insert"])
        if action == "put":
            store.put(*(any_order(chance, timeline.now) for _ in range(chance.randint(1, 3))))
        elif action == "withdraw":
            store.withdraw(ids, timeline.now)
        elif action == "erase":
            store.erase(ids[:1])
        elif action == "clock":
            timeline.now += chance.choice([30, 400, -100])
        elif action == "restart":
            boards[0] = server_on(database, lambda: timeline.now)
        else:
            with monkeypatch.context() as late:
                late.setattr("loopwatch_alerts.store.orders.next_revision", lambda: chance.randrange(1, 10**9))
                store.put(budget_order(f"late {chance.random()}", timeline.now))
        current = chance.choice(boards)  # the other may be behind
        current.refresh()
        expected = {service: expected_keys(store, service, timeline.now) for service in SERVICES}
        for guard in (guard for guard in guards if chance.random() < guard[2]):
            for board in (chance.choice(boards), current):
                guard[1], answer = ask(board, guard[0], guard[1])
                kinds_of_answer.add(answer and bool(answer.since))
            known = {(key, active.order.id) for key, orders in guard[1].by_key.items() for active in orders}
            assert known == expected[guard[0]]
    assert kinds_of_answer == {None, False, True}


def test_a_guard_can_move_between_servers_and_still_get_only_the_change(start):
    timeline = start()
    first, second = (server_on(timeline.stores.database, lambda: timeline.now) for _ in range(2))
    timeline.stores.orders.put(budget_order("a", timeline.now))
    for board in (first, second):
        board.refresh()
        known, _ = ask(board, "shop", KnownOrders())
    timeline.stores.orders.put(budget_order("b", timeline.now))
    first.refresh()
    known, _ = ask(first, "shop", known)
    assert second.may_be_behind("shop", known.version)
    timeline.stores.orders.put(budget_order("c", timeline.now))
    second.refresh()
    assert [order.id for order in ask(second, "shop", known)[1].orders] == ["c"]


def test_only_a_guard_that_asks_for_changes_is_sent_them(start):
    server = start()
    server.stores.orders.put(*(budget_order(name, server.now) for name in "abc"))
    known = server.wait(1).get("/v1/orders", service="shop")["version"]
    server.stores.orders.put(budget_order("d", server.now))
    server.stores.orders.withdraw(["a"], server.now)
    changes = server.wait(1).get("/v1/orders", service="shop", known=known, changes=1)
    assert ([order["id"] for order in changes["orders"]], changes["removed"]) == (["d"], ["a"])
    for query in ({"known": known}, {"known": "of another store", "changes": 1}):
        whole = server.get("/v1/orders", service="shop", **query)
        assert ([order["id"] for order in whole.pop("orders")], whole) == (list("bcd"), {"version": changes["version"]})


def test_one_more_tenant_over_a_budget_writes_one_alert_and_one_order(start, monkeypatch):
    server, written = (
        start(custom_rules=[BUDGET | {"stop": True}], rules={"cost_per_trace": {"enabled": False}}, **MODEL),
        [],
    )
    server.send(*(request(server, f"tenant {number}", 11) for number in range(20))).wait(5)
    insert = server.stores.database.insert
    monkeypatch.setattr(
        server.stores.database, "insert", lambda table, rows: (written.extend([table] * len(rows)), insert(table, rows))
    )
    server.send(request(server, "one more", 11)).wait(10, every=5)
    assert (written.count("orders"), written.count("alert_records")) == (1, 1)
    assert len(server.get("/v1/orders", service="shop")["orders"]) == 21


def test_orders_that_format_13_kept_in_notes_stay_in_force(start):
    server = start()
    database, kept = server.stores.database, budget_order("kept", server.now, alert_id="alert")
    notes = Notes(database, "order", StoredOrder)
    for order in (budget_order("withdrawn", server.now), budget_order("withdrawn", server.now, expires=1), kept):
        notes.put(order.id, order, order.expires)
    for statement in (*ORDERS, *ORDERS):  # a crash can repeat a step
        database.command(render(statement, database))
    server.restart()
    assert [order["id"] for order in server.get("/v1/orders", service="shop")["orders"]] == ["kept"]
    assert server.stores.orders.of_alerts(["alert"]) == server.stores.orders.naming(["kept"]) == [kept]
    assert not notes.all()


def test_an_order_is_deleted_once_it_has_been_expired_for_as_long_as_facts_are_kept(start):
    server = start(retention={"content_days": 1, "facts_days": 2})
    server.stores.orders.put(budget_order("old", server.now, expires=server.now + 1), budget_order("new", server.now))
    server.wait(3 * DAY).alerting.expire()
    assert [order.id for order in server.stores.orders.all()] == ["new"]
