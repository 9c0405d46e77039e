"""One incident is one alert, which keeps its id as it grows."""

import pytest

from loopwatch.config.settings import Settings
from loopwatch_alerts.engine.backtest.backtest import backtest
from tests.alerts.rules.test_agent_loop import REWORDINGS, prose
from tests.alerts.test_delivery import silence
from tests.alerts.test_live_runs import assert_as_checked, work
from tests.alerts.test_orders import heard
from tests.alerts.test_stopping import under_guard
from tests.support.receivers import Receiver
from tests.support.story import Story, fired, report


def clicks(story, times):
    for _ in range(times):
        story.call("click", {"index": story.now}, prose(0))
    return story


def searches(story):
    for n in range(7):
        REWORDINGS["nothing found"](story, n)
    return story


def test_loops_that_follow_each_other_join_under_the_most_telling_cause():
    story = searches(clicks(Story(), 12)).call("get_a", times=3).call("get_b", times=5)
    [alert] = report(story.finish()).alerts
    assert (
        alert.summary
        == "get_a was called 3 times in a row with the same arguments. With the calls around these, 26 got nowhere."
    )
    assert (alert.rule, alert.count, alert.since_turn) == ("tool_loop", 26, 2)
    assert [part.cause for part in alert.joined] == ["no_progress", "reworded_call", "no_new_information"]


@pytest.mark.parametrize("between", [lambda story: work(story, 8), lambda story: story.answer().user("And now?")])
def test_loops_with_work_or_a_new_task_between_stay_apart(between):
    assert len(fired(between(Story().call("get_a", times=3)).call("get_b", times=3))) == 2


def test_a_duplicate_write_around_a_loop_stays_apart():
    story = Story().call("refund").call("get_a", times=3).call("refund")
    assert [rule for rule, _, _ in fired(story.finish())] == ["tool_loop", "duplicate_write"]


def test_a_repeated_write_stays_apart_from_the_loop_of_another_tool():
    alerts = report(Story().call(times=6).call("refund", times=3).finish()).alerts
    assert [(alert.tool, alert.count, len(alert.joined)) for alert in alerts] == [("search", 6, 0), ("refund", 3, 1)]


def test_a_loop_that_hides_a_duplicate_write_says_so():
    [alert] = report(Story().call("refund", error="read timed out", times=4).finish()).alerts
    assert alert.rule == "tool_loop" and "The write refund may have gone through 4 times" in alert.summary


def test_joining_never_lowers_a_severity():
    rules = {"tool_loop": {"severity": "info"}}
    [alert] = report(Story().call("refund", times=3).finish(), rules=rules).alerts
    assert (alert.rule, alert.severity) == ("duplicate_write", "warning")


GROWTH = {
    "a stall becomes a loop": (lambda story: clicks(story, 13), "agent_loop", lambda story: story.call(times=4)),
    "a duplicate becomes a loop": (
        lambda story: story.call("refund", times=2).ask("refund", {"q": "order"}),
        "duplicate_write",
        lambda story: story.execute().tell("Nothing found."),
    ),
}


@pytest.mark.parametrize(("begin", "rule", "go_on"), GROWTH.values(), ids=GROWTH)
def test_an_alert_keeps_its_id_when_its_rule_changes_and_each_channel_is_told_once(start, begin, rule, go_on):
    with Receiver() as on_call:
        channels = {"on_call": {"type": "webhook", "url": on_call.url}}
        routes = [{"severity": "warning", "channels": ["slack", "webhook"]}]
        server = start(channels=channels, routes=routes).send(story := begin(Story()))
        [first] = server.alerts
        assert (first["rule"], on_call.alerts) == (rule, [])
        [grown] = server.send(go_on(story).finish()).wait(301).alerts
        assert (grown["id"], grown["rule"], grown["severity"]) == (first["id"], "tool_loop", "critical")
        assert [len(server.titles), len(server.hook.alerts), len(on_call.alerts)] == [1, 1, 1]
    assert_as_checked(server, story.spans)


def test_two_alerts_that_grow_together_become_one_and_neither_is_a_false_alarm(start):
    server = start().send(story := clicks(Story().call("get_a", times=3), 6).call("get_b", times=3).ask("get_c", {}))
    assert len(server.alerts) == 2
    server.send(clicks(story.execute().tell("Nothing found."), 6).finish()).wait(301)
    assert sorted((alert["state"], alert["merged"]) for alert in server.alerts) == [
        ("ended", False),
        ("retracted", True),
    ]
    assert not any("False alarm" in title for title in server.titles)


def test_a_silence_of_the_first_rule_does_not_hide_the_loop_that_follows(start):
    silence(server := start(), rule="agent_loop")
    assert server.send(story := clicks(Story(), 13)).titles == []
    assert server.send(story.call(times=4).finish()).wait(5).titles == ["Tool loop in shop"]


def test_a_rule_still_stops_the_run_and_reaches_its_route_when_its_finding_has_joined_another(start):
    routes = [{"rule": "duplicate_write", "severity": "warning", "channels": "webhook"}, {"channels": "slack"}]
    server = start(rules={"duplicate_write": {"stop": True}}, routes=routes)
    [alert] = server.send(under_guard(Story(), "a").call("refund", times=4)).alerts
    assert (alert["rule"], len(heard(server)), len(server.titles), len(server.hook.alerts)) == ("tool_loop", 1, 1, 1)
    assert server.get(f"/api/alerts/{alert['id']}")["stop"]["by"] == "the rule duplicate_write"


def test_a_backtest_sees_the_stop_of_a_joined_rule_and_a_change_of_rule(start):
    server = start().send(Story().call("refund", times=4).finish())
    rules = {"duplicate_write": {"stop": True}}
    assert len(backtest(server.stores, Settings(rules=rules), server.now - 3600, server.now).stopped) == 1
    changed = backtest(server.stores, Settings(rules={"tool_loop": False}), server.now - 3600, server.now)
    assert [[alert.rule for alert in side] for side in (changed.removed, changed.added)] == [
        ["tool_loop"],
        ["duplicate_write"],
    ]


def test_retries_that_pass_raise_nothing_while_they_arrive_span_by_span(start):
    server, story = start(), Story().call(error="503", times=2).call().call("get", error="429", times=4).call("get")
    for span in story.finish().spans:
        server.send([span])
    assert server.wait(15).alerts == []
