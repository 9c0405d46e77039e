"""Real frameworks, through the real exporter, into a real server."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from loopwatch_collector.otlp import from_protobuf
from tests.support.agents import FRAMEWORKS
from tests.support.autogen_teams import RESPONSE_DELAY
from tests.support.programs import program
from tests.support.servers import ROOT, eventually, python, run
from tests.support.story import Story, fired, loop

CALL_COST = 0.00018


def run_agents(server, framework, runs, *set_up, before=(), **variables):
    """Each run's trace and alerts."""
    variables = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": server.url,
        "OTEL_SERVICE_NAME": " ".join([framework, *set_up]),
    } | variables
    done = run(*before, sys.executable, "-m", "tests.support.agents", framework, json.dumps(runs), *set_up, **variables)
    assert done.returncode == 0, done.stderr
    assert "confidential" not in done.stderr
    ids = dict(line.split() for line in done.stdout.splitlines())
    wait_until_judged(server)
    alerts = [alert for alert in server.alerts() if alert["state"] != "retracted"]
    return {
        name: server.get(f"/api/traces/{trace_id}")
        | {"alerts": [(a["rule"], a["cause"]) for a in alerts if a["trace_id"] == trace_id]}
        for name, trace_id in ids.items()
    }


def wait_until_judged(server):
    server.send(marker := loop(service="marker"))
    eventually(lambda: any(alert["trace_id"] == marker.trace_id for alert in server.hook.alerts))


def essence(trace):
    hashes = {call["args_hash"] for call in trace["tool_calls"]}
    assert None not in hashes
    return (
        trace["llm_calls"],
        len(trace["tool_calls"]),
        len(hashes),
        round(trace["cost_usd"] / CALL_COST, 2),
        trace["alerts"],
    )


def test_autogen_loops_duplicates_and_overspends_and_slack_and_the_webhook_hear_of_it(server):
    script = """if True:
        import asyncio, loopwatch
        from loopwatch.demo.agents import run_agent
        from loopwatch.demo.scripted_model import SCENARIOS, scripted_model
        del SCENARIOS["costly"].turns[13:]  # just past the limit
        loopwatch.instrument("shop")
        with scripted_model() as url:
            for name in SCENARIOS:
                asyncio.run(run_agent(url, name))
    """
    python("-c", script, OTEL_EXPORTER_OTLP_ENDPOINT=server.url)
    eventually(lambda: len(server.slack.messages) >= 3 and len(server.hook.alerts) >= 3)
    assert [alert["rule"] for alert in server.hook.alerts] == ["tool_loop", "duplicate_id", "cost_per_trace"]
    titles = [message["blocks"][0]["text"]["text"] for message in server.slack.messages]
    assert titles == ["Tool loop in shop", "Duplicate execution in shop", "Costly run in shop"]
    assert [trace["rules"] for trace in server.get("/api/traces", conversation="chat-healthy")["traces"]] == [[]]
    for alert in server.hook.alerts:
        assert alert["summary"][:12] in server.http.get(alert["url"]).text


@pytest.mark.slow
def test_a_team_with_only_the_readmes_lines_alerts_with_something_to_read(server):
    ways = ("looping_team", "streaming_team", "costly_team")
    done = python("-m", "tests.support.autogen_teams", "plain", *ways, LOOPWATCH_ENDPOINT=server.url)
    elsewhere = json.loads(done.stdout)
    assert (done.stderr, [elsewhere[way]["has_content"] for way in ways]) == ("", [False] * 3)
    wait_until_judged(server)
    alerts = {
        way: [alert for alert in server.alerts(service="teams") if [alert["trace_id"]] == elsewhere[way]["traces"]]
        for way in ways
    }
    assert [alert["rule"] for alert in alerts.pop("costly_team")] == ["cost_per_trace"]
    for [alert] in alerts.values():
        assert (alert["rule"], alert["count"]) == ("tool_loop", 5)
        page = server.http.get(f"/alerts/{alert['id']}").text
        assert "Not captured" not in page and "ada@example.com" in page
        assert page.count("no confidential orders for ada@example.com") >= 5
        path = f"/api/traces/{alert['trace_id']}"
        tool = server.get(f"{path}/spans/{server.get(path)['tool_calls'][0]['span_id']}")["tool"]
        assert json.loads(tool["arguments"]) == {"customer": "ada@example.com", "limit": 3}
        reader = server.get(f"{path}/spans/{tool['read_by']['span_id']}")
        assert reader["duration_ms"] >= 1000 * RESPONSE_DELAY
        same, asked, told = reader["model"]["changes"]
        assert (same, asked["message"]["calls"][0]["name"]) == ({"change": "same", "count": 2}, "lookup_orders")
        assert told["message"]["results"][0]["text"] == tool["result"] == "no confidential orders for ada@example.com"


