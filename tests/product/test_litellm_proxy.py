"""The callback, in a real LiteLLM proxy with a real server. The tests share both, so each uses its own service."""

import json
import time
from contextlib import ExitStack
from types import SimpleNamespace

import anthropic
import openai
import psutil
import pytest

from loopwatch_collector.extract.prompts import GUARD_NOTICE
from tests.support.litellm_proxy import Proxy, running_model
from tests.support.proxied_agent import ProxiedAgent
from tests.support.scripted_model import FINAL_TEXT
from tests.support.servers import Server, eventually

TOKENS = {"LOOPWATCH_INGEST_TOKEN": "ingest-0123456789abcdef", "LOOPWATCH_ADMIN_TOKEN": "admin-0123456789abcdef"}
SETTINGS = """
custom_rules:
  - {name: people, spend_by: user, limits: {spender: 0.0002}, window: month, stop: true}
  - {name: services, spend_by: service, limits: {thrifty: 0.0002}, window: month, stop: true}
"""
WAYS = [(api, stream) for api in ("chat", "responses", "stored", "messages") for stream in (False, True)]
# The proxy translates these for a provider of the other kind.
TRANSLATED = [("chat", True, "smart"), ("responses", True, "smart"), ("messages", True, "fast")]
ALL_WAYS = [*((*way, None) for way in WAYS), *TRANSLATED]
# 200 fresh, 800 cached and 50 output tokens, at the list prices.
USD = {"fast": 0.00012, "smart": 0.00159}
STOPPED = "Stopped by Loopwatch: "


@pytest.fixture(scope="module")
def rig(litellm_python, tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("server"), **TOKENS)
    (server.folder / "loopwatch.yaml").write_text(SETTINGS)
    link = {"LOOPWATCH_ENDPOINT": server.url, "LOOPWATCH_INGEST_TOKEN": TOKENS["LOOPWATCH_INGEST_TOKEN"]}
    with ExitStack() as closing:
        model = closing.enter_context(running_model())
        options = {"proxy": link, "bare": {"callbacks": ()}, "private": link | {"LOOPWATCH_CONTENT": "false"}}
        proxies = {
            name: closing.enter_context(Proxy(litellm_python, tmp_path_factory.mktemp(name), model, **options[name]))
            for name in options
        }
        closing.enter_context(server)
        for proxy in proxies.values():
            proxy.wait_until_up()
        rig = SimpleNamespace(server=server, asked=model.requests, **proxies)
        agent(rig, "unlogged", "messages", True, body={"no-log": True}, calls=0).run()  # its span takes five seconds
        yield rig


@pytest.fixture(autouse=True)
def no_hidden_errors(rig):
    before = len(rig.proxy.log)
    yield
    log = rig.proxy.log[before:]
    assert log.count("Loopwatch could not") <= log.count("RuntimeError: a planted bug"), log


def agent(rig, service, api="chat", stream=False, **options):
    defaults = {"key": f"{service}..1", "name": f"{service} {api} {stream} {options.get('model')}"}
    return ProxiedAgent(rig.proxy, api, stream, **defaults | options)


def runs_of(rig, service, calls):
    """Waits until the runs have these numbers of model calls."""

    def complete():
        runs = rig.server.get("/api/traces", service=service)["traces"]
        return runs if sorted(run["llm_calls"] for run in runs) == sorted(calls) else None

    return eventually(complete, 20)


def stored_text(rig, run):
    return rig.server.http.get(f"/api/traces/{run['trace_id']}/otlp").raise_for_status().text


def test_each_api_gives_one_run_with_its_user_tokens_and_dollars(rig):
    agents = {str(way): (way, agent(rig, "traced", *way[:2], model=way[2], user=str(way))) for way in ALL_WAYS}
    assert [each.run() for _, each in agents.values()] == [FINAL_TEXT] * len(agents)
    for run in runs_of(rig, "traced", [3] * len(agents)):
        (api, _, model), _ = agents.pop(run["user"])
        usd = USD[model or ("smart" if api == "messages" else "fast")]
        assert (run["input_tokens"], run["output_tokens"], run["cost_usd"]) == (3000, 150, pytest.approx(3 * usd)), run
        trace = rig.server.get(f"/api/traces/{run['trace_id']}")
        assert trace["model_calls"][0]["tokens"]["cached"] == 800
    assert rig.server.alerts(service="traced") == []


