"""Stops, pauses and budgets, from a real server to real agents in other processes."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest

from tests.support.agents import FRAMEWORKS
from tests.support.obeying_agents import HELD_AT
from tests.support.scripted_model import FINAL_TEXT
from tests.support.servers import ROOT, Server, environment, eventually, loopwatch, python
from tests.support.story import Story

pytestmark = pytest.mark.slow

STOPPED = ["Stopped by Loopwatch: an operator stopped this run.", HELD_AT]
FINISHED = [FINAL_TEXT, 4]
AGENTS = [*FRAMEWORKS, "by_hand"]
TOKENS = {"LOOPWATCH_INGEST_TOKEN": "ingest-0123456789abcdef", "LOOPWATCH_ADMIN_TOKEN": "admin-0123456789abcdef"}
SETTINGS = """
custom_rules:
  - {name: tenants, spend_by: tenant.id, limits: {acme: 0.0005}, window: month, stop: true}
  - {name: people, spend_by: user, limits: {ana: 0.0005}, window: month, stop: true}
"""


class Worker:
    def __init__(self, process):
        self._process = process

    def tell(self, command, **options):
        print(json.dumps([command, options]), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())

    def run(self, runs, root=None):
        self.tell("start", runs=runs, root=root)
        return self.tell("release")

    @contextmanager
    def hearing(self, changes=1):
        """Waits for it to hear of what is ordered or withdrawn inside."""
        before = set(self.tell("heard"))
        yield
        eventually(lambda: len(before ^ set(self.tell("heard"))) >= changes)


@contextmanager
def worker(server, *set_up):
    variables = environment(LOOPWATCH_ENDPOINT=server.url, OPENAI_AGENTS_DISABLE_TRACING="")
    variables["LOOPWATCH_INGEST_TOKEN"] = TOKENS["LOOPWATCH_INGEST_TOKEN"]
    command = [sys.executable, "-m", "tests.support.obeying_agents", "shop", *set_up]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=ROOT, env=variables, **pipes) as process:
        try:
            yield Worker(process)
        finally:
            process.kill()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("obeying"), **TOKENS)
    (server.folder / "loopwatch.yaml").write_text(SETTINGS)
    with server:
        yield server


@pytest.fixture(scope="module")
def shop(server):
    with worker(server, "frameworks") as running:
        yield running


@contextmanager
def stopping(server, shop, loops=1):
    """Stops the runs that begin to loop inside. The list that it gives then holds their alerts' paths."""
    before, paths = {alert["id"] for alert in server.alerts()}, []
    yield paths

    def new():
        found = [alert["id"] for alert in server.alerts(rule="tool_loop") if alert["id"] not in before]
        return found if len(found) >= loops else None

    paths += [f"/api/alerts/{each}" for each in eventually(new)]
    with shop.hearing(loops):
        for path in paths:
            server.http.post(f"{path}/stop").raise_for_status()


def wait_for_state(server, paths, state):
    eventually(lambda: all(server.get(path)["stop"]["state"] == state for path in paths))


def each_of(agents, model, scenario, **options):
    return {f"{agent} {scenario}": {"agent": agent, "url": model.url(scenario), **options} for agent in agents}


def test_a_stop_ends_its_run_and_neither_its_neighbours_nor_the_next_task(server, shop, model):
    named = {"guard": {"conversation": "one"}}
    loops, neighbours = (each_of(AGENTS, model, scenario, **named) for scenario in ("loop", "healthy"))
    with stopping(server, shop, len(AGENTS)) as paths:
        for agent in AGENTS:
            pair = {name: each for name, each in (loops | neighbours).items() if each["agent"] == agent}
            shop.tell("start", runs=pair, root={"session.id": agent})
    assert shop.tell("release") == dict.fromkeys(loops, STOPPED) | dict.fromkeys(neighbours, FINISHED)
    assert [model.calls_served(each["url"]) for each in loops.values()] == [HELD_AT] * len(AGENTS)
    wait_for_state(server, paths, "stopped")
    following = each_of(AGENTS, model, "healthy", **named)
    assert shop.run(following, root={"session.id": AGENTS[0]}) == dict.fromkeys(following, FINISHED)


def test_a_run_that_is_split_over_traces_is_stopped_and_one_that_observes_goes_on(server, shop, model):
    split = each_of(["by_hand", "trace_per_turn"], model, "loop")
    with stopping(server, shop, 2) as paths:
        shop.tell("start", runs=split)
    with stopping(server, shop) as observed:
        shop.tell("start", runs=each_of(["pydantic_ai"], model, "loop", guard={"observe": True}))
    assert shop.tell("release") == dict.fromkeys(split, STOPPED) | {"pydantic_ai loop": [FINAL_TEXT, 5]}
    wait_for_state(server, paths, "stopped")
    wait_for_state(server, observed, "observes")


def test_a_write_that_the_guard_answers_counts_as_prevented_under_the_applications_own_span(server, shop, model):
    for agent in FRAMEWORKS:
        shop.run(each_of([agent], model, "twice", guard={"writes": ["lookup_orders"]}), root={"user.id": agent})

    def counts():
        ended = (each for each in server.get("/api/traces")["traces"] if each["user"] in FRAMEWORKS)
        return {each["user"]: (each["tool_calls"], each["prevented_calls"]) for each in ended}

    eventually(lambda: len(counts()) == len(FRAMEWORKS))
    assert counts() == dict.fromkeys(FRAMEWORKS, (2, 2))


