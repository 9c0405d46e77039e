"""A costly run and a regression each name the part that explains most of the dollars."""

from functools import partial

import pytest

from loopwatch_alerts.rules import cost_regression
from tests.support.priced_runs import POLICY, PricedStory, priced_runs
from tests.support.story import report

USUAL = {"model": "gpt-5", "tokens": 14_000, "calls": 6}
TOOL = {"type": "function", "name": "lookup", "description": "Looks an order up. " * 20_000}


def stamped(call):
    return f"It is now 10:0{call}.\n{POLICY}"


def stamped_late(call):
    return f"{POLICY}\nIt is now 10:0{call}.\nBe brief."


# What changes, and the cause and last sentence of its alert.
CHANGES = {
    "time first": (
        {"cache": "missed", "system": stamped},
        "cache_miss",
        "Cache hits fell from 98% to 0%: the system prompt now changes at its first line.",
    ),
    "time later": (
        {"cache": "missed", "system": stamped_late},
        "cache_miss",
        "Cache hits fell from 98% to 0%: the system prompt now changes at line 41.",
    ),
    "cache off": (
        {"cache": "missed"},
        "cache_miss",
        "Cache hits fell from 98% to 0%, and no change shows at the start of the prompt.",
    ),
    "cache unreported": (
        {"cache": "unreported"},
        None,
        "Cache hits were 98% and are no longer reported, so all input is priced as fresh.",
    ),
    "results": (
        {"result_tokens": 30_000},
        "large_result",
        "The tool lookup returns up to about 30,000 tokens. "
        "Its results are 94% of the cost, and sending them again alone is 16%.",
    ),
    "system prompt": (
        {"tokens": 110_000, "system": lambda call: POLICY * 220},
        "large_prompt",
        "The system prompt grew from about 440 to 96,000 tokens a call.",
    ),
    "tools": (
        {"tokens": 110_000, "tools": [TOOL]},
        "large_prompt",
        "The tool definitions grew from about 0 to 95,000 tokens a call.",
    ),
    "history": ({"tokens": 110_000}, "large_prompt", "The history grew from about 14,000 to 110,000 tokens a call."),
    "calls": (
        {"calls": 18},
        "many_calls",
        "A run makes 18 model calls, against the usual 6. The most called tool is lookup.",
    ),
    "model": ({"model": "o1"}, "costlier_model", "It runs on o1, where gpt-5 was usual."),
    "reasoning": (
        {"reasoning": 3000},
        "long_output",
        "A call's output is 3,060 tokens (3,000 of reasoning), against the usual 60 tokens.",
    ),
}


@pytest.fixture
def after_few_runs(start, monkeypatch):
    monkeypatch.setattr(cost_regression, "MIN_RUNS", 5)
    return partial(start, rules={"cost_per_trace": False})


def test_a_regression_names_its_cause(after_few_runs):
    server = after_few_runs()
    for name in CHANGES:
        server.post(*priced_runs(5, service=name, service_version="1.0", **USUAL))
    server.wait(60)
    for name, (change, _, _) in CHANGES.items():
        server.post(*priced_runs(5, service=name, service_version="1.1", **USUAL | change))
    alerts = {alert["service"]: alert for alert in server.wait(11).alerts}
    found = {name: (alert["cause"], alert["summary"].partition("). ")[2]) for name, alert in alerts.items()}
    assert found == {name: expected[1:] for name, expected in CHANGES.items()}
    assert alerts["time first"]["summary"].startswith(
        "v1.1 costs 7 times as much a run as v1.0 ($0.11 against $0.0162)"
    )
    assert (alerts["time first"]["version"], alerts["time first"]["severity"]) == ("1.1", "warning")


@pytest.mark.slow
def test_a_run_names_the_same_causes(start):
    server = start(rules={"cost_per_trace": {"usd": 0.03}})
    server.send(*priced_runs(20, **USUAL)).wait(11)
    runs = {name: priced_runs(1, **USUAL | change)[0] for name, (change, _, _) in CHANGES.items()}
    causes = {alert["trace_id"]: alert["cause"] for alert in server.send(*runs.values()).alerts}
    assert {name: causes[run.trace_id] for name, run in runs.items()} == {name: c[1] for name, c in CHANGES.items()}


def test_with_content_off_the_message_is_named_and_a_prompt_that_differs_between_runs_is_seen(after_few_runs):
    server = after_few_runs(store_content=False)
    server.send(*priced_runs(5, service_version="a1", **USUAL | {"calls": 1})).wait(60)
    for number in range(5):
        server.post(
            PricedStory(
                model="gpt-5",
                tokens=14_000,
                cache="missed",
                service_version="b2",
                system=lambda call, own=number: stamped(own),
            ).finish()
        )
    [alert] = server.wait(11).alerts
    assert alert["summary"].startswith("b2 costs")
    assert alert["summary"].endswith("Cache hits fell from 99% to 0%: the system prompt now changes.")


@pytest.mark.parametrize(
    ("shape", "cause", "sentence"),
    [
        ({"tokens": 300_000}, "large_prompt", "A call's prompt has about 300,000 tokens, most of it the history."),
        ({"calls": 90, "tokens": 20_000}, "many_calls", "It made 90 model calls, and called lookup 89 times."),
        ({"reasoning": 40_000}, "long_output", "A call's output is 40,060 tokens (40,000 of reasoning)."),
        ({"calls": 5, "result_tokens": 70_000}, "large_result", "$0.53 is for sending them again."),
        (
            {"model": "claude-sonnet-4-5", "calls": 20, "tokens": 30_000, "cache": "missed", "system": stamped},
            "cache_miss",
            "Cache hits are 0%: the system prompt changes at its first line.",
        ),
        ({"model": "claude-sonnet-4-5", "calls": 20, "tokens": 30_000, "cache": "unreported"}, "large_prompt", "."),
    ],
)
def test_with_no_normal_the_largest_part_of_the_whole_is_named(shape, cause, sentence):
    [alert] = report(*priced_runs(1, **shape)).alerts
    assert (alert.cause, alert.summary[-len(sentence) :]) == (cause, sentence)


def test_of_results_that_come_together_the_large_one_is_named():
    story = PricedStory()
    story.think(*({"type": "tool_call", "id": f"call_{tool}", "name": tool, "arguments": {}} for tool in "abc"))
    for story.tool in "abc":
        story.call_id = f"call_{story.tool}"
        story.execute().tell("row, " * 160_000 if story.tool == "b" else "ok")
    story.tokens += 200_000
    [alert] = report(story.work(2).finish()).alerts
    assert "The tool b returned about 200,000 tokens" in alert.summary
