"""Stops and pauses, from the alert to what a guard hears and back."""

import json

import pytest
from pydantic import ValidationError

from loopwatch.config.settings import Settings
from loopwatch_collector.extract.dialects.common import GUARDED_RUN, IGNORES_ORDERS, OBEYED, OBSERVED, STOPPED
from loopwatch_collector.model.orders import key_of
from tests.alerts.rules.test_stalled_call import Hung
from tests.alerts.test_orders import ADMIN, INGEST, heard
from tests.dashboards.test_mcp import ACCEPT, LIST
from tests.support.story import SECOND, Story, spans_of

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
    assert "loopwatch.instrument(guard=True)" in page(server)
    assert "but the agent has no guard" in json.dumps(server.slack.messages)


@pytest.mark.parametrize(
    ("about", "state"),
    [
        ({}, "no_guard"),
        ({GUARDED_RUN: "a", IGNORES_ORDERS: "observes"}, "observes"),
        ({GUARDED_RUN: "a", IGNORES_ORDERS: "not_listening"}, "not_listening"),
    ],
)
def test_no_stop_or_pause_is_offered_that_nothing_would_obey(start, about, state):
    story = Story()
    story.about |= about
    server = start().send(story.call(times=4))
    assert (status(server)["state"], status(server)["can_stop"]) == (state, False)
    assert server.titles == ["Tool loop in shop"]
    for shown in json.dumps(server.slack.messages), page(server), server.page("/"):
        assert "Stop this run" not in shown and 'action="/pause"' not in shown
    asked = stop(server)
    assert (asked["state"], bool(asked["fix"])) == (state, True)
    assert "Stop this run" not in page(server.wait(7 * 3600))  # the stop has expired, and the run may be taken up


def with_guarded_tools(story, times):
    """As under `@guard.tool` alone: its model calls carry no id."""
    for _ in range(times):
        story.ask("search", {"q": "order"}).execute(**{GUARDED_RUN: "a"}).tell("Nothing found.")
    return story


def refuse_tool(server, story):
    story.ask("search", {"q": "order"})
    story.span("guard told the run to stop", {STOPPED: "stop", OBEYED: heard(server)[0]["id"], GUARDED_RUN: "a"})
    return server.send(story.execute("Stopped by Loopwatch").tell("Stopped by Loopwatch"))


@pytest.mark.slow
def test_a_run_that_goes_on_is_not_said_to_be_stopped_anywhere(start):
    server, story = start(rules=STOP_LOOPS), with_guarded_tools(Story(), 4)
    silence = server.http.post("/api/silences", json={"matchers": {"service": "*"}, "duration": "1h", "reason": "x"})
    refuse_tool(server.send(story), story)
    assert status(server)["state"] == "asked"
    server.send(story.call("invoice").call("tax"))
    told = status(server)
    assert (told["state"], told["stopped_at"], told["can_stop"]) == ("not_stopped", None, False)
    assert told["calls_since"] == {"model_calls": 2, "tool_calls": 2, "cost_usd": pytest.approx(0.00036)}
    assert all(part in page(server) for part in ("Not stopped", "spent $0.0004", "still going", "guard=True"))
    explain = {"name": "explain_alert", "arguments": {"alert_id": server.alerts[0]["id"]}}
    over_mcp = server.http.post("/mcp", json=LIST | {"method": "tools/call", "params": explain}, headers=ACCEPT)
    assert told["detail"] in over_mcp.text
    server.http.delete(f"/api/silences/{silence.json()['id']}")
    assert "Not stopped: the rule tool_loop asked" in json.dumps(server.wait(5).slack.messages)
    assert server.hook.alerts[0]["stop"]["state"] == "not_stopped"
    assert 'loopwatch_stopped_runs_total{service="shop"} 1.0' not in server.page("/metrics")
    assert "It has ended since" in status(server.send(story.finish()).wait(3600))["detail"]


@pytest.mark.parametrize("has_root", [True, False])
def test_a_refused_tool_is_a_stop_once_the_run_is_closed_or_silent(start, has_root):
    story = with_guarded_tools(Story(), 4)
    server = start(rules=STOP_LOOPS).send(story)
    assert "so it may go on" in json.dumps(server.slack.messages)
    refuse_tool(server, story)
    assert status(server.send(story.end("RunStopped")) if has_root else server.wait(31))["state"] == "stopped"


@pytest.mark.slow
def test_a_run_that_goes_on_after_its_guards_own_ending_is_not_said_to_have_ended(start):
    story = with_guarded_tools(Story(), 4).span("guard told the run to stop", {STOPPED: "loop", GUARDED_RUN: "a"})
    server = start().send(story.call("invoice"))
    assert (status(server)["state"], status(server)["can_stop"]) == ("not_stopped", False)
    assert "Stop this run" not in json.dumps(server.slack.messages)


