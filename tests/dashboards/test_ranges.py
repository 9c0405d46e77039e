"""Every figure of the overview belongs to its range and filters, or says what it covers."""

import json
import re
from html import unescape

import pytest

from loopwatch.config.settings import Settings
from loopwatch_collector.runs.summary import timestamp
from loopwatch_collector.store.browsing import TraceFilter
from loopwatch_dashboards.assistants.tools import Tools
from tests.dashboards.test_figures import CALL, QUIET, in_service, near
from tests.support.story import Story, loop


def text_of(page):
    return " ".join(unescape(re.sub(r"<[^>]*>", "", page)).split())


@pytest.mark.slow
def test_a_problem_has_the_figures_of_the_range_and_the_version_that_it_began_in(start):
    server = start(**QUIET).send(loop(user="ann", service_version="1.6.0")).wait(60)
    cut = timestamp(server.now)
    pinned = server.get("/api/overview", to=cut)
    server.wait(60).send(*(loop(4, at=server.now, user=user, service_version="1.7.0") for user in "bc")).wait(60)
    assert server.get("/api/overview", to=cut) == pinned
    assert "1 alert · 1 user · since 1.6.0 ·" in text_of(server.page(f"/?to={cut}"))

    tools = Tools(server.http.app.state.site)
    for query, alerts, calls in ({"to": cut}, 1, 2), ({"from": cut}, 2, 6), ({}, 3, 8):
        overview = server.get("/api/overview", **query)
        [listed] = server.get("/api/problems", **query)["problems"]
        [told] = json.loads(tools.list_problems(start=query.get("from", ""), end=query.get("to", "")))["problems"]
        assert overview["pressing"]["problems"] == [listed] and listed["first_version"] == "1.6.0"
        assert sum(version["alert_count"] for version in listed["versions"]) == alerts
        for row in listed, told:
            assert (row["alert_count"], row["runs"], row["users"]) == (alerts,) * 3
            assert row["wasted_usd"] == near(calls * CALL) == overview["totals"]["wasted_usd"]
    assert "2 alerts · 2 users · since 1.6.0, also in 1.7.0" in text_of(server.page(f"/problems?from={cut}"))
    assert "cover all versions" in server.page("/problems?version=1.7.0")
    assert "cover all that time" in server.page(f"/problems/{listed['id']}?to={cut}")


def test_a_run_that_crosses_a_pinned_range_keeps_what_it_did_inside(start):
    server, story = start(**QUIET), Story().call(times=3)
    story.model = "our-own"
    server.send(story.call("read")).wait(20)
    story.model, first = "gpt-4o-mini", timestamp(server.now)
    server.wait(5).send(story.call("poll", times=4)).wait(20)
    middle = {"from": first, "to": timestamp(server.now)}

    def figures(**query):
        overview = server.get("/api/overview", **query)
        return (
            [(run["llm_calls"], run["cost_usd"]) for run in overview["costliest"]],
            sum(problem["wasted_usd"] for problem in overview["pressing"]["problems"]),
            [spot["kind"] for spot in overview["blind_spots"]],
        )

    server.wait(5).send(story.call("poll", times=2)).wait(20)
    end = {"from": middle["to"], "to": timestamp(server.now)}
    server.wait(5).send(story.finish()).wait(400)
    assert figures(to=first) == ([(4, near(3 * CALL))], near(2 * CALL), ["no_price"])
    assert figures(**middle)[:2] == ([(4, near(4 * CALL))], near(3 * CALL))
    assert figures(**end)[:2] == ([(2, near(2 * CALL))], near(2 * CALL))
    assert "sums its whole run" in server.page(f"/traces?to={first}")


@pytest.mark.slow
def test_a_service_inside_anothers_traces_has_its_own_deploys_and_figures(start):
    server = start(**QUIET)
    for front, research in ("7", "1.0"), ("7", "1.1"), ("8", "1.1"):
        story = Story("front", at=server.now, service_version=front).call("ask_research")
        story.resource["service.version"] = research
        in_service(story, "research").call("web").call("read")
        story.resource["service.version"] = front
        server.send(in_service(story, "front").finish()).wait(600)

    def marks(**query):
        return [(each["service"], each["version"]) for each in server.get("/api/overview", **query)["deploys"]]

    assert marks() == [("research", "1.1"), ("front", "8")]
    assert marks(service="research") == [("research", "1.1")]
    assert 'class="deploy"' in server.page("/cost?service=research")
    own = server.get("/api/overview", service="research")
    assert [(run["service"], run["cost_usd"]) for run in own["costliest"]] == [("research", near(2 * CALL))] * 3
    assert "can all be seen in research" in server.page("/?service=research")
    server.service.apply(Settings(services={"research": {"ignore": True}}))
    assert "no completed model call" not in server.page("/?service=research")


def test_the_notice_of_a_missing_price_has_no_number_to_copy_and_goes_with_the_price(start):
    server = start(**QUIET).send(Story(model="acme-70b").finish(), Story().finish())
    [spot] = server.get("/api/blind-spots")["blind_spots"]
    assert spot["fix"].endswith('prices: {"acme-70b": {input: INPUT_PRICE, output: OUTPUT_PRICE}}')
    server.service.apply(Settings(prices={"acme-70b": {"input": 1, "output": 2}}))
    shown = text_of(server.page("/"))
    assert "There is no price" not in shown and "+1 unpriced call" in shown and "stay unpriced" in shown


def test_problems_that_need_attention_stand_beside_no_count_of_zero(start):
    server = start(**QUIET).send(loop()).wait(60)
    shown = text_of(server.page("/"))
    assert "1 problem needs attention" in shown and not re.search(r"\b0 \w* ?alerts|running", shown)
    assert "1 alert still running" in server.send(Story(at=server.now).call(times=3)).page("/")


@pytest.mark.slow
def test_an_acknowledged_problem_that_has_grown_needs_attention_in_a_short_range_too(start):
    server = start(**QUIET).send(loop())
    server.http.post(f"/api/problems/{server.alerts[0]['problem_id']}/acknowledge")
    server.send(*(loop() for _ in range(9))).wait(60).wait(3600).send(loop(at=server.now))
    [problem] = server.get("/api/overview", range="15m")["pressing"]["problems"]
    assert (problem["alert_count"], problem["needs_someone"]) == (1, True)


def test_the_costliest_run_of_a_range_is_found_behind_runs_that_cost_more_outside_it(start):
    server, before = start(rules={"cost_per_trace": False}), [Story(tokens=900_000).call() for _ in range(5)]
    server.send(*before).wait(100)
    since = server.now
    for story in before:
        story.tokens = 1000
    server.send(*(story.finish() for story in before), within := Story(tokens=50_000).finish())
    [run] = server.stores.browse.costliest_runs(TraceFilter(since), 1)
    assert run["trace_id"] == within.trace_id
