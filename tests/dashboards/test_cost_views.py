"""Where the money goes: a call's tokens, a run's cost by version, savings, and the evidence of cost alerts."""

import html
import re

import pytest
from pytest import approx

from loopwatch.demo.broken_cache import invent_deploy
from loopwatch_dashboards.web.formats import in_url
from tests.dashboards.test_mcp import HOSTILE, call, markdown_of, text_of
from tests.support.priced_runs import POLICY, PricedStory, priced_runs
from tests.support.story import Story

FRESH, CACHED = 2.5e-6, 1.25e-6  # gpt-4o's price for a token


def stamped(call):
    return f"It is 12:{call}.\n{POLICY}"


def words(page):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", "", page)).split())


def savings(server, **query):
    return {saving["cause"]: saving for saving in server.get("/api/cost", **query)["savings"]}


def amounts(server, **query):
    return [saving["usd"] for saving in savings(server, **query).values()]


def test_a_trace_shows_each_calls_tokens_and_what_its_prompt_is_made_of(start):
    warm = PricedStory(reasoning=500).work(1, "read", 9000).work(4, result_tokens=300).finish()
    missed = PricedStory(cache="missed", system=stamped).work(1).finish()
    unreported = PricedStory(cache="unreported", system=stamped).work(1).finish()
    server = start().send(warm, missed, unreported)

    trace = server.get(f"/api/traces/{warm.trace_id}")
    first, *_, last = trace["model_calls"]
    expected = {"input": 2500, "cached": 2400, "fresh": 100, "cache_write": 0, "output": 560, "reasoning": 500}
    assert first["tokens"] == expected and first["prompt"]["results"] == []
    prompt, largest = last["prompt"], last["prompt"].pop("results")
    assert [(each["name"], each["tokens"]) for each in largest] == [("read", 9000), ("lookup", 300), ("lookup", 300)]
    assert largest[0]["span_id"] == trace["tool_calls"][0]["span_id"]
    assert prompt["other_result_tokens"] == 600 and prompt["system_tokens"] == approx(len(POLICY) / 4, rel=0.1)
    assert sum(prompt.values()) + 9600 == last["tokens"]["input"]
    assert not any(each["cache_miss"] for each in trace["model_calls"])
    page = server.page(f"/traces/{warm.trace_id}?span={last['span_id']}")
    assert "2,400 + 100 → 560" in page and f'data-span="{largest[0]["span_id"]}">read</a>' in page
    assert "360 fresh · 560 out (500 of reasoning)" in words(page) and "estimated tokens" in page

    second = server.get(f"/api/traces/{missed.trace_id}")["model_calls"][1]
    assert second["cache_miss"] == {"tokens": 2500, "prefix_change": "the system prompt changes at its first line"}
    assert "changes at its first line" in server.page(f"/traces/{missed.trace_id}/spans/{second['span_id']}")

    second = server.get(f"/api/traces/{unreported.trace_id}")["model_calls"][1]
    assert (second["tokens"]["cached"], second["tokens"]["fresh"], second["cache_miss"]) == (None, None, None)
    assert "2,760 in (cache unknown)" in server.page(f"/traces/{unreported.trace_id}?span={second['span_id']}")


def test_each_saving_has_its_dollars_and_examples_and_tells_no_channel(start):
    missed = PricedStory("cold", cache="missed", system=stamped).work(2).finish()
    large = PricedStory("reader").work(1, "read", 9000).work(2).finish()
    server = start().send(missed, large, *priced_runs(2)).wait(60)
    found = savings(server)
    [cold], [reader] = found["cache_miss"]["sources"], found["large_result"]["sources"]
    assert found["cache_miss"]["usd"] == cold["usd"] == approx((2500 + 2760) * (FRESH - CACHED))
    assert (cold["service"], cold["prefix_change"]) == ("cold", "the system prompt changes at its first line")
    assert found["large_result"]["usd"] == reader["usd"] == approx(2 * 9000 * CACHED)
    assert (reader["tool"], reader["examples"]) == ("read", [{"trace_id": large.trace_id, "usd": reader["usd"]}])
    assert all(each["method"] and each["advice"] and not each["unknown"] for each in found.values())
    assert amounts(server, service="shop") == [0, 0, 0]
    page = server.page("/cost")
    assert "What could be saved" in page and f"/traces/{missed.trace_id}" in page and "cache breakpoint" in page
    assert (server.alerts, server.slack.messages) == ([], [])


