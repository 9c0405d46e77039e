"""Stops, pauses and budgets from a real server, to agents whose only guard is `instrument(guard=...)`."""

import json
from datetime import datetime

import pytest

from tests.product.test_obeying import FINISHED, SETTINGS, STOPPED, TOKENS, each_of, stopping, wait_for_state, worker
from tests.support.agents import FRAMEWORKS
from tests.support.obeying_agents import HELD_AT
from tests.support.scripted_model import FINAL_TEXT
from tests.support.servers import Server, eventually, python
from tests.support.task_model import TaskModel

pytestmark = pytest.mark.slow
AGENTS = [*FRAMEWORKS, "bare"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("obeying"), **TOKENS)
    (server.folder / "loopwatch.yaml").write_text(SETTINGS + "services: {desk: {rules: {tool_loop: {stop: true}}}}")
    with server:
        yield server


@pytest.fixture(scope="module")
def shop(server):
    with worker(server, "frameworks", "clients") as running:
        yield running


@pytest.mark.parametrize("root", [{"user.id": "ada"}, None], ids=["in one trace", "with no span around"])
def test_a_stop_ends_its_run_and_its_neighbour_goes_on(server, shop, model, root):
    loops, neighbours = (each_of(AGENTS, model, scenario, guard=None) for scenario in ("loop", "healthy"))
    with stopping(server, shop, len(AGENTS)) as paths:
        for agent in AGENTS:
            pair = {name: each for name, each in (loops | neighbours).items() if each["agent"] == agent}
            shop.tell("start", runs=pair, root=root)
    assert shop.tell("release") == dict.fromkeys(loops, STOPPED) | dict.fromkeys(neighbours, FINISHED)
    assert [model.calls_served(each["url"]) for each in loops.values()] == [HELD_AT] * len(AGENTS)
    wait_for_state(server, paths, "stopped")
    if not root:  # the final answer is no model call, and is in no run of its own
        counts = [HELD_AT] * len(AGENTS) + [HELD_AT + 1] * len(AGENTS)
        eventually(
            lambda: sorted(run["llm_calls"] for run in server.get("/api/traces")["traces"] if not run["user"]) == counts
        )


def test_a_pause_refuses_new_runs_until_it_is_lifted(server, shop, model):
    assert shop.run(each_of(["bare"], model, "healthy", guard=None)) == {"bare healthy": FINISHED}
    with shop.hearing():
        eventually(lambda: server.http.post("/api/services/shop/pause").is_success)
    try:
        ended = shop.run(new := each_of(AGENTS, model, "loop", guard=None))
    finally:
        with shop.hearing():
            server.http.post("/api/services/shop/resume").raise_for_status()
    [answer] = {answer for answer, _ in ended.values()}
    assert "paused" in answer and [model.calls_served(each["url"]) for each in new.values()] == [0] * len(new)
    assert shop.run(each_of(["bare"], model, "healthy", guard=None)) == {"bare healthy": FINISHED}


def test_a_budget_refuses_its_tenant_and_no_other(server, shop, model):
    with shop.hearing():
        shop.run(each_of(["bare"], model, "healthy", guard=None), root={"tenant.id": "acme"})
    ended = shop.run(each_of(AGENTS, model, "healthy", guard=None), root={"tenant.id": "acme"})
    [answer] = {answer for answer, _ in ended.values()}
    assert "spending limit" in answer
    assert shop.run(each_of(["bare"], model, "healthy", guard=None), root={"tenant.id": "beta"}) == {
        "bare healthy": FINISHED
    }


def test_a_run_with_an_adapter_is_stopped_by_that_alone(server, shop, model):
    with stopping(server, shop, len(FRAMEWORKS)) as paths:
        shop.tell("start", runs=(loops := each_of(FRAMEWORKS, model, "loop")))
    assert shop.tell("release") == dict.fromkeys(loops, STOPPED)
    wait_for_state(server, paths, "stopped")


LOOPS_BESIDE_A_NEIGHBOUR = """
import asyncio, json, sys, loopwatch
from tests.support.bare_loops import BareLoop, no_orders

loopwatch.instrument("desk", guard=loopwatch.Guard(ignore=["lookup_orders"], circles=False))


async def slowly(**given):
    await asyncio.sleep(0.2)
    return no_orders(**given)


async def main():
    looping, neighbour = (BareLoop(sys.argv[1], is_async=True, tool=slowly) for _ in range(2))
    await neighbour.run("healthy task 1", turns=2)
    print(json.dumps([await looping.run("loop task 2"), await neighbour.run("")]))


asyncio.run(main())
"""


def test_a_rule_stops_a_bare_loop_within_three_seconds(server):
    with TaskModel() as llm:
        done = python("-c", LOOPS_BESIDE_A_NEIGHBOUR, llm.url, LOOPWATCH_ENDPOINT=server.url, **TOKENS)
    assert json.loads(done.stdout) == ["Stopped by Loopwatch: this run broke a rule that stops it.", FINAL_TEXT]
    [alert] = server.alerts(service="desk")
    wait_for_state(server, [path := f"/api/alerts/{alert['id']}"], "stopped")
    raised, stopped = map(datetime.fromisoformat, (alert["created_at"], server.get(path)["stop"]["stopped_at"]))
    assert (stopped - raised).total_seconds() < 3