def test_a_run_that_hangs_in_its_first_call_is_not_said_to_have_ended(start):
    report = Hung(None).report(600)
    for span in spans_of(report):
        span.attributes[GUARDED_RUN] = "a"
    told = status(start().send(report))
    assert (told["state"], told["can_stop"]) == ("running", True)


def test_another_agents_calls_in_the_trace_do_not_undo_a_stop(start):
    story = looping()
    server = start(rules=STOP_LOOPS).send(story)
    server.send(obey(story, heard(server)[0]))
    other = Story().user("Write an apology.")
    other.trace_id, other.root, other.now = story.trace_id, story.root, story.now
    assert status(server.send(other.answer()))["state"] == "stopped"


@pytest.mark.slow
def test_a_stop_that_was_obeyed_follows_its_run_to_another_worker(start):
    story = under_guard(Story(conversation="chat"), "a").call(times=4, call_id="call_0")
    server = start(rules=STOP_LOOPS).send(story)
    server.send(obey(story, heard(server)[0]))
    server.send(under_guard(story.new_trace(), "b").call("invoice", call_id="call_0"))
    assert (named(server, "a", "b"), status(server)["state"]) == (["a", "b"], "not_stopped")
    assert status(server.send(obey(story, heard(server)[0])))["state"] == "stopped"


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
    server = start().send(under_guard(Story("team/shop"), "a").finish())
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


def paused(server):
    [pause] = server.get("/api/pauses")["pauses"]
    return pause["state"], pause["model_calls_since"], "shop is paused" in server.page("/")


@pytest.mark.slow
def test_a_pause_that_nothing_obeys_says_so_and_then_what_is_spent(start):
    server = start().send(Story().finish())
    assert "No guard is known to obey" in server.http.post("/api/services/shop/pause").json()["summary"]
    assert paused(server) == ("no_guard", 0, False)
    server.wait(1).send(Story().call().finish(), Story("desk").finish())
    assert paused(server) == ("still_spending", 2, False)
    assert "2 model calls since, and spent $0.0004" in server.page("/")


@pytest.mark.parametrize(("how", "state"), [(STOPPED, "paused"), (OBSERVED, "no_guard")])
def test_a_job_that_was_idle_for_days_is_paused_once_its_guard_has_refused_a_run(start, how, state):
    server = start().send(under_guard(Story(), "a").finish()).wait(3 * 86_400)
    assert "its runs go on" not in server.http.post("/api/services/shop/pause").json()["detail"]
    [order] = server.stores.orders.all()
    refused = obey(under_guard(Story(at=server.now), "b"), {"id": order.id}, how).end()
    assert paused(server.send(refused))[0] == state


@pytest.mark.slow
def test_a_paused_run_may_finish_its_call_and_make_no_other(start):
    story = under_guard(Story(), "a").call()
    server = start().send(story)
    assert 'action="/pause"' in server.page("/")
    server.http.post("/api/services/shop/pause")
    story.now += 20 * SECOND
    server.wait(20).send(story.call("invoice").spans[-2:])
    assert paused(server) == ("paused", 0, True)
    server.send(story.call("tax").spans[-2:])
    assert paused(server) == ("still_spending", 1, False)
    assert paused(server.send(under_guard(Story(), "b").finish())) == ("still_spending", 2, False)


@pytest.mark.parametrize("is_guarded", [True, False])
def test_a_budgets_subject_is_stopped_only_while_a_guard_keeps_it_from_spending(start, is_guarded):
    server = start(custom_rules=[{"name": "users", "spend_by": "user", "above": 0.0001, "stop": True}])

    def state_after_a_run():
        story = Story(user="ada", at=server.now)
        server.send((under_guard(story, "a") if is_guarded else story).finish()).wait(2)
        return server.get("/api/budgets")["budgets"][0]["subjects"][0]["state"]

    assert state_after_a_run() == ("stopped" if is_guarded else "over")
    assert ("nothing holds it" in status(server)["detail"]) != is_guarded
    server.wait(120)
    assert state_after_a_run() == "over"


def test_the_ingest_token_can_neither_order_nor_list(start):
    server = start(ingest_token=INGEST, admin_token=ADMIN)
    server.http.headers["Authorization"] = f"Bearer {INGEST}"
    posts = ("/api/alerts/x/stop", "/api/services/shop/pause", "/api/services/shop/resume", "/alerts/x/stop", "/pause")
    assert {server.http.post(path).status_code for path in posts} | {server.http.get("/api/pauses").status_code} == {
        401
    }
