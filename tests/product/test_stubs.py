"""Stubs of recorded tools, and the way from an alert to a test that proves a fix."""

import asyncio
import gc
import json
import re
from types import SimpleNamespace

import pytest
from opentelemetry.sdk.trace import TracerProvider

from loopwatch.pytest_plugin import LoopwatchFixture, _Collector
from loopwatch.stubs.limit import TooManyCalls
from tests.support import agents, scripted_model
from tests.support.interpreters import spans_at
from tests.support.servers import ROOT, python

SCHEMA = {
    "properties": {
        "customer": {"type": "string", "description": "An email address."},
        "limit": {"type": "integer"},
        "from": {"anyOf": [{"enum": ["web", "shop"]}, {"type": "null"}]},
        "sort-by": {"type": "array", "items": {"$ref": "#/$defs/Order"}},
    },
    "required": ["customer", "limit"],
    "$defs": {"Order": {"type": "object", "properties": {"field": {"type": ["string", "null"]}}}},
}
ADA = '{"customer":"ada@example.com","limit":3}'
LOOKUP = {"name": "lookup_orders", "parameters": json.dumps(SCHEMA), "calls": [{"arguments": ADA, "result": "None."}]}
ANSWER = "Ada has no orders."
GIVE_UP = "If there are no orders, say so."


@pytest.fixture
def requests(monkeypatch):
    """What the model was sent. It answers once it has both an empty result and an instruction for that."""
    seen, scripted = [], scripted_model.next_turn

    def next_turn(run, scenario, request, id_prefix):
        seen.append(text := json.dumps(request))
        return scripted(run, "text" if ANSWER in text and GIVE_UP in text else scenario, request, id_prefix)

    monkeypatch.setattr(scripted_model, "next_turn", next_turn)
    return seen


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited", "ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("framework", agents.FRAMEWORKS)
def test_a_framework_takes_stubs_as_tools_and_cannot_swallow_the_limit(framework, model, requests):
    fixture = LoopwatchFixture(None)
    stubs = fixture.stubs([LOOKUP, {"name": "check-stock", "calls": [{"arguments": "{}", "result": ""}]}], max_calls=2)
    run = getattr(agents, framework)(model.url("long_loop"), SimpleNamespace(tools=lambda: stubs))
    with pytest.raises((TooManyCalls, BaseExceptionGroup)):
        asyncio.run(asyncio.wait_for(run, 60))
    del run
    gc.collect()  # so that the tasks that were cut off are logged here, and not in another test
    assert "still going after 2 tool calls" in fixture.overrun
    assert [request.count('"None."') for request in requests] == [0, 1, 2]
    assert all(f'"{word}"' in requests[0] for word in ("check-stock", "from_", "sort_by", "web", "field"))


@pytest.mark.parametrize("attributes", [{"gen_ai.operation.name": "chat"}, {"loopwatch.facts": '{"model":{}}'}])
def test_an_agent_that_never_reaches_a_tool_is_ended_too(attributes):
    fixture, provider = LoopwatchFixture(None), TracerProvider()
    provider.add_span_processor(collector := _Collector())
    collector.collect = fixture._collect
    fixture.stubs([], max_calls=2)
    with pytest.raises(TooManyCalls, match="after 6 model calls"):
        for _ in range(100):
            provider.get_tracer("agent").start_span("chat", attributes=attributes).end()


def test_answers_come_in_their_order_by_arguments_and_new_arguments_get_those_of_the_most_alike():
    calls = [
        {"arguments": '{"job":"export of May"}', "result": "running", "times": 2},
        {"arguments": '{"job":"backup","verbose":true}', "result": "unknown"},
        {"arguments": '{"job":"export of May"}', "result": "done"},
    ]
    [status] = LoopwatchFixture(None).stubs([{"name": "status", "calls": calls}])
    assert [status(job="export of May", verbose=None) for _ in range(4)] == ["running", "running", "done", "done"]
    assert (status("backup", True), status(job="the May export")) == ("unknown", "done")


def test_an_error_is_raised_as_a_class_that_is_known_to_be_an_exception():
    from pydantic_ai import ModelRetry

    class OutOfStock(Exception): ...

    expected = {
        "KeyError": KeyError,
        "shop.OutOfStock": OutOfStock,
        "pydantic_ai.exceptions.ToolRetryError": ModelRetry,
    }
    expected |= dict.fromkeys(["exec", "os.system", "SystemExit", "UnicodeDecodeError", ""], RuntimeError)
    for name, kind in expected.items():
        tool = {"name": "order", "calls": [{"arguments": "{", "raises": name, "message": "none left"}]}
        [order] = LoopwatchFixture(None).stubs([tool], errors={"OutOfStock": OutOfStock})
        with pytest.raises(kind, match="none left") as raised:
            order()
        assert raised.type is kind


AGENT = """
from pydantic_ai import Agent, UsageLimits
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

def ask(question, tools, url, instructions="Help.", turns=None):
    model = OpenAIChatModel("gpt-4o-mini", provider=OpenAIProvider(base_url=url, api_key="unused"))
    agent = Agent(model, instructions=instructions, tools=tools)
    return agent.run_sync(question, usage_limits=UsageLimits(request_limit=turns)).output
"""
PRODUCTION = f"""
import sys, loopwatch
from shop import ask

def lookup_orders(customer: str, limit: int) -> str:
    "List a customer's orders."
    return {ANSWER!r}

loopwatch.instrument()
ask("Where is Ada's order?", [lookup_orders], sys.argv[1])
"""


@pytest.mark.slow
def test_a_test_from_an_alert_fails_on_the_looping_agent_and_passes_on_the_fixed_one(
    start, pytester, model, requests, receiver, monkeypatch
):
    pytester.makepyfile(shop=AGENT)
    python("-c", PRODUCTION, model.url("loop"), cwd=pytester.path, LOOPWATCH_ENDPOINT=receiver.address)
    server = start().send(spans_at(receiver))
    [alert] = server.alerts
    source = server.get(f"/api/alerts/{alert['id']}/test")["source"]

    def filled(*arguments):
        return re.sub(r"pytest.fail\(.*", f"from shop import ask; ask(user_input, tools, *{arguments!r})", source)

    requests.clear()
    pytester.makepyfile(
        test_1_unfilled=source,
        test_2_looping=filled(model.url("loop")),
        test_3_endless=filled(model.url("long_loop")).replace("max_calls=30", "max_calls=4"),
        test_4_fixed=filled(model.url("long_loop"), GIVE_UP),
    )
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    result = pytester.runpytest_subprocess("-v", "-p", "no:langsmith_plugin", timeout=300)
    result.assert_outcomes(passed=1, failed=3)
    result.stdout.fnmatch_lines(
        [
            "test_4_fixed.py* PASSED*",
            "This test has no agent yet. Put yours in run_agent()*",
            "tool_loop in *: lookup_orders was called 5 times in a row*",
            "tool_loop in *: lookup_orders was called *",
            "The agent was still going after 4 tool calls*",
        ]
    )
    assert len(requests) == 6 + 5 + 2 and all("Where is Ada's order?" in request for request in requests)