def without_drawn_values(value):
    """The proxy draws ids and times anew for each reply."""
    if isinstance(value, dict):
        drawn = ("created", "created_at", "id")
        return {key: without_drawn_values(item) for key, item in value.items() if key not in drawn}
    return list(map(without_drawn_values, value)) if isinstance(value, list) else value


@pytest.mark.parametrize(("api", "stream", "model"), ALL_WAYS)
def test_a_healthy_run_is_the_same_without_the_callback(rig, api, stream, model):
    seen = []
    for proxy in (rig.proxy, rig.bare):
        healthy = ProxiedAgent(proxy, api, stream, model=model, key="same..1", name="same")
        assert healthy.run() == FINAL_TEXT
        seen.append((rig.asked.pop("same"), without_drawn_values(healthy.replies)))
    assert seen[0] == seen[1]


def test_a_looping_model_is_told_and_then_answered_for_at_no_cost(rig):
    services = {f"looping-{api}-{stream}": (api, stream) for api, stream in WAYS}
    for service, (api, stream) in services.items():
        looping = agent(rig, service, api, stream, calls=50, same=50, plain_ids=stream)
        assert looping.run().startswith(f"{STOPPED}the model kept calling track"), service
        told = [GUARD_NOTICE in json.dumps(request) for request in rig.asked[looping.name]]
        assert (told, len(looping.replies)) == ([False, False, False, True], 5), service
    for service in services:
        runs_of(rig, service, [4])
        eventually(lambda service=service: rig.server.alerts(service=service, rule="tool_loop"), 20)
        assert len(rig.proxy.spend_of(service)) == 4, service


def test_a_stop_ends_its_run_within_three_seconds_and_a_neighbour_goes_on(rig):
    stuck = agent(rig, "desk", "messages", True, calls=10_000, same=3)  # the guard alone would let it go on
    neighbour = agent(rig, "desk", "messages", True, name="neighbour", calls=6)
    for _ in range(4):
        assert stuck.step() and neighbour.step()
    [alert] = eventually(lambda: rig.server.alerts(service="desk", rule="tool_loop"), 20)
    rig.server.http.post(f"/api/alerts/{alert['id']}/stop").raise_for_status()
    ordered_at = time.monotonic()
    while stuck.step():
        assert time.monotonic() - ordered_at < 3
        time.sleep(0.2)
    assert stuck.answer == f"{STOPPED}an operator stopped this run."
    assert len(rig.asked[stuck.name]) == len(stuck.replies) - 1
    assert neighbour.run() == FINAL_TEXT
    eventually(lambda: rig.server.get(f"/api/alerts/{alert['id']}")["stop"]["state"] == "stopped")


def test_a_pause_holds_for_its_service_alone_until_it_is_lifted(rig):
    def answer(service, **options):
        return agent(rig, service, calls=0, **options).run()

    assert answer("paused") == FINAL_TEXT
    eventually(lambda: rig.server.http.post("/api/services/paused/pause").is_success)
    eventually(lambda: answer("paused").startswith(STOPPED))
    assert answer("unpaused") == FINAL_TEXT
    with pytest.raises(openai.BadRequestError, match=STOPPED):
        answer("paused", body={"response_format": {"type": "json_object"}})
    rig.server.http.post("/api/services/paused/resume").raise_for_status()
    eventually(lambda: answer("paused") == FINAL_TEXT)


