"""Real frameworks under real instrumentors, and invented cases, against their known answers."""

import json
from functools import cache
from itertools import groupby

import pytest

from loopwatch_collector.extract.no_content import span_from_facts, without_content
from loopwatch_collector.extract.span_facts import read_facts
from loopwatch_collector.identity.hashing import Hasher
from tests.support.recordings import EXPECTED, TRUTHS, load, name_of, replay
from tests.support.story import report

NAMES = [*map(name_of, EXPECTED), *(f"recorded/{name}" for name in TRUTHS)]
TOTALS = ("llm_calls", "input_tokens", "output_tokens", "unpriced_calls")
# The runs whose spans show that they ended on a step limit. Some frameworks leave no sign of it.
SHOWING_STEP_LIMIT = [
    "agent-framework/error_loop",  # it reports three errors in a row as its limit
    "agent-framework/step_limit",
    "autogen/step_limit",
    "google-adk/step_limit",
    "google-adk-legacy/step_limit",
    "langgraph/step_limit",
    "openai-agents/step_limit",
    "pydantic-ai/step_limit",
    "smolagents/step_limit",
    "smolagents/step_limit_answered",
    "strands/step_limit",
    "strands-experimental/step_limit",
    "vercel-ai/step_limit",
    "vercel-ai-6/step_limit",
]
WITHOUT_CONTENT = [
    "agent-framework-no-content/loop",
    "agent-framework-no-content/healthy",
    "agent-framework-no-content/step_limit_answered",
    "google-adk-no-content/loop",
    "google-adk-no-content/healthy",
]
# The frameworks' own tools for ending a run. The recorder's tools don't see these calls.
ENDINGS = ("final_answer", "submit")
# Dollars for a million fresh input, cached input and output tokens, from the providers' price lists.
PRICES = {"gpt-4o-mini": (0.15, 0.075, 0.6), "claude-haiku-4-5": (1, 0.1, 5)}


def billed(truth):
    if truth["llm_calls_without_usage"] == truth["llm_calls"]:
        return None
    [model] = truth.get("models", ["gpt-4o-mini"])  # the earliest recordings don't say, and all used this one
    fresh, cached, output = PRICES[model]
    fresh_tokens = truth["input_tokens"] - truth["cached_tokens"]
    return (fresh_tokens * fresh + truth["cached_tokens"] * cached + truth["output_tokens"] * output) / 1e6


def hash_of(arguments):
    return None if arguments is None else Hasher().arguments(arguments, whole=True).hash


def looped(truth):
    """Whether the agent's tool really received the same call three times in a row."""
    return any(len(list(same)) >= 3 for _, same in groupby(truth["tool_calls"]))


def has_content_in_logs(name):
    """The span processor sees only spans."""
    return any(span.is_log and (span.body or "gen_ai.output.messages" in span.attributes) for span in load(name))


@cache
def checked(name):
    result = report(load(name)).as_json()
    calls = sorted(
        (call for trace in result["traces"] for call in trace["tool_calls"]), key=lambda call: call["started_at"]
    )
    costs = [trace["cost_usd"] for trace in result["traces"] if trace["cost_usd"] is not None]
    totals = {key: sum(trace[key] for trace in result["traces"]) for key in TOTALS}
    hashes = {call["args_hash"] for call in calls} - {None}
    totals |= {"tool_calls": len(calls), "distinct_hashes": len(hashes), "cost_usd": sum(costs) if costs else None}
    return totals, calls, result


@pytest.mark.parametrize("case", EXPECTED, ids=name_of)
def test_the_known_answer(case):
    totals, calls, result = checked(name_of(case))
    assert result["traces"]
    assert {key: totals[key] for key in totals if key in case} == pytest.approx(
        {k: case[k] for k in totals if k in case}
    )
    if "arguments" in case:
        assert [(call["name"], call["args_hash"]) for call in calls] == [(n, hash_of(a)) for n, a in case["arguments"]]
    if "alerts" in case:
        found = [(alert["rule"], case["alerts"].get(alert["rule"]) and alert["cause"]) for alert in result["alerts"]]
        assert sorted(found) == sorted(case["alerts"].items())