def test_a_pause_ends_runs_and_refuses_new_ones_until_it_is_lifted(server, shop, model):
    running, new = each_of(AGENTS, model, "healthy"), each_of([*AGENTS, "openai_streamed"], model, "loop")
    shop.tell("start", runs=running)
    with shop.hearing():
        server.http.post("/api/services/shop/pause").raise_for_status()
    try:
        ended = shop.run(new)
    finally:
        with shop.hearing():
            server.http.post("/api/services/shop/resume").raise_for_status()
    [answer] = {answer for answer, _ in ended.values()}
    assert answer.startswith("Stopped by Loopwatch: ") and "paused" in answer
    assert [model.calls_served(each["url"]) for each in new.values()] == [0] * len(new)
    assert shop.run(each_of(["openai_agents"], model, "healthy")) == {"openai_agents healthy": FINISHED}


def test_a_budget_ends_and_refuses_the_runs_of_a_tenant_that_only_the_open_root_names(server, shop, model):
    running, new = each_of(AGENTS, model, "healthy"), each_of(AGENTS, model, "loop")
    with shop.hearing():
        shop.tell("start", runs=running, root={"tenant.id": "acme"})
    shop.tell("start", runs={"other": {"agent": "langgraph", "url": model.url("healthy")}}, root={"tenant.id": "beta"})
    ended = shop.run(new, root={"tenant.id": "acme"})
    assert ended.pop("other") == FINISHED
    [answer] = {answer for answer, _ in ended.values()}
    assert answer.startswith("Stopped by Loopwatch: ") and "spending limit" in answer
    assert [model.calls_served(each["url"]) for each in new.values()] == [0] * len(new)


def test_a_budget_refuses_the_first_call_of_a_user_whom_identify_names(server, shop, model):
    def of(user, runs):
        return {name: options | {"identity": {"user": user}} for name, options in runs.items()}

    new = of("ana", each_of(AGENTS, model, "loop"))
    with shop.hearing():
        shop.tell("start", runs=of("ana", each_of(AGENTS, model, "healthy")))
    ended = shop.run(new | of("bo", {"other": {"agent": "langgraph", "url": model.url("healthy")}}))
    assert ended.pop("other") == FINISHED
    assert all("spending limit" in answer for answer, _ in ended.values())
    assert [model.calls_served(each["url"]) for each in new.values()] == [0] * len(new)


HANDS_ERRORS_TO_THE_MODEL = """
import itertools, time, loopwatch
from opentelemetry import trace

loopwatch.instrument("crew")
tracer, lookup, refused = trace.get_tracer("app"), loopwatch.Guard().tool(lambda order: order), 0
chat = {"gen_ai.operation.name": "chat", "gen_ai.request.model": "gpt-4o", "gen_ai.usage.input_tokens": 400_000}
with tracer.start_as_current_span("task"):
    for order in itertools.takewhile(lambda _: refused < 3, range(400)):
        with tracer.start_as_current_span("chat", attributes=chat):
            time.sleep(0.1)
        try:
            with tracer.start_as_current_span("tool", attributes={"gen_ai.tool.name": "lookup"}):
                lookup(order)
        except Exception:
            refused += 1
"""


def test_a_run_that_hands_the_guards_exception_to_its_model_is_not_stopped(server):
    with ThreadPoolExecutor() as pool:
        agent = pool.submit(python, "-c", HANDS_ERRORS_TO_THE_MODEL, LOOPWATCH_ENDPOINT=server.url, **TOKENS)
        [alert] = eventually(lambda: server.alerts(service="crew", rule="cost_per_trace"))
        server.http.post(f"/api/alerts/{alert['id']}/stop").raise_for_status()
        agent.result()
    eventually(lambda: "has ended since" in server.get(f"/api/alerts/{alert['id']}")["stop"]["detail"])
    done = loopwatch("stop", alert["id"], "--url", server.url, **TOKENS)
    assert done.returncode == 1 and "2 model calls and 2 tool calls, and spent $2.00" in done.stdout


def test_a_poll_that_was_hung_up_on_is_no_listener(server):
    agent = {"Authorization": f"Bearer {TOKENS['LOOPWATCH_INGEST_TOKEN']}"}
    server.http.post("/v1/traces", json=Story("desk").finish().otlp(), headers=agent).raise_for_status()
    eventually(lambda: server.http.post("/api/services/desk/pause").is_success)
    known = server.http.get("/v1/orders?service=desk", headers=agent).json()["version"]
    with pytest.raises(httpx.ReadTimeout):
        server.http.get(f"/v1/orders?service=desk&known={known}&wait=50", headers=agent, timeout=0.3)
    eventually(lambda: [each["guards_listening"] for each in server.get("/api/pauses")["pauses"]] == [0])


def test_a_new_worker_obeys_from_its_first_step_and_keeps_what_it_heard_when_the_server_is_gone(server, shop, model):
    run = {"agent": "by_hand", "url": model.url("loop")}
    with stopping(server, shop) as paths:
        [[messages, _]] = shop.run({"first": run | {"turns": 4}}).values()
    history = {"agent": "taken_over", "call_id": messages[2]["tool_call_id"]}
    taken_over = {each: history | {"framework": each, "url": model.url("loop")} for each in FRAMEWORKS}
    with worker(server, "no-content") as other:
        assert other.run({"on": run | {"messages": messages}}) == {"on": [STOPPED[0], 0]}
        wait_for_state(server, paths, "stopped")
        assert shop.run(taken_over) == {each: [STOPPED[0], 0] for each in FRAMEWORKS}
        next_task = {"agent": "by_hand", "url": model.url("loop")}
        with stopping(server, other):
            other.tell(
                "start", runs={"next": next_task | {"messages": [*messages, {"role": "user", "content": "And?"}]}}
            )
        server.kill()
        assert other.run(each_of(["by_hand"], model, "healthy")) == {"next": STOPPED, "by_hand healthy": FINISHED}
