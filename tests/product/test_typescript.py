"""The TypeScript package, installed from its tarball, against a real server, a real Redis and a scripted model."""

import json
import re
import shutil
import subprocess
from contextlib import contextmanager

import pytest

from loopwatch import Guard, RedisLedger
from tests.support import scripted_model
from tests.support.programs import program
from tests.support.redis_servers import RedisServer
from tests.support.scripted_model import FINAL_TEXT
from tests.support.servers import ROOT, Server, environment, eventually, run
from tests.support.story import new_id

pytestmark = pytest.mark.slow

PACKAGE = ROOT / "clients/typescript"
TOKENS = {"LOOPWATCH_INGEST_TOKEN": "ingest-0123456789abcdef", "LOOPWATCH_ADMIN_TOKEN": "admin-0123456789abcdef"}
SETTINGS = """
rules:
  tool_loop: {stop: true}
custom_rules:
  - {name: tenants, spend_by: tenant.id, limits: {acme: 0.0005}, window: month, stop: true}
"""
BY_A_RULE = "Stopped by Loopwatch: this run broke a rule that stops it."
USD_PER_CALL = 0.00018  # gpt-4o-mini's list price for the scripted tokens
CALL_ID = "call_Jq3fK9xLm2PzT7vWb4NcYd8R"


def succeed(*command, cwd):
    done = run(*command, cwd=cwd, timeout=300, npm_config_update_notifier="false")
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture(scope="module")
def application(tmp_path_factory):
    """A project that has installed the tarball, and compiled the worker and the guide's code against its types."""
    npm, folder = program("npm"), tmp_path_factory.mktemp("application")
    succeed("make", "clients/typescript/node_modules/.installed", cwd=ROOT)
    succeed(npm, "pack", "--pack-destination", folder, cwd=PACKAGE)
    pinned = json.loads((PACKAGE / "package.json").read_text())["devDependencies"]
    wanted = [f"{name}@{pinned[name]}" for name in ("ai", "@ai-sdk/openai", "zod", "@types/node")]
    (folder / "package.json").write_text('{"type": "module"}')
    succeed(npm, "install", "--no-audit", "--prefer-offline", *folder.glob("*.tgz"), *wanted, cwd=folder)
    shutil.copy(PACKAGE / "test/worker.ts", folder)
    guide = (ROOT / "docs/guides/guard-a-typescript-agent.md").read_text()
    (folder / "guide.ts").write_text("".join(re.findall(r"^```ts\n(.*?)^```", guide, re.M | re.S)))
    options = "--strict", "--skipLibCheck", "--module", "nodenext", "--types", "node"
    succeed(PACKAGE / "node_modules/.bin/tsc", *options, "worker.ts", "guide.ts", cwd=folder)
    return folder


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("typescript"), **TOKENS)
    (server.folder / "loopwatch.yaml").write_text(SETTINGS)
    with server:
        yield server


class Worker:
    def __init__(self, process):
        self._process = process
        assert process.stdout.readline() == "ready\n"

    def start(self, *tasks, root=None):
        print(json.dumps({"tasks": tasks, "root": root}), file=self._process.stdin, flush=True)

    def results(self):
        return json.loads(self._process.stdout.readline())

    def run(self, *tasks, root=None):
        self.start(*tasks, root=root)
        return self.results()

    def answers(self, *tasks, root=None):
        return [result["answer"] for result in self.run(*tasks, root=root)]