def test_a_budget_refuses_its_user_or_service_and_no_other(rig):
    over = [("budgeted", "spender"), ("thrifty", "ines")]
    for service, user in over:
        assert agent(rig, service, user=user).run()
    for service, user in over:
        eventually(lambda s=service, u=user: "spending limit" in agent(rig, s, user=u, calls=0).run())
    assert agent(rig, "budgeted", user="saver").run() == FINAL_TEXT
    assert "spending limit" in agent(rig, "new-to-the-proxy", user="spender", calls=0).run()


def test_callers_who_are_given_the_same_ids_stay_apart_and_a_cached_run_is_free(rig):
    cached = {"cache": {"use-cache": True}}
    for key, user in (".support.1", "ines"), (".support.1", "omar"), (".support.2", "ines"):
        assert agent(rig, "support", key=key, user=user, name="cached", calls=1, body=cached).run() == FINAL_TEXT
    assert len(rig.asked["cached"]) == 4  # the proxy keeps a cache for each user
    costs = sorted(run["cost_usd"] for run in runs_of(rig, "support", [2, 2, 2]))
    assert costs == pytest.approx([0, 2 * USD["fast"], 2 * USD["fast"]])


def test_a_failure_reaches_the_caller_and_the_server(rig):
    for api, stream in WAYS:
        with pytest.raises((openai.BadRequestError, anthropic.BadRequestError), match="no such parcel"):
            agent(rig, "failing", api, stream, fails=True).run()
    assert [run["errors"] for run in runs_of(rig, "failing", [1] * len(WAYS))] == [1] * len(WAYS)


def test_secrets_are_masked_and_the_proxys_own_redaction_keeps_content_out(rig):
    agent(rig, "masked", note="card 4111 1111 1111 1111 of a red parcel").run()
    hidden = {"litellm-enable-message-redaction": "true"}
    agent(rig, "hidden", headers=hidden, note="a red parcel", calls=50, same=50).run()
    text = stored_text(rig, *runs_of(rig, "masked", [3]))
    assert "a red parcel" in text and not any(secret in text for secret in ("4111 1111", "sk-masked", "provider-key"))
    assert "red parcel" not in stored_text(rig, *runs_of(rig, "hidden", [4]))
    eventually(lambda: rig.server.alerts(service="hidden", rule="tool_loop"), 20)


def test_with_content_off_only_facts_leave_and_the_last_are_sent_at_exit(rig):
    options = {"key": "private..1", "name": "a red parcel", "calls": 50, "same": 50}
    assert ProxiedAgent(rig.private, "messages", True, **options).run().startswith(STOPPED)
    rig.private.process.terminate()
    [run] = runs_of(rig, "private", [4])
    assert run["cost_usd"] == pytest.approx(4 * USD["smart"]) and "parcel" not in stored_text(rig, run)
    eventually(lambda: rig.server.alerts(service="private", rule="tool_loop"), 20)
    rig.private.process.wait(30)


def test_a_call_that_litellm_does_not_log_is_still_counted(rig):
    assert runs_of(rig, "unlogged", [1])[0]["cost_usd"] == pytest.approx(USD["smart"])


def test_many_keys_need_no_more_threads_or_connections(rig):
    process = psutil.Process(rig.proxy.process.pid)
    before = process.num_threads()
    for number in range(20):
        agent(rig, f"many-{number}", calls=0).run()
    to_server = [each for each in process.net_connections() if each.raddr and each.raddr.port == rig.server.port]
    assert process.num_threads() < before + 10 and len(to_server) <= 3


@pytest.mark.parametrize(
    "fault", ["services.Services.of_key", "calls.ProxiedCall.read", "call_span.CallSpan.read_request"]
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_bug_in_the_callback_changes_no_reply(rig, fault, stream):
    assert agent(rig, "buggy", stream=stream, headers={"x-fault": f"loopwatch.litellm.{fault}"}).run() == FINAL_TEXT
    assert "a planted bug" in rig.proxy.log


def test_requests_go_through_while_the_server_is_down(rig):
    rig.server.kill()
    assert [agent(rig, f"alone-{api}", api, stream).run() for api, stream in WAYS] == [FINAL_TEXT] * len(WAYS)
