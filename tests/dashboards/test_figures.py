"""Each model call counts once, for its own service and user, at its own time, and is wasted once."""

import os
import random
import re
from collections import Counter

import pytest

from loopwatch_alerts.engine.evaluation import reviews
from loopwatch_collector.runs.summary import timestamp
from loopwatch_dashboards.queries import cost
from tests.support.story import Story, loop, new_id, report

QUIET = {"slack_webhook_url": None, "webhook_url": None}
CALL = 0.00018


def near(usd):
    return pytest.approx(usd, abs=1e-8)


def totals(server, **scope):
    return server.get("/api/overview", **scope)["totals"]


def metric(server, name):
    server.page("/metrics")  # a new counter shows 0 once
    found = re.findall(rf'^loopwatch_{name}{{service="(.*)"}} (\S+)', server.page("/metrics"), re.MULTILINE)
    return {service: float(value) for service, value in found}


def two_alerts_at_once(story, times=4):
    """Each response asks for a tool that fails, and for a write that may have gone through."""
    for _ in range(times):
        ids = {tool: f"call_{new_id()}" for tool in ("get_invoice", "send_invoice")}
        asked = [{"type": "tool_call", "id": each, "name": tool, "arguments": {"id": 1}} for tool, each in ids.items()]
        other = {"type": "tool_call", "id": f"call_{new_id()}", "name": "read", "arguments": {"page": new_id()}}
        story.think(*asked, other)
        for part, result in zip(
            [*asked, other], ("Error: 403 forbidden", "Error: read timed out", new_id()), strict=True
        ):
            story.tool, story.call_id = part["name"], part["id"]
            story.execute().tell(result)
    return story


def in_service(story, service):
    story.resource["service.name"] = service
    return story


def troubled(chance, user):
    story = Story(chance.choice("ab"), conversation="everyone", user=user, tokens=chance.choice([900, 7000]), history=8)
    for _ in range(chance.choice([1, 3, 12])):
        story.model = chance.choice(["gpt-4o-mini", "gpt-4o", "gpt-4o", "our-own"])
        chance.choice(
            [
                lambda: story.call("read", {"page": new_id()}, new_id()),
                lambda: story.call("search", {"q": new_id()}, times=chance.choice([2, 4, 9])),
                lambda: story.call("refund", {"order": new_id()}, "Paid.", times=2),
                lambda: two_alerts_at_once(story),
                lambda: in_service(story, chance.choice("abc")),
            ]
        )()
    return story.finish()


@pytest.mark.parametrize("seed", range(int(os.environ.get("LOOPWATCH_TEST_SEEDS", 2))))
def test_waste_is_within_spend_and_every_view_adds_up_to_the_same(start, monkeypatch, seed):
    for module, name, small in [
        (reviews, "MAX_SAVED_SPANS", 50),
        (reviews, "MIN_SPANS_A_SECOND", 2),
        (cost, "MAX_ROWS", 4),
    ]:
        monkeypatch.setattr(module, name, small)
    monkeypatch.setattr("tests.support.story._chance", chance := random.Random(seed))
    stories = [troubled(chance, f"user-{n}") for n in range(6)]
    spans = sorted((span for story in stories for span in story.spans), key=lambda span: span.end)
    server = start(**QUIET)
    began = server.now
    for at in range(0, len(spans), 40):
        server.post(spans[at : at + 40])
        server.judge(chance.choice([1, 40]))
    for seconds in (12, 2000, 12):
        server.judge(seconds)

    turns = [turn for trace in report(spans).traces for turn in trace.turns]
    overview = server.get("/api/overview")
    whole = overview["totals"]
    assert whole["spend_usd"] == near(sum(turn.cost or 0 for turn in turns))
    assert whole["wasted_usd"] == near(report(spans).as_json()["wasted_usd"])
    assert 0 < whole["wasted_usd"] < whole["spend_usd"]
    assert all((point["wasted_usd"] or 0) <= (point["spend_usd"] or 0) + 1e-9 for point in overview["series"])
    for by in ("service", "model", "user", "conversation"):
        answer = server.get("/api/cost", by=by)
        rows = [*answer["rows"], *filter(None, [answer["rest"]])]
        assert answer["totals"] == whole
        assert sum(row["cost_usd"] or 0 for row in rows) == near(whole["spend_usd"])
        assert sum(row["llm_calls"] for row in rows) == len(turns)
        assert sum(row["unpriced_calls"] for row in rows) == whole["unpriced"]
    problems = server.get("/api/problems", limit=1000)["problems"]
    assert sum(problem["wasted_usd"] or 0 for problem in problems) == near(whole["wasted_usd"])

    spent, wasted = metric(server, "spend_usd_total"), metric(server, "wasted_usd")
    assert sum(wasted.values()) == near(whole["wasted_usd"])
    for service in "abc":
        own, usd = totals(server, service=service), sum(t.cost or 0 for t in turns if t.span.service == service)
        assert (own["spend_usd"] or 0, spent.get(service, 0)) == (near(usd), near(usd))
        assert (own["wasted_usd"] or 0) == near(wasted.get(service, 0))
        assert (own["wasted_usd"] or 0) <= usd + 1e-9
    cut = timestamp(began + 30)
    halves = totals(server, to=cut), totals(server, **{"from": cut})
    for name in ("spend_usd", "wasted_usd", "runs", "loops", "duplicates", "unpriced_wasted"):
        assert sum(half[name] or 0 for half in halves) == near(whole[name])