@pytest.fixture(scope="module")
def worker(application, server):
    @contextmanager
    def start(service, *arguments, **variables):
        variables |= {"LOOPWATCH_ENDPOINT": server.url, "OTEL_SERVICE_NAME": service}
        variables["LOOPWATCH_INGEST_TOKEN"] = TOKENS["LOOPWATCH_INGEST_TOKEN"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        command = [program("node"), "worker.js", *arguments]
        with subprocess.Popen(command, cwd=application, env=environment(**variables), **pipes) as process:
            try:
                yield Worker(process)
                process.stdin.close()
                assert process.wait(10) == 0  # neither its long poll nor Redis keeps it alive
            finally:
                process.kill()

    return start


def seconds_to_stop(result):
    """From the call that makes it a loop."""
    return (result["endedAt"] - result["executedAt"][2]) / 1000


def wait_until_stopped(server, service, loops):
    def states():
        alerts = server.alerts(service=service, rule="tool_loop")
        return [server.get(f"/api/alerts/{alert['id']}")["stop"]["state"] for alert in alerts]

    eventually(lambda: states() == ["stopped"] * loops)


def traces_of(server, service):
    return server.get("/api/traces", service=service)["traces"]


def spent(server, service):
    return sum(trace["cost_usd"] or 0 for trace in traces_of(server, service))


def test_loops_are_stopped_within_three_seconds_and_their_neighbours_go_on(server, worker, model):
    def loop(style):
        return {"url": model.url("long_loop"), "style": style, "toolMs": 250}

    def neighbour():
        return {"url": model.url("healthy"), "outlasts": True}

    with worker("shop") as shop:
        in_one_trace = shop.run(loop("generate"), neighbour(), root={"job": "one"})
        apart = shop.run(loop("stream"), loop("step_by_step"), loop("plain_loop"), neighbour())
    results = [*in_one_trace, *apart]
    assert [result["answer"] for result in results] == [BY_A_RULE, FINAL_TEXT, *[BY_A_RULE] * 3, FINAL_TEXT]
    assert max(seconds_to_stop(result) for result in results if result["answer"] == BY_A_RULE) < 3
    wait_until_stopped(server, "shop", loops=4)
    requests = sum(len(result["requests"]) for result in results)
    eventually(lambda: spent(server, "shop") == pytest.approx(requests * USD_PER_CALL))
    assert sum(trace["llm_calls"] for trace in traces_of(server, "shop")) == requests


def test_with_content_off_a_loop_is_stopped_and_a_call_with_new_results_is_not(server, worker, model):
    with worker("private", LOOPWATCH_CONTENT="false") as private:
        loop = {"url": model.url("long_loop"), "toolMs": 250}
        assert private.answers(loop, {"style": "plain_poll"}) == [BY_A_RULE, FINAL_TEXT]
    wait_until_stopped(server, "private", loops=1)
    assert spent(server, "private") > 0


def test_a_pause_refuses_a_new_process_until_it_is_lifted(server, worker, model):
    with worker("paused") as before:
        assert before.answers({"url": model.url("text")}) == [FINAL_TEXT]
    eventually(lambda: server.http.post("/api/services/paused/pause").is_success)
    url = model.url("healthy")
    with worker("paused") as paused:
        answers = paused.answers({"url": url}, {"url": url, "style": "stream"})
        assert answers == ["Stopped by Loopwatch: this service is paused."] * 2 and model.calls_served(url) == 0
        server.http.post("/api/services/paused/resume").raise_for_status()
        eventually(lambda: paused.answers({"url": model.url("text")}) == [FINAL_TEXT])


def test_a_budget_refuses_its_tenant_and_no_other(worker, model):
    refused = "Stopped by Loopwatch: the spending limit has been reached."
    with worker("tenants") as tenants:
        # Only the root names the tenant, and it is still open.
        slow = ({"url": model.url("healthy"), "toolMs": 2000} for _ in range(3))
        assert tenants.answers(*slow, root={"tenant.id": "acme"}) == [refused] * 3
        tasks = [{"url": model.url("text"), "attributes": {"tenant.id": tenant}} for tenant in ("acme", "beta")]
        assert tenants.answers(*tasks) == [refused, FINAL_TEXT]
        assert model.calls_served(tasks[0]["url"]) == 0


def test_a_guarded_healthy_run_is_unchanged_and_the_server_shows_it(server, worker, model):
    cases = [(scenario, style) for scenario in ("healthy", "parallel") for style in ("generate", "stream")]
    tasks = [
        {"url": model.url(scenario), "style": style, "user": new_id(), "conversation": new_id()}
        for scenario, style in cases
    ]

    def exchanges(*arguments):
        for task in tasks:  # so that the model gives the same ids again
            scripted_model.ledgers.pop(task["url"].split("/")[3], None)
        with worker("healthy", *arguments) as running:
            return [(result["requests"], result["answer"], len(result["executedAt"])) for result in running.run(*tasks)]

    bare = exchanges("bare")
    assert [(len(requests), *rest) for requests, *rest in bare] == [(5, FINAL_TEXT, 4)] * 2 + [(2, FINAL_TEXT, 3)] * 2
    assert exchanges() == bare
    eventually(lambda: spent(server, "healthy") == pytest.approx(14 * USD_PER_CALL))
    for task, (requests, _, executions) in zip(tasks, bare, strict=True):
        [trace] = server.get("/api/traces", conversation=task["conversation"])["traces"]
        assert (trace["user"], trace["llm_calls"], trace["tool_calls"]) == (task["user"], len(requests), executions)
    assert server.alerts(service="healthy") == []


def test_node_and_python_workers_refund_once_between_them(server, worker, model, tmp_path):
    with (
        RedisServer(tmp_path) as redis,
        worker("refunds", REDIS_URL=redis.url) as one,
        worker("refunds", REDIS_URL=redis.url) as other,
    ):

        def deliver_twice(first, second):
            one.start(first | {"toolMs": 200})
            other.start(second | {"toolMs": 200})
            results = [*one.results(), *other.results()]
            assert sum(len(result["executedAt"]) for result in results) == 1
            return [result["answer"] for result in results]

        job = {"conversation": "job-1", "refund": {"order": "A1", "id": CALL_ID}}
        assert deliver_twice(job, job) == [{"refunded": "A1"}] * 2
        # Each worker's model asks for the write under an id of its own.
        agents = ({"url": model.url("cached_tokens"), "conversation": "job-2"} for _ in range(2))
        assert deliver_twice(*agents) == [FINAL_TEXT] * 2
        eventually(lambda: sum(trace["prevented_calls"] for trace in traces_of(server, "refunds")) == 2)

        python = Guard(once={"refund": ["order"]}, ledger=RedisLedger(redis.url))
        assert python.fresh("job-1").call("refund", {"order": "A1"}, pytest.fail, CALL_ID) == {"refunded": "A1"}
        repeated = python.fresh("job-1").call("refund", {"order": "A1"}, pytest.fail)
        assert repeated["first_result"] == '{"refunded": "A1"}'
        python.fresh("job-3").call("refund", {"order": "B2"}, lambda: "by Python")
        [answer] = one.answers({"conversation": "job-3", "refund": {"order": "B2", "id": new_id()}})
        assert answer["first_result"] == "by Python"

        with redis.stalled():
            assert one.answers({"refund": {"order": "C3"}})[0]["loopwatch_guard"] == "ledger_unavailable"
        assert one.answers({"refund": {"order": "C3"}}) == [{"refunded": "C3"}]
