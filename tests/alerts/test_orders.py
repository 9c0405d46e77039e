"""What guards hear at /v1/orders."""

import time
from concurrent.futures import ThreadPoolExecutor

from loopwatch_alerts.model.orders import StoredOrder
from loopwatch_collector.model.orders import MAX_POLLED_SERVICES

INGEST, ADMIN = "ingest-" + "i" * 30, "admin-" + "a" * 30


def heard(server, service="shop"):
    return server.get("/v1/orders", service=service).get("orders", [])


def pause(server, service="shop"):
    server.stores.orders.put(StoredOrder(id=service, kind="pause", reason="", service=service, created=server.now))
    server.alerting.board.refresh()


def waiting(server, pool, service):
    known, before = server.get("/v1/orders", service=service)["version"], server.alerting.board.listeners
    answer = pool.submit(server.http.get, "/v1/orders", params={"service": service, "known": known, "wait": 20})
    while server.alerting.board.listeners == before and not answer.done():
        time.sleep(0.005)
    return answer


def test_a_budget_order_reaches_the_services_of_its_patterns_until_it_expires_or_is_withdrawn(start):
    server = start()
    given = {"kind": "budget", "reason": "spent", "keys": ("k",), "attribute": "tenant.id", "created": server.now}
    server.stores.orders.put(
        StoredOrder(id="a", service_patterns=("sh*",), expires=server.now + 60, by="a rule", **given),
        StoredOrder(id="b", **given),
    )
    server.wait(10).restart()
    told = {"kind": "budget", "reason": "spent", "keys": ["k"], "attribute": "tenant.id"}
    assert heard(server) == [{"id": "a", **told, "seconds_left": 50}, {"id": "b", **told}]
    assert [order["id"] for order in heard(server, "desk")] == ["b"]
    server.stores.orders.withdraw(["b"], server.now)
    assert heard(server.wait(50)) == []


def test_a_waiting_guard_is_woken_by_its_own_orders_and_by_a_shutdown(start):
    server = start()
    known = server.get("/v1/orders", service="shop")["version"]
    assert server.http.get("/v1/orders", params={"service": "shop", "known": known, "wait": 0.01}).status_code == 304
    with ThreadPoolExecutor() as pool:
        shop, desk = waiting(server, pool, "shop"), waiting(server, pool, "desk")
        pause(server)
        assert [order["kind"] for order in shop.result().json()["orders"]] == ["pause"]
        assert not desk.done()
        server.alerting.board.close()
        assert desk.result().status_code == 503


def test_the_ingest_token_hears_orders_and_can_do_nothing_else(start):
    server = start(ingest_token=INGEST, admin_token=ADMIN)
    agent = {"Authorization": f"Bearer {INGEST}"}
    assert server.http.get("/v1/orders?service=shop", headers=agent).status_code == 200
    assert server.http.get("/v1/orders?service=shop").status_code == 401
    assert server.http.get("/v1/orders", headers=agent).status_code == 400
    assert server.http.post("/v1/orders", json={"shop": ""}, headers=agent).status_code == 200
    assert server.http.post("/v1/orders", json={"shop": ""}).status_code == 401
    assert server.http.delete("/v1/orders", headers=agent).status_code != 200


def test_a_gateway_hears_the_changes_of_many_services_in_one_request(start):
    server = start()
    first = server.http.post("/v1/orders", json={"shop": "", "desk": ""}).json()
    known = {service: orders["version"] for service, orders in first.items()}
    assert known.keys() == {"shop", "desk"} and server.alerting.board.has_listener("desk")
    assert server.http.post("/v1/orders", json=known).json() == {}
    pause(server)
    [(service, changes)] = server.http.post("/v1/orders", json=known).json().items()
    assert (service, changes["since"], changes["orders"][0]["kind"]) == ("shop", known["shop"], "pause")
    for wrong in (["shop"], dict.fromkeys(map(str, range(MAX_POLLED_SERVICES + 1)), "")):
        assert server.http.post("/v1/orders", json=wrong).status_code == 400


def test_without_tokens_orders_are_told_only_to_localhost(start):
    assert start().http.get("/v1/orders?service=shop", headers={"Host": "example.test"}).status_code == 403


def test_erasing_a_service_removes_its_orders(start):
    server = start()
    pause(server)
    pause(server, "desk")
    server.http.post("/api/erase", json={"kind": "service", "name": "shop"}).raise_for_status()
    assert [order.service for order in server.stores.orders.all()] == ["desk"]
    assert heard(server.wait(1)) == []
