import json
import re

import pytest

from loopwatch.demo.history import invent_history
from loopwatch_collector.otlp import from_json
from tests.support.recordings import load
from tests.support.story import Story, fired, loop, new_id

DAY = 86_400


def flat(rows):
    return [inner for row in rows for inner in (flat(row["rows"]) if "fold" in row else [row])]


def model_spans(server, trace_id):
    rows = flat(server.get(f"/api/traces/{trace_id}/waterfall")["rows"])
    return [server.get(f"/api/traces/{trace_id}/spans/{row['span_id']}") for row in rows if row["kind"] == "model"]


def test_the_overview_begins_with_the_lines_to_add(start):
    server = start()
    assert "loopwatch.instrument(" in server.page("/")
    assert "loopwatch.instrument(" not in server.send(loop()).page("/")


@pytest.mark.slow
def test_every_link_of_the_demos_pages_leads_to_a_page(start):
    server = start()
    invent_history(server.stores, server.now)
    overview = server.get("/api/overview")
    assert all(overview[part] for part in ("alerts", "deploys", "worst_tools", "costliest", "blind_spots"))
    assert {alert["rule"] for alert in server.alerts} == {"tool_loop", "duplicate_write", "step_limit", "rate_spike"}
    seen, waiting = set(), ["/"]
    while waiting:
        path = waiting.pop()
        shape = re.sub(r"[0-9a-f]{16,}|=[^&]*", "", path)
        if shape not in seen and shape.count("&") < 2 and not path.startswith("/static"):
            seen.add(shape)
            links = re.findall(r'href="(/[^"#]*)', server.page(path))
            waiting += [link.replace("&amp;", "&") for link in links]
    assert {
        "/alerts/",
        "/traces/",
        "/tools/calls?service&tool",
        "/cost?by",
        "/status",
        "/rules/tool_loop",
        "/openapi.json",
    } <= seen


def test_traces_are_filtered_and_sorted(start):
    plain = Story(conversation="chat", user="u-1", model="gpt-4o").call("get").finish()
    failing = Story("other").call(error="down").call("find").finish()
    server = start().send(looping := loop(5)).wait(7200).send(plain).send(failing)

    def found(**query):
        return [trace["trace_id"] for trace in server.get("/api/traces", **query)["traces"]]

    for query in (
        {"tool": "get"},
        {"model": "gpt-4o"},
        {"conversation": "chat"},
        {"user": "u-1"},
        {"call_id": plain.call_id},
    ):
        assert found(**query) == [plain.trace_id]
    assert found(error=True) == found(service="other") == [failing.trace_id]
    assert found(alert="any") == found(alert="tool_loop") == [looping.trace_id]
    assert found(range="1h") == [failing.trace_id, plain.trace_id]
    assert found(sort="cost")[0] == plain.trace_id
    assert found(sort="calls") == found(sort="duration") == [looping.trace_id, failing.trace_id, plain.trace_id]
    assert server.http.get("/api/traces?range=soon").status_code == 400


def test_tools_and_cost(start):
    server = start().send(loop(4), Story(model="acme-7b", user="u-1").call(error="down").finish())
    [tool] = server.get("/api/tools")["tools"]
    assert (tool["calls"], tool["errors"], tool["repeat_rate"], tool["p50_ms"]) == (5, 1, 0.6, 490)
    assert len(server.get("/api/tools/calls", tool="search")["calls"]) == 5
    by_model = [
        (row["name"], row["cost_usd"], row["unpriced_calls"]) for row in server.get("/api/cost", by="model")["rows"]
    ]
    assert by_model == [("gpt-4o-mini", pytest.approx(0.0009), 0), ("acme-7b", None, 2)]
    assert "unpriced" in server.page("/cost?by=user")


def test_two_rules_on_the_same_repeats_are_one_alert_and_waste_their_money_once(start):
    server = start().send(Story().call("send_email", times=3).finish())
    [alert] = server.alerts
    assert "The same incident also fits" in server.page(f"/alerts/{alert['id']}")
    assert server.get("/api/overview")["totals"]["wasted_usd"] == pytest.approx(2 * 0.00018)


def test_repeats_and_attempts_fold(start):
    story = Story().ask("get", {}).execute("503").execute("503").execute().tell("ok").call(times=5).finish()
    rows = start().send(story).get(f"/api/traces/{story.trace_id}/waterfall")["rows"]
    assert [(row["fold"], row["count"]) for row in rows if "fold" in row] == [("attempts", 3), ("repeats", 3)]
    assert len(flat(rows)) == len(story.spans)