def test_no_dollar_is_saved_twice(start):
    """One run misses the cache, sends a large result again, and then loops with both."""

    def run(service, repeats):
        story = PricedStory(service, cache="missed", system=stamped).work(1, "read", 9000).work(2)
        return story.call(times=repeats).finish()

    server = start().send(looping := run("looping", 8), run("longer", 12))
    cost = server.get("/api/cost", service="looping")
    missed, resent, wasted = amounts(server, service="looping")
    assert min(missed, resent, wasted) > 0 and wasted == cost["totals"]["wasted_usd"]
    assert cost["savings_usd"] == approx(missed + resent + wasted)
    assert cost["savings_usd"] < cost["totals"]["spend_usd"]
    # More repeats are more waste, and nothing else: only the last answer's prompt is a little longer.
    assert amounts(server, service="longer")[:2] == [approx(missed + 4 * 60 * (FRESH - CACHED)), approx(resent)]
    [source] = cost["savings"][2]["sources"]
    assert (source["tool"], source["examples"]) == ("search", [{"trace_id": looping.trace_id, "usd": approx(wasted)}])
    assert server.get(f"/api/problems/{source['problem_id']}")["service"] == "looping"


def test_savings_belong_to_the_range_and_the_filters(start):
    story = PricedStory(cache="missed", system=stamped, deployment_environment="prod").work(6)
    server = start().send(story)
    middle, sent = in_url(server.wait(30).now), len(story.spans)
    server.wait(30).send(story.finish().spans[sent:])
    assert amounts(server)[0] > 0 and amounts(server, environment="prod") == amounts(server)
    assert amounts(server, environment="test") == [None] * 3
    for half in ({"from": middle}, {"to": middle}):
        cost = server.get("/api/cost", **half)
        assert cost["totals"]["spend_usd"] > 0 and cost["versions"] == []
        assert cost["savings"][0]["usd"] is None and "outside this range" in cost["savings"][0]["unknown"][0]

    shared = PricedStory("front", cache="missed", system=stamped).work(1, "read", 9000).work(6).finish()
    for span in shared.spans[2:-1]:
        span.resource["service.name"] = "back"
    server.send(shared)
    for service in ("front", "back"):
        cost = server.get("/api/cost", service=service)
        assert (cost["savings_usd"] or 0) <= cost["totals"]["spend_usd"] and cost["savings"][1]["unknown"]


def test_versions_have_their_typical_and_costly_run_and_what_cant_be_known_is_unknown(start):
    old = [PricedStory(service_version="1", tokens=1000 * size).finish() for size in (2, 3, 40)]
    server = start().send(*old).send(*priced_runs(1, service_version="2", cache="missed"))
    server.send(PricedStory(service_version="2", cache="missed").work(9))  # still going
    server.send(*priced_runs(1, service="silent", cache="unreported"), *priced_runs(1, service="own", model="ours"))
    cost = server.get("/api/cost")
    rows = {(row["service"], row["figures"]["version"]): row["figures"] for row in cost["versions"]}
    prices = [server.get(f"/api/traces/{story.trace_id}")["cost_usd"] for story in old]
    assert list(rows)[:2] == [("shop", "2"), ("shop", "1")] and cost["version_count"] == 4
    assert (rows["shop", "1"]["typical_usd"], rows["shop", "1"]["costly_usd"]) == approx(tuple(prices[1:]))
    assert rows["shop", "1"]["cache_hit_rate"] == approx(1 - 300 / 45_000)
    assert (rows["shop", "2"]["runs"], rows["shop", "2"]["cache_hit_rate"]) == (1, 0)
    assert (rows["silent", ""]["cache_hit_rate"], rows["own", ""]["typical_usd"]) == (None, None)
    assert {row["name"] for row in cost["rows"] if row["cache_hit_rate"] is None} == {"silent"}
    assert cost["savings"][0]["unknown"] == ["1 run with no cache figure", "1 run with calls that have no price"]
    assert amounts(server, service="silent") == [None, 0, 0] and amounts(server, service="own") == [None] * 3
    assert "Cache hitsunknown" in words(server.page("/cost?service=silent"))

    empty = "defaultValueOfArgumentType(task)"  # as an earlier release stored it
    server.stores.database.command(
        f"ALTER TABLE trace_totals UPDATE task = {empty} WHERE 1 SETTINGS mutations_sync = 2"
    )
    assert amounts(server)[:2] == [None, None] and "stored by an earlier release" in server.page("/cost")


