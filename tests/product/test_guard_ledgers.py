"""Ledgers on a Redis that stalls or is a cluster, and those that a release has written."""

import json
import sqlite3
import time
from contextlib import ExitStack, closing

import pytest
import redis

from loopwatch import Guard, RedisLedger, SQLiteLedger
from loopwatch.guard import redis_ledger
from tests.support.guarded_agents import EVERYWHERE, in_own_loop
from tests.support.recordings import DATA
from tests.support.redis_servers import RedisServer
from tests.support.scenes import play
from tests.support.scripts import Script
from tests.support.servers import eventually, free_port

ONCE, REFUND = {"refund": ["order_id"]}, ("refund", {"order_id": 17})


@pytest.fixture
def server(tmp_path):
    with RedisServer(tmp_path) as server:
        yield server


@pytest.fixture
def impatient(server, monkeypatch):
    """A ledger that is connected, so that a stalled server has its next command waiting."""
    monkeypatch.setattr(redis_ledger, "SOCKET_TIMEOUT", 0.25)
    ledger = RedisLedger(server.url)
    assert ledger.get("nothing") is None
    return ledger


def refund(order_id: int) -> str:
    """Refund an order."""
    return "refunded now"


def send_email(to: str) -> str:
    """Send an email."""
    return "sent now"


@pytest.mark.parametrize("agent", EVERYWHERE)
def test_a_claim_that_a_stalled_redis_did_not_answer_is_withdrawn(agent, server, impatient, monkeypatch):
    monkeypatch.setattr(redis_ledger, "UNCONFIRMED_LIFETIME", 600)
    guard, script = Guard(once=ONCE, ledger=impatient), Script([REFUND])
    with server.stalled():
        assert "ledger_unavailable" in play(agent(guard, script, [refund]))
    assert "refunded now" in play(agent(Guard(once=ONCE, ledger=RedisLedger(server.url)), script, [refund]))


def test_a_claim_lapses_if_its_worker_ends_before_it_can_withdraw_it(server, impatient, monkeypatch):
    monkeypatch.setattr(redis_ledger, "UNCONFIRMED_LIFETIME", 1)
    monkeypatch.setattr(impatient, "_withdraw_later", lambda *claim: None)
    with server.stalled():
        assert Guard(once=ONCE, ledger=impatient).call(*REFUND, list)["loopwatch_guard"] == "ledger_unavailable"
    assert eventually(server.client.keys)
    assert Guard(once=ONCE, ledger=RedisLedger(server.url)).call(*REFUND, lambda: "ran") == "ran"


def test_a_stalled_worker_withdraws_no_claim_of_another(server, impatient):
    assert RedisLedger(server.url).claim("once:17") is None
    with server.stalled(), pytest.raises(redis.TimeoutError):
        impatient.claim("once:17")
    assert eventually(lambda: "cmdstat_eval" in server.client.info("commandstats"))
    assert round(server.client.ttl("loopwatch:call:once:17") / 86400) == 30


def test_a_write_during_which_redis_stalls_never_runs_again(server, impatient):
    guard = Guard(once=ONCE, ledger=impatient, wait=0)
    with ExitStack() as stall:
        assert guard.call(*REFUND, lambda: stall.enter_context(server.stalled()) or "ran") == "ran"
    assert guard.fresh().call(*REFUND, list)["executed"] is False


def test_each_call_runs_once_on_a_redis_cluster(tmp_path):
    with ExitStack() as running:
        nodes, buses = [], [free_port() for _ in range(3)]
        for bus, slots in zip(buses, [(0, 5460), (5461, 10922), (10923, 16383)], strict=True):
            options = "--cluster-enabled", "yes", "--cluster-port", str(bus), "--cluster-config-file", f"{bus}.conf"
            nodes.append(node := running.enter_context(RedisServer(tmp_path, *options)))
            node.client.execute_command("CLUSTER ADDSLOTSRANGE", *slots)
            node.client.execute_command("CLUSTER MEET", "127.0.0.1", nodes[0].port, buses[0])
        assert eventually(lambda: all(node.client.cluster("INFO")["cluster_state"] == "ok" for node in nodes))
        ran = []
        for node in nodes:
            guard = Guard(once=ONCE, ledger=RedisLedger(node.url))
            for n in range(20):
                guard.fresh().call("refund", {"order_id": n}, lambda n=n: ran.append(n))
                guard.fresh().call("get", {"n": n}, lambda n=n: ran.append(n), "call_Jq3fA81xZk0pLm2nQr5sTu7v")
        assert ran == sorted([*range(20)] * 2)
        assert all(node.client.dbsize() for node in nodes)


@pytest.mark.parametrize("kind", ["sqlite", "redis"])
def test_what_version_2f9041b_has_recorded_still_holds(kind, tmp_path, request):
    """It ran these scripts, had one refund time out, and was killed in another."""
    stored = json.loads((DATA / "ledgers/2f9041b.json").read_text())
    entries = {key: json.dumps(entry | {"started": time.time()}) for key, entry in stored.items()}
    if kind == "redis":
        server = request.getfixturevalue("server")
        server.client.mset({f"loopwatch:call:{key}": entry for key, entry in entries.items()})
        ledger = RedisLedger(server.url)
    else:
        with closing(sqlite3.connect(tmp_path / "db")) as database, database:
            database.execute("CREATE TABLE calls (key TEXT PRIMARY KEY, at REAL, entry TEXT)")
            database.executemany("INSERT INTO calls VALUES (?, unixepoch(), ?)", entries.items())
        ledger = SQLiteLedger(tmp_path / "db")

    def told(agent, conversation, *calls, cached=False):
        guard = Guard(once=ONCE, ledger=ledger, conversation=conversation, wait=0)
        return play(agent(guard, Script(calls, cached=cached), [refund, send_email]))

    for n, agent in enumerate(EVERYWHERE):
        call = "refund", {"order_id": n}
        replayed = told(agent, agent.__name__, call, ("send_email", {"to": "ada"}), cached=True)
        assert f"receipt {n}" in replayed and ("sent then" in replayed or agent is in_own_loop)  # that has no ids
        asked_anew = told(agent, agent.__name__, call)
        assert f"receipt {n}" in asked_anew and "Not run" in asked_anew
        assert "already_executed" in told(agent, "another", call)
    for order in ("timed out", "killed"):
        assert "outcome_unknown" in told(in_own_loop, None, ("refund", {"order_id": order}))
