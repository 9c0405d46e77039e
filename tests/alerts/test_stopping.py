"""Stops and pauses, from the alert to what a guard hears and back."""

import json

import pytest
from pydantic import ValidationError

from loopwatch.config.settings import Settings
from loopwatch_collector.extract.dialects.common import GUARDED_RUN, OBEYED, OBSERVED, STOPPED
from loopwatch_collector.model.orders import key_of
from tests.alerts.test_orders import ADMIN, INGEST, heard
from tests.support.story import Story

STOP_LOOPS = {"tool_loop": {"stop": True}}


def under_guard(story, run):
    story.about[GUARDED_RUN] = run
    return story


def looping(run="a", **options):
    return under_guard(Story(**options), run).call(times=4)


def obey(story, order, how=STOPPED):
    return story.span("guard stopped the run", {how: "order", OBEYED: order["id"]})


def stop(server, rule="tool_loop"):
    [alert] = [each for each in server.alerts if each["rule"] == rule]
    return server.http.post(f"/api/alerts/{alert['id']}/stop").raise_for_status().json()


def status(server):
    return server.get(f"/api/alerts/{server.alerts[0]['id']}")["stop"]


def page(server):
    return server.page(f"/alerts/{server.alerts[0]['id']}")


def named(server, *runs):
    return [run for run in runs if any(key_of("run", run) in order["keys"] for order in heard(server))]


def test_a_stop_is_asked_once_survives_a_restart_is_obeyed_and_expires(start):
    story = looping()
    server = start().send(story)
    assert f"/alerts/{server.alerts[0]['id']}#stop|Stop this run>" in json.dumps(server.slack.messages)
    assert server.http.get(f"/api/alerts/{server.alerts[0]['id']}/stop").status_code == 405
    assert ("Stop this run" in page(server), status(server)["state"], heard(server)) == (True, "running", [])
    first = stop(server)
    assert (first["state"], first["by"], stop(server.wait(1))) == ("asked", "the admin", first)
    assert 'loopwatch_stops_total{by="person",service="shop"} 1.0' in server.page("/metrics")
    server.restart()
    [order] = heard(server)
    assert {key_of("run", "a"), key_of("call", story.call_id)} <= set(order["keys"])
    assert heard(server, "desk") == []
    server.send(obey(story, order).end())
    assert (status(server)["state"], status(server)["asked_at"]) == ("stopped", first["asked_at"])
    assert status(server)["stopped_at"] > first["asked_at"]
    assert 'loopwatch_stopped_runs_total{service="shop"} 1.0' in server.page("/metrics")
    assert heard(server.wait(901)) == []
    assert "<strong>Stopped</strong>" in page(server)
    assert "Stop this run" not in page(server)


@pytest.mark.parametrize("call_id", [None, "call_0"])
def test_a_neighbour_in_the_same_trace_is_not_named(start, call_id):
    story = under_guard(Story(), "a").call(times=4, call_id=call_id)
    neighbour = under_guard(Story(), "b").user("And the invoice?")
    neighbour.trace_id, neighbour.root, neighbour.now = story.trace_id, story.root, story.now
    server = start().send(story, neighbour.call("invoice", call_id=call_id))
    stop(server)
    server.send(neighbour.call("tax", call_id=call_id))
    assert named(server, "a", "b") == ["a"]
    assert key_of("call", neighbour.call_id) not in heard(server)[0]["keys"]


def test_a_stop_follows_its_run_to_another_worker_and_not_into_the_next_task(start):
    story = looping(conversation="chat")
    server = start().send(story)
    stop(server)
    server.send(under_guard(story.new_trace(), "b").call("invoice"))
    assert named(server, "a", "b") == ["a", "b"]
    story.finish()
    server.send(under_guard(story.new_trace(), "c").user("And the tax?").call("tax"))
    assert named(server, "a", "b", "c") == ["a", "b"]
    assert status(server)["state"] == "ended"


def test_a_loop_with_only_model_spans_each_in_its_own_trace_is_stopped(start):
    server = start(rules=STOP_LOOPS).send(looping(tool_spans=False, parent=False))
    assert (named(server, "a"), status(server)["state"]) == (["a"], "asked")


def test_a_rules_stop_is_withdrawn_when_later_spans_disprove_its_alert(start):
    story = under_guard(Story(), "a").call(times=2).call(result="Found it.")
    server = start(rules=STOP_LOOPS).send(story)
    assert named(server, "a") == ["a"]
    assert heard(server.send(story.call("invoice"))) == []


def test_two_alerts_on_one_run_share_a_stop(start):
    server = start(rules={"cost_per_trace": {"usd": 0.0001}}).send(looping())
    assert stop(server) == stop(server, "cost_per_trace")
    assert len(heard(server)) == 1


def test_a_run_that_has_ended_gets_no_order(start):
    server = start(rules=STOP_LOOPS).send(looping().finish())
    assert (stop(server)["state"], heard(server)) == ("ended", [])
    assert "already ended" in page(server)


def test_an_agent_with_no_guard_is_shown_the_lines_to_add(start):
    server = start(rules=STOP_LOOPS).send(Story().call(times=4))
    assert stop(server)["state"] == "no_guard"
    assert "GraphGuard().middleware()" in page(server)
    assert "but the agent has no guard" in json.dumps(server.slack.messages)