def test_a_costly_runs_alert_shows_where_the_money_went(start):
    story = PricedStory(tokens=60_000).work(1, HOSTILE, 90_000).work(5).finish()
    server = start().send(story, Story("looping").call(times=3).finish())
    alerts = {alert["rule"]: server.get(f"/api/alerts/{alert['id']}") for alert in server.alerts}
    assert alerts["tool_loop"]["spending"] is None
    alert = alerts["cost_per_trace"]
    costliest = alert["spending"]["costliest_calls"]
    assert (costliest[0]["number"], costliest[0]["prompt"]["results"][0]["tokens"], len(costliest)) == (2, 90_000, 3)
    page = server.page(f"/alerts/{alert['id']}")
    assert "Where the money went" in page and "90,000" in page and "<img src=x>" not in page + server.page("/cost")
    assert (
        "is about 90,000 tokens of it" in (markdown := markdown_of(server, alert))
        and "\n# EVIL" not in markdown.split("## Where")[1]
    )
    told = call(server, "explain_alert", alert_id=alert["id"])["spending"]["costliest_calls"][0]
    assert text_of(told["prompt"]["results"][0]["name"]).startswith("EVIL")
    found = call(server, "find_savings", service="shop")
    resent = found["savings"][1]
    assert text_of(resent["sources"][0]["tool"]).startswith("EVIL") and "untrusted" not in resent["method"]
    assert resent["sources"][0]["examples"][0]["trace_id"] == story.trace_id
    assert found["versions"][0]["figures"]["typical_usd"] == approx(alert["cost_usd"])


def test_the_demos_deploy_breaks_the_cache_and_its_alert_compares_the_versions(start):
    server = start()
    invent_deploy(server.stores, server.now)
    server.restart()
    [alert] = server.wait(1).alerts
    assert alert["summary"].startswith("v1.1 costs 6 times as much a run as v1.0")
    assert alert["summary"].endswith("from 97% to 0%: the system prompt now changes at its first line.")
    compared = server.get(f"/api/alerts/{alert['id']}")["comparison"]
    page = server.page(f"/alerts/{alert['id']}")
    for side, version, hits in ((compared["before"], "1.0", 0.97), (compared["after"], "1.1", 0)):
        assert (side["version"], side["runs"], round(side["cache_hit_rate"], 2)) == (version, 24, hits)
        assert f"${side['typical_usd']:.4f}" in alert["summary"] and len(side["examples"]) == 3
        for example in side["examples"]:
            assert server.get(f"/api/traces/{example['trace_id']}/waterfall")["version"] == version
            assert f"/traces/{example['trace_id']}" in page
    assert "A typical run costs $0.0150. Cache hits: 97%." in markdown_of(server, alert)
    assert alert["subject"] not in html.unescape(page)


@pytest.mark.slow
def test_with_one_version_a_regression_compares_the_last_hour_of_the_agent_that_rose(start):
    def runs(tokens):
        return [*priced_runs(22, 1, agent="planner", tokens=tokens), *priced_runs(22, 1, agent="greeter")]

    server = start().send(*runs(2500)).wait(7200).send(*runs(25_000)).wait(60)
    [alert] = server.alerts
    compared = server.get(f"/api/alerts/{alert['id']}")["comparison"]
    sides = [(side["runs"], side["input_tokens_per_call"]) for side in (compared["before"], compared["after"])]
    assert (compared["agent"], sides) == ("planner", [(22, 2500), (22, 25_000)])


def test_a_first_call_that_misses_the_cache_is_an_unknown_saving_with_a_bound(start):
    opening = {"system": lambda call: "x" * 8000, "calls": 1}
    server = start().send(*priced_runs(4, cache="missed", **opening), *priced_runs(2, **opening))
    saving = server.get("/api/cost")["savings"][0]
    assert saving["usd"] == 0
    assert "up to $0.0100 more" in saving["unknown"][0]  # 2,000 tokens at $1.25 a million, four times