def test_a_run_that_is_still_going_is_heard_of(server):
    server.send(story := Story("going").call(times=3))
    [alert] = eventually(lambda: [alert for alert in server.hook.alerts if alert["trace_id"] == story.trace_id])
    assert alert["state"] == "open"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("framework", "set_up"),
    [
        *((each, "") for each in FRAMEWORKS),
        pytest.param("autogen", "openai", marks=pytest.mark.slow),
        pytest.param("autogen", "openai-hidden", marks=pytest.mark.slow),
        pytest.param("langgraph", "no-content", marks=pytest.mark.slow),
    ],
)
def test_each_framework_gives_the_right_calls_cost_and_alerts(server, model, framework, set_up):
    runs = {
        name: {"url": model.url(name)}
        for name in ("loop", "healthy", "parallel", "pingpong", "cached_tokens", "long_loop")
    }
    runs |= {f"guarded_{name}": {"url": model.url(name), "guard": True} for name in ("loop", "dup_id")}
    runs["guarded_writes"] = {"url": model.url("twice"), "guard": True, "writes": ["lookup_orders"]}
    if framework == "autogen":
        runs |= {f"stream_{name}": {"url": model.url(name), "stream": True} for name in ("loop", "cached_tokens")}
        runs |= {name: {"url": model.url(name)} for name in ("dup_id", "bad_json_loop", "error_loop")}
        # Last, since a blind spot goes once clean runs follow.
        runs |= {"no_usage": {"url": model.url("loop"), "stream": True, "usage": False}}
    traces = run_agents(server, framework, runs, *filter(None, [set_up]))
    looped = [("tool_loop", "no_progress")]
    assert essence(traces["loop"]) == (6, 5, 1, 6, looped)
    assert essence(traces["healthy"]) == (5, 4, 4, 5, [])
    assert essence(traces["parallel"]) == (2, 3, 3, 2, [])
    assert essence(traces["pingpong"]) == (7, 6, 2, 7, looped)
    assert essence(traces["cached_tokens"]) == (2, 1, 1, 1.33, [])
    assert essence(traces["long_loop"]) == (41, 40, 1, 41, looped)
    assert (*essence(traces["guarded_loop"]), traces["guarded_loop"]["prevented_calls"]) == (4, 2, 1, 4, [], 2)
    assert essence(traces["guarded_dup_id"]) == (2, 1, 1, 2, [])
    assert (*essence(traces["guarded_writes"]), traces["guarded_writes"]["prevented_calls"]) == (4, 2, 2, 4, [], 2)
    if framework == "autogen":
        assert essence(traces["stream_loop"]) == (6, 5, 1, 6, looped)
        assert essence(traces["stream_cached_tokens"]) == (2, 1, 1, 1.33, [])
        assert (traces["no_usage"]["cost_usd"], traces["no_usage"]["unpriced_calls"], traces["no_usage"]["alerts"]) == (
            None,
            6,
            looped,
        )
        assert traces["dup_id"]["alerts"] == [("duplicate_id", "model_repeated_id")]
        assert traces["bad_json_loop"]["alerts"] == [("tool_loop", "invalid_call")]
        assert traces["error_loop"]["alerts"] == [("tool_loop", "repeated_error")]
    spots = server.get("/api/blind-spots", service=" ".join(filter(None, [framework, set_up])))["blind_spots"]
    assert [spot["kind"] for spot in spots] == ["no_usage"] * (framework == "autogen")


def exported(receiver, model, *set_up, **variables):
    runs = {name: {"url": model.url(name)} for name in ("loop", "dup_id", "error_loop")}
    python(
        "-m",
        "tests.support.agents",
        "autogen",
        json.dumps(runs),
        *set_up,
        LOOPWATCH_ENDPOINT=receiver.address,
        **variables,
    )
    bodies = [request.body for request in receiver.requests]
    return b"".join(bodies), [span for body in bodies for span in from_protobuf.read_traces(body).spans]


@pytest.mark.slow
def test_with_content_off_no_text_leaves_and_the_same_alerts_fire(receiver, model):
    sent, spans = exported(receiver, model, "openai")
    assert b"confidential" in sent and b"example.com" in sent
    alerts = fired(spans)
    receiver.requests.clear()
    sent, spans = exported(receiver, model, "openai", "no-content", LOOPWATCH_HASH_KEY="a key")
    assert not any(text in sent for text in (b"confidential", b"example.com", b"customer", b"Traceback", b"v1:"))
    assert fired(spans) == alerts
    assert [rule for rule, _, _ in alerts] == ["tool_loop", "duplicate_id", "tool_loop"]


@pytest.mark.slow
def test_a_start_with_no_code_over_grpc(server, model):
    launcher = Path(sys.executable).with_name("opentelemetry-instrument")
    variables = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{server.grpc_port}",
        "OTEL_METRICS_EXPORTER": "none",
        "OTEL_LOGS_EXPORTER": "none",
    }
    sent_before = server.http.get("/metrics").text
    traces = run_agents(
        server, "autogen", {"loop": {"url": model.url("loop")}}, "zero-code", before=[launcher], **variables
    )
    assert essence(traces["loop"]) == (6, 5, 1, 6, [("tool_loop", "no_progress")])
    ingested = [
        float(text.partition("\nloopwatch_ingested_spans_total ")[2].split()[0])
        for text in (sent_before, server.http.get("/metrics").text)
    ]
    assert ingested[1] - ingested[0] == 14 + 8  # each span once, and the marker's


@pytest.mark.slow
@pytest.mark.parametrize("example", sorted(path.name for path in (ROOT / "examples").glob("*.py")))
def test_an_example_runs_and_its_loop_is_caught(server, example):
    python(f"examples/{example}", LOOPWATCH_ENDPOINT=server.url, OPENAI_AGENTS_DISABLE_TRACING="")
    service = example.replace("_loop.py", "_example").replace("_", "-")
    eventually(lambda: [a for a in server.alerts(service=service) if (a["count"], a["cause"]) == (6, "no_progress")])


@pytest.mark.slow
def test_the_typescript_example(server, tmp_path):
    npm, folder = (
        program("npm"),
        shutil.copytree(
            ROOT / "examples/typescript", tmp_path / "example", ignore=shutil.ignore_patterns("node_modules")
        ),
    )
    for arguments in (
        ["install", "--no-audit", "--no-fund", "--no-update-notifier"],
        ["start", "--no-update-notifier"],
    ):
        done = run(npm, *arguments, cwd=folder, timeout=240, OTEL_EXPORTER_OTLP_ENDPOINT=server.url)
        assert done.returncode == 0, done.stderr
    eventually(lambda: [alert for alert in server.alerts(service="typescript-support-agent") if alert["count"] == 8])