def test_a_run_with_no_guard_is_offered_no_stop(start):
    shown = page(start().send(Story().call(times=4)))
    assert "has no guard" in shown and "Stop this run" not in shown


def test_a_guard_that_only_observes_is_not_said_to_have_stopped(start):
    story = looping()
    server = start().send(story)
    stop(server)
    server.send(obey(story, heard(server)[0], OBSERVED))
    assert (status(server)["state"], status(server)["stopped_at"]) == ("observes", None)


def test_an_alert_with_no_run_says_so(start):
    server = start(custom_rules=[{"name": "rows", "sql": "SELECT 'shop' AS service"}]).wait(1)
    answer = server.http.post(f"/api/alerts/{server.alerts[0]['id']}/stop")
    assert (answer.status_code, "no run to stop" in answer.text, "no run to stop" in page(server)) == (400, True, True)


def test_erasing_the_run_removes_its_stop(start):
    story = looping()
    server = start(rules=STOP_LOOPS).send(story)
    assert heard(server)
    server.http.post("/api/erase", json={"kind": "trace", "name": story.trace_id}).raise_for_status()
    assert (heard(server.wait(1)), server.stores.orders.all()) == ([], [])


@pytest.mark.parametrize(
    ("settings", "stopped"),
    [
        ({}, []),
        ({"tools": {"find": {"rules": STOP_LOOPS}}}, ["b"]),
        ({"rules": STOP_LOOPS, "services": {"shop": {"rules": {"tool_loop": {"stop": False}}}}}, []),
        ({"custom_rules": [{"name": "long", "trace": "llm_calls", "above": 4, "stop": True}]}, ["b"]),
    ],
)
def test_a_rule_stops_what_its_backtest_says(start, settings, stopped):
    stories = {"a": looping(), "b": under_guard(Story(), "b").call("find", times=5)}
    server = start(**settings).send(*stories.values())
    assert named(server, "a", "b") == stopped
    tried = server.http.post("/api/backtest", json={"settings": settings}).json()
    assert {each["trace_id"] for each in tried["would_stop"]} == {stories[run].trace_id for run in stopped}


def test_a_silence_holds_the_message_and_not_the_stop_which_the_message_then_tells_of(start):
    server, story = start(rules=STOP_LOOPS), looping()
    silence = server.http.post("/api/silences", json={"matchers": {"service": "*"}, "duration": "1h", "reason": "x"})
    server.send(story)
    server.send(obey(story, heard(server)[0]))
    assert server.slack.messages == []
    server.http.delete(f"/api/silences/{silence.json()['id']}")
    assert "Stopped by the rule tool_loop" in json.dumps(server.wait(5).slack.messages)
    assert server.hook.alerts[0]["stop"] == {"state": "stopped", "by": "the rule tool_loop"}


def test_a_long_run_is_stopped_from_its_window(start):
    story = under_guard(Story(history=4), "a")
    for page_number in range(160):
        story.call(arguments={"page": page_number}, result=f"Page {page_number}")
    server = start(rules={"llm_calls_per_trace": {"enabled": False}} | STOP_LOOPS).send(story)
    server.send(story.call(times=4).spans[320:])
    assert named(server, "a") == ["a"]
    server.send(obey(story, heard(server)[0]).spans[-1:])
    assert server.stores.orders.all()[0].obeyed_at


@pytest.mark.parametrize(
    "settings",
    [
        {"rules": {"rate_spike": {"stop": True}}},
        {"services": {"shop": {"rules": {"service_quiet": {"stop": True}}}}},
        {"custom_rules": [{"name": "rows", "sql": "SELECT 1", "stop": True}]},
    ],
)
def test_stop_is_refused_where_there_is_no_run(settings):
    with pytest.raises(ValidationError, match=r"stop"):
        Settings.model_validate(settings)


def test_a_pause_lasts_until_it_is_resumed(start):
    server = start().send(Story("team/shop").finish())
    mistyped = server.http.post("/api/services/team/shp/pause")
    assert (mistyped.status_code, "Did you mean 'team/shop'?" in mistyped.text) == (404, True)
    for _ in range(2):
        server.http.post("/api/services/team%2Fshop/pause").raise_for_status()
    server.wait(7 * 86_400).restart()
    assert ([order["kind"] for order in heard(server, "team/shop")], heard(server)) == (["pause"], [])
    assert "team/shop is paused" in server.page("/")
    assert server.http.post("/api/services/team/shp/resume").status_code == 404
    answers = [server.http.post("/api/services/team/shop/resume").json()["was_paused"] for _ in range(2)]
    assert (answers, heard(server, "team/shop"), server.get("/api/pauses")) == ([True, False], [], {"pauses": []})


def test_the_ingest_token_can_neither_order_nor_list(start):
    server = start(ingest_token=INGEST, admin_token=ADMIN)
    server.http.headers["Authorization"] = f"Bearer {INGEST}"
    posts = ("/api/alerts/x/stop", "/api/services/shop/pause", "/api/services/shop/resume", "/alerts/x/stop", "/pause")
    assert {server.http.post(path).status_code for path in posts} | {server.http.get("/api/pauses").status_code} == {
        401
    }
