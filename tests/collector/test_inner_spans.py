"""A call counts once, whatever a library traces inside it.

The recordings are of real clients and a real, traced MCP server, as facts that version 0.2.0 made. Its agents give
the inner spans the wrong parent, or none.
"""

import random

import pytest
from msgspec.structs import replace

from loopwatch_collector.model.span import KIND_SERVER
from tests.support.recordings import load
from tests.support.story import SECOND, Story, new_id, report

LOOP, TWICE = [("tool_loop", "no_progress")], [("duplicate_id", "model_repeated_id")]
RECORDED = {  # model calls, tool calls and alerts
    "pydantic-ai-parallel": (2, 3, []),
    "pydantic-ai-parallel-no-request": (2, 3, []),
    "pydantic-ai-loop": (6, 5, LOOP),
    "openai-agents-parallel": (2, 3, []),
    "langgraph-dup_id": (2, 2, TWICE),
    "langgraph-openinference-parallel": (2, 3, []),
    "langgraph-traceloop-dup_id": (2, 2, TWICE),
    "autogen-openinference-dup_id": (2, 2, TWICE),
    "anthropic-failed": (1, 0, []),
    "anthropic-langchain-stream": (1, 0, []),
}
FRAMEWORK = "pydantic-ai"


def recorded(name):
    return load(f"agents/inner-spans/{name}")


def judged(spans):
    found = report(spans)
    assert found.blind_spots == []
    counts = [trace.counts for trace in found.traces]
    alerts = [(alert.rule, alert.cause) for alert in found.alerts]
    return sum(each.llm_calls for each in counts), sum(each.tool_calls for each in counts), alerts


@pytest.mark.parametrize("skew", [0, 3, -3])
@pytest.mark.parametrize("name", RECORDED)
def test_a_recorded_call_counts_once_whatever_the_mcp_servers_clock_says(name, skew):
    def by_its_clock(span):
        shift = skew * SECOND * (span.resource["service.name"] == "orders-mcp")
        return replace(span, start=span.start + shift, end=span.end + shift)

    assert judged(list(map(by_its_clock, recorded(name)))) == RECORDED[name]


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", ["pydantic-ai-parallel", "pydantic-ai-loop", "langgraph-openinference-parallel"])
def test_no_order_of_arrival_raises_an_alert_that_the_whole_run_does_not(start, name, seed):
    server, spans = start(), random.Random(seed).sample(recorded(name), len(recorded(name)))
    for first in range(0, len(spans), 3):
        server.post(spans[first : first + 3])
        server.wait(0.5)
    server.wait(15)
    _, tool_calls, alerts = RECORDED[name]
    assert [(alert["rule"], alert["cause"]) for alert in server.alerts] == alerts
    assert sum(trace["tool_calls"] for trace in server.get("/api/traces")["traces"]) == tool_calls


def test_an_mcp_server_with_traces_of_its_own_is_no_blind_spot(start):
    spans = recorded("pydantic-ai-loop")
    cut_off = [replace(span, trace_id=new_id(32)) for span in spans if span.resource["service.name"] == "orders-mcp"]
    found = report(spans, cut_off)
    assert ([alert.rule for alert in found.alerts], found.blind_spots) == (["tool_loop"], [])
    server = start()
    server.post(cut_off)
    assert (server.wait(60).get("/api/blind-spots")["blind_spots"], server.slack.messages) == ([], [])


def with_inner_spans(tools, *, is_nested, scope="acme.mcp", tool="search", **attributes):
    """One healthy call, during which a library traces each of `tools` in turn."""
    story = Story().call(tool).finish()
    spans = [replace(span, scope=FRAMEWORK) for span in story.spans]
    outer = spans[1]
    for number, name in enumerate(tools, 1):
        about = {"gen_ai.tool.name": name} | attributes
        start, parent = outer.start + 10 * number, outer.span_id if is_nested else outer.parent_id
        ids = {"span_id": new_id(16), "parent_id": parent}
        spans.append(replace(outer, **ids, start=start, end=start + 5, attributes=about, scope=scope))
    return spans


MCP = {"mcp.method.name": "tools/call"}