def test_the_prompt_diff_shows_what_was_added_removed_and_changed_and_what_is_missing(start):
    story = Story().call("get", result="first")
    story.prompt[0] = {"role": "user", "parts": [{"type": "text", "content": "Where is my parcel?"}]}
    story.ask("find", {}).execute()
    del story.prompt[1:]
    server = start().send(story.finish())
    _, second, third = (span["model"] for span in model_spans(server, story.trace_id))
    assert [change["change"] for change in second["changes"]] == ["changed", "added", "added"]
    assert second["changes"][0]["lines"] == [["removed", "Where is my order?"], ["added", "Where is my parcel?"]]
    assert [change["change"] for change in third["changes"]] == ["same", "removed", "removed"]
    assert [missing["name"] for missing in third["missing_results"]] == ["find"]


@pytest.mark.parametrize(
    "name",
    [
        "recordings/autogen-openinference/loop_on_messages",
        "recordings/autogen-openinference/long_loop",
        "recordings/autogen-openinference-anthropic/loop",
        "recordings/autogen-otel-v2-events/loop",
        "recordings/autogen-otel-genai-events/loop",
        "recordings/langgraph-double/loop",
        "recorded/strands/loop",
        "recorded/smolagents/loop",
    ],
)
def test_each_stack_shows_its_arguments_results_and_diff_as_one_run_and_downloads(start, name):
    server = start().send(load(name))
    [alert] = server.alerts
    for call in server.get(f"/api/alerts/{alert['id']}")["calls"]:
        assert json.loads(call["arguments"]) == {"customer": "ada@example.com", "limit": 3}
        assert "no orders for ada@example.com" in call["told"]
    turns = model_spans(server, alert["trace_id"])
    assert len(turns) == alert["count"] + 1
    assert "no orders" in json.dumps(turns[-1]["model"]["changes"])
    assert "Since the previous model call" in server.page(f"/traces/{alert['trace_id']}?span={turns[2]['span_id']}")
    for _ in ("with content", "once that has expired"):
        document = server.get(f"/api/traces/{alert['trace_id']}/otlp")
        assert fired(from_json.traces_in(document).spans, from_json.logs_in(document).spans) == fired(load(name))
        server.wait(9 * DAY).alerting.expire()


def test_a_duplicate_shows_both_executions_across_traces(start):
    server = start().send(load("cases/two-workers")).wait(10)
    calls = server.get(f"/api/alerts/{server.alerts[0]['id']}")["calls"]
    assert [len({call[name] for call in calls}) for name in ("trace_id", "process", "call_id", "arguments")] == [
        2,
        2,
        1,
        1,
    ]


def test_content_that_was_never_captured_says_so(start):
    server = start().send(load("recordings/autogen-otel-genai/error_loop"))
    assert "Not captured by the instrumentation" in server.page(f"/traces/{server.alerts[0]['trace_id']}")


def test_openapi_describes_the_api_and_what_is_missing_is_404(start):
    server = start()
    assert {"/api/alerts", "/api/traces/{trace_id}", "/api/overview", "/api/status", "/v1/traces"} <= server.get(
        "/openapi.json"
    )["paths"].keys()
    for path in ("/api/traces/" + "a" * 32, "/api/alerts/x", "/traces/x", "/alerts/x", "/rules/x", "/nothing"):
        assert server.http.get(path).status_code == 404


def test_two_writes_of_one_response_with_no_span_are_both_shown(start):
    story, server = Story(tool_spans=False), start()
    calls = [
        {"type": "tool_call", "id": f"call_{new_id()}", "name": "send_email", "arguments": {"to": to}}
        for to in ("sales", "billing", "billing")
    ]
    story.think(*calls)
    for call in calls:
        story.call_id = call["id"]
        story.tell(f"Sent to {call['arguments']['to']}.")
    [alert] = server.send(story.finish()).alerts
    page = server.page(f"/alerts/{alert['id']}")
    assert "Execution 2" in page and "Sent to billing." in page and "Sent to sales." not in page


def test_rules_show_their_times_as_people_write_them(start):
    server = start(services={"shop": {"rules": {"stalled_call": {"after": "2h"}}}})
    status = server.page("/status")
    assert "after: 10m, waiting_after: 1h" in status and "2h" in status
    assert ".000s" not in status + server.page("/rules/stalled_call")