@pytest.mark.parametrize("name", TRUTHS)
def test_a_recorded_run_has_the_calls_that_its_tools_received(name):
    _, calls, _ = checked(f"recorded/{name}")
    ran = sorted((call["name"], call["args_hash"] or "") for call in calls if call["name"] not in ENDINGS)
    assert ran == sorted(
        (call["name"], "" if name in WITHOUT_CONTENT else hash_of(call["arguments"]))
        for call in TRUTHS[name]["tool_calls"]
    )


@pytest.mark.parametrize("name", TRUTHS)
def test_a_recorded_run_has_the_usage_that_its_model_served(name):
    totals, _, _ = checked(f"recorded/{name}")
    assert [totals[key] for key in TOTALS[:3]] == [TRUTHS[name][key] for key in TOTALS[:3]]
    assert totals["cost_usd"] == pytest.approx(billed(TRUTHS[name]))


@pytest.mark.parametrize("name", TRUTHS)
def test_a_recorded_run_alerts_when_it_loops_and_only_then(name):
    _, _, result = checked(f"recorded/{name}")
    # Without the arguments, a loop looks like healthy work.
    due = {"step_limit": name in SHOWING_STEP_LIMIT, "tool_loop": looped(TRUTHS[name]) and name not in WITHOUT_CONTENT}
    assert sorted(alert["rule"] for alert in result["alerts"]) == [rule for rule in due if due[rule]]


@pytest.mark.parametrize("name", TRUTHS)
def test_a_recorded_run_has_a_blind_spot_only_for_what_was_not_sent(name):
    _, _, result = checked(f"recorded/{name}")
    unseen = {"arguments_unseen": name in WITHOUT_CONTENT, "no_usage": TRUTHS[name]["llm_calls_without_usage"]}
    assert [spot["kind"] for spot in result["blind_spots"]] == [kind for kind in unseen if unseen[kind]]


@pytest.mark.parametrize("name", [name for name in NAMES if not has_content_in_logs(name)])
def test_the_processor_and_the_server_give_the_same_hashes(name):
    stamped = {
        f"{span.context.span_id:016x}": span.attributes.get("loopwatch.tool.args_hash") for span in replay(load(name))
    }
    executions = [each for trace in report(load(name)).traces for each in trace.executions if each.is_traced]
    for execution in executions:
        hashes = {stamped[span.span_id] for span in (execution.span, *execution.duplicate_spans)}
        assert (hashes - {None} or {None}) == {execution.args_hash}
    traced = {span.span_id for execution in executions for span in (execution.span, *execution.duplicate_spans)}
    assert {span_id for span_id, found in stamped.items() if found} <= traced


@pytest.mark.parametrize("name", NAMES)
def test_facts_alone_give_the_same_report(name):
    spans = load(name)
    facts = read_facts(Hasher(), spans)
    bare = list(map(without_content, spans, facts))
    whole = report(spans).as_json()
    assert report(bare).as_json() == report(list(map(span_from_facts, facts))).as_json() == whole
    assert "example.com" not in json.dumps([span.attributes for span in bare])


@pytest.mark.parametrize(
    ("name", "kind", "fix"),
    [
        ("recordings/autogen-bare/loop", "arguments_unseen", "loopwatch.instrument()"),
        ("recordings/autogen-bare/loop", "no_model_spans", "loopwatch.instrument()"),
        ("recordings/autogen-otel-genai/loop", "arguments_unseen", "CAPTURE_MESSAGE_CONTENT=span_only"),
        ("recordings/autogen-otel-v2/loop", "arguments_unseen", "gen_ai_latest_experimental"),
        ("recorded/agent-framework-no-content/loop", "arguments_unseen", "ENABLE_SENSITIVE_DATA"),
        ("recorded/google-adk-no-content/loop", "arguments_unseen", "SPAN_ONLY"),
        ("cases/cut-arguments", "arguments_unseen", "LENGTH_LIMIT"),
        ("recordings/autogen-openinference/long_loop", "attributes_dropped", "OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT"),
        ("recordings/autogen-openinference/loop_stream", "no_usage", "include_usage"),
        ("cases/unpriced-model", "no_price", "acme-helpdesk-v7"),
    ],
)
def test_a_blind_spot_names_the_setting_for_its_stack(name, kind, fix):
    assert fix in {spot.kind: spot.fix for spot in report(load(name)).blind_spots}[kind]