def test_two_alerts_on_the_same_calls_share_their_waste(start):
    server = start(**QUIET, tools={"send_invoice": {"rules": {"tool_loop": False}}}).send(
        two_alerts_at_once(Story(), 6).finish()
    )
    overview = server.get("/api/overview")
    assert [alert["wasted_usd"] for alert in server.alerts] == [near(5 * CALL)] * 2
    assert overview["totals"]["wasted_usd"] == near(5 * CALL)
    assert [tool["wasted"] for tool in overview["worst_tools"]] == [near(2.5 * CALL)] * 2


def test_a_retracted_alert_wastes_nothing(start):
    story = Story()
    for n in range(3):
        story.call().call("edit", {"line": n}, f"Changed {n}.")
    searches = [span for n, span in enumerate(story.finish().spans) if n % 4 < 2]
    for span in searches:  # their prompts would show the edits
        span.attributes.pop("gen_ai.input.messages", None)
    server = start(**QUIET).send(searches).wait(15)
    assert totals(server)["wasted_usd"] == near(2 * CALL)
    server.send(story)
    assert [alert["state"] for alert in server.alerts] == ["retracted"]
    assert (totals(server)["wasted_usd"], metric(server, "wasted_usd")) == (0, {"shop": near(0)})


def test_unpriced_waste_is_unknown(start):
    server = start(**QUIET).send(loop(model="our-own"), Story().finish())
    assert (totals(server)["wasted_usd"], totals(server)["unpriced_wasted"]) == (None, 2)
    assert server.get("/api/problems")["problems"][0]["wasted_usd"] is None
    assert all('"Wasted: unknown"' in server.page(path) for path in ("/", "/cost"))


def test_a_second_service_in_a_trace_has_its_own_alert_and_settings(start):
    story = in_service(Story("front").call("ask_research"), "research").call("web", times=3)
    server = start(**QUIET).send(in_service(story, "front").finish())
    assert [alert["service"] for alert in server.alerts] == ["research"]
    assert [trace["trace_id"] for trace in server.get("/api/traces", service="research")["traces"]] == [story.trace_id]
    assert report(story, services={"research": {"ignore": True}}).alerts == []
    rows = server.stores.database.rows("SELECT service FROM model_calls")
    assert Counter(row["service"] for row in rows) == {"front": 2, "research": 3}


def test_users_who_share_an_id_keep_their_own_runs_and_cost(start):
    server = start(**QUIET)
    for batch in range(2):
        stories = [Story(conversation="prod", user=f"u{batch}{n}").call("cancel", {}, "Done.") for n in range(18)]
        server.send(*(story.finish() for story in stories))
    assert (server.alerts, totals(server)["runs"]) == ([], 36)
    assert [row["cost_usd"] for row in server.get("/api/cost", by="user")["rows"]] == [near(2 * CALL)] * 36


def test_a_fixed_range_keeps_its_figures_when_a_trace_goes_on_and_its_alert_closes(start):
    server, story = start(**QUIET), Story().call(times=4)
    server.send(story).wait(20)
    cut = timestamp(server.now)
    before = totals(server, to=cut)
    server.wait(100).send(story.call("read").finish()).wait(400)
    after = totals(server, **{"from": cut})
    assert (before["loops"], totals(server, to=cut)) == (1, before)
    assert (after["runs"], after["loops"], after["wasted_usd"], after["spend_usd"]) == (0, 0, 0, near(2 * CALL))


def test_blind_spots_follow_the_environment_and_price_each_model(start):
    unpriced = [Story(model=model, deployment_environment="test").finish() for model in ("ours-1", "ours-2")]
    server = start(**QUIET).send(*unpriced, Story(deployment_environment="prod").finish())
    assert server.get("/api/blind-spots", environment="prod")["blind_spots"] == []
    [spot] = server.get("/api/blind-spots", environment="test")["blind_spots"]
    assert '"ours-1": {input' in spot["fix"]
    assert '"ours-2": {input' in spot["fix"]