@pytest.mark.parametrize("is_nested", [True, False])
@pytest.mark.parametrize("requests", [["search"], ["find"], ["search", "search"], ["search", "fetch", "fetch"]])
def test_the_mcp_requests_that_a_tool_makes_are_part_of_its_call(requests, is_nested):
    assert judged(with_inner_spans(requests, is_nested=is_nested, **MCP)) == (2, 1, [])


def test_one_mcp_request_that_is_sent_twice_inside_a_tool_is_a_double_execution():
    spans = with_inner_spans(["search"] * 2, is_nested=True, **MCP, **{"gen_ai.tool.call.arguments": '{"q": "order"}'})
    assert judged(spans) == (2, 2, [("duplicate_id", "double_executor")])


def test_a_request_that_the_application_makes_again_after_the_frameworks_is_a_double_execution():
    *spans, request = with_inner_spans(["search"], is_nested=False, **MCP)
    again = replace(request, start=spans[1].end + 1, end=spans[1].end + 5)
    assert judged([*spans, again]) == (2, 2, [("duplicate_id", "double_executor")])


@pytest.mark.parametrize("is_nested", [True, False])
def test_a_decorators_span_of_the_same_tool_is_no_call_and_another_tools_is_one(is_nested):
    arguments = {"gen_ai.tool.call.arguments": "{}"}
    assert judged(with_inner_spans(["search"], is_nested=is_nested, scope="app", **arguments)) == (2, 1, [])
    assert judged(with_inner_spans(["rank"], is_nested=is_nested, scope="app", **arguments)) == (2, 2, [])


def test_mcp_requests_are_the_calls_of_an_agent_that_has_no_other_spans():
    story = Story()
    for _ in range(4):
        story.span("tools/call", MCP | {"gen_ai.tool.name": "search", "gen_ai.tool.call.arguments": '{"q": 1}'})
    found = report(story.end())
    assert [alert.rule for alert in found.alerts] == ["tool_loop"]
    assert [spot.kind for spot in found.blind_spots] == ["no_model_spans"]


def served(story, service, *, has_client_spans):
    """Four equal requests under the story's root, as the MCP server `service` traces them."""
    for _ in range(4):
        story.span("tools/call", MCP | {"gen_ai.tool.name": "search", "gen_ai.tool.call.arguments": '{"q": 1}'})
    *requests, root = story.end().spans
    spans = [root]
    for request in (replace(each, scope="mcp-python-sdk") for each in requests):
        if has_client_spans:
            spans.append(client := replace(request, span_id=new_id(16), start=request.start - 1, attributes=MCP))
            request = replace(request, parent_id=client.span_id)
        spans.append(replace(request, kind=KIND_SERVER, resource=request.resource | {"service.name": service}))
    return spans


def test_the_requests_of_many_clients_under_an_mcp_servers_own_span_are_no_loop():
    found = report(served(Story("orders-mcp"), "orders-mcp", has_client_spans=False))
    assert (found.alerts, found.blind_spots) == ([], [])


@pytest.mark.parametrize(("service", "has_client_spans"), [("orders-mcp", True), ("orders-mcp", False), ("shop", True)])
def test_a_model_that_is_not_traced_is_the_agents_blind_spot_and_not_its_mcp_servers(start, service, has_client_spans):
    server = start()

    def blind_spots():
        return [(spot["service"], spot["kind"]) for spot in server.wait(15).get("/api/blind-spots")["blind_spots"]]

    server.post(served(Story(), service, has_client_spans=has_client_spans))
    assert (blind_spots(), [alert["rule"] for alert in server.alerts]) == ([("shop", "no_model_spans")], ["tool_loop"])
    server.send(*(Story(at=server.now).call().finish() for _ in range(3)))
    assert blind_spots() == []


def test_model_calls_that_fail_side_by_side_each_count_once():
    [failed] = Story().think(error="overloaded").spans
    frameworks = [replace(failed, span_id=new_id(16), scope=FRAMEWORK, end=failed.end + n) for n in (9, 5, 1)]
    clients = [replace(each, span_id=new_id(16), scope="com.acme", end=each.end - 1) for each in frameworks]
    assert judged([*frameworks, *clients])[0] == 3
    assert judged([*frameworks[:2], *clients])[0] == 3
