"""The setting that "This is not a problem" gives."""

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from loopwatch_alerts.config.thresholds import Threshold
from loopwatch_alerts.engine.backtest import quieting
from tests.support.circling import all_circles
from tests.support.story import NOON, Story, loop, report


def answer_for(server, **labels):
    alert = next(each for each in server.alerts if labels.items() <= each.items())
    return server.get(f"/api/alerts/{alert['id']}/quiet")


def for_shop(**given):
    return {"services": {"shop": given}}


def test_a_loop_gets_the_lowest_limits_for_its_tool_and_lists_what_else_goes_quiet(start):
    stories = [loop(4), loop(3), loop(9), loop(3, service="other"), Story().call("lookup", times=3).finish()]
    server = start().send(*stories)
    answer = answer_for(server, count=4)
    limits = answer["setting"]["services"]["shop"]["tools"]["search"]["rules"]["tool_loop"]
    assert limits["repeats"] == 5 and not report(stories[0], **yaml.safe_load(answer["yaml"])).alerts
    for key, value in limits.items():
        lower = for_shop(tools={"search": {"rules": {"tool_loop": limits | {key: value - 1}}}})
        assert report(stories[0], **lower).alerts
    week = answer["last_week"]
    assert [(each["service"], each["tool"], each["count"]) for each in week["quieted"]] == [("shop", "search", 3)]
    assert (week["candidates"], week["judged"], week["added"]) == (3, 3, [])
    assert "already quiet" in answer_for(server.restart(**answer["setting"]) or server, count=4)["why_none"]


def test_every_rule_over_runs_gets_a_setting_that_check_agrees_with(start):
    refund = Story("writes").call("refund_order", result="ok").call("lookup").call("refund_order", result="done")
    stalled = Story("stalls").ask("search", {}).execute()
    stalled.spans[-1] = replace(stalled.spans[-1], end=stalled.now + 700 * 10**9)
    stories = [
        *all_circles(),
        refund.finish(),
        stalled,
        Story("twice").ask("search", {}).execute().execute().tell("ok").finish(),
        Story("fails").call(error="timeout", times=6).finish(),
        Story("costly", tokens=10**7).finish(),
    ]
    server = start().send(*stories).wait(60)
    assert {each["service"] for each in server.alerts} == {story.resource["service.name"] for story in stories}
    for alert in server.alerts:
        setting = answer_for(server, id=alert["id"])["setting"]
        story = next(each for each in stories if each.resource["service.name"] == alert["service"])
        assert list(setting["services"]) == [alert["service"]]
        assert ("enabled" in str(setting)) == (alert["service"] in ("writes", "twice")), setting
        left = [(each.rule, each.cause) for each in report(story, **setting).alerts]
        assert (alert["rule"], alert["cause"]) not in left


@pytest.mark.parametrize(
    ("rule", "change"),
    [
        ({"trace": "llm_calls", "above": 0}, {"above": 2}),
        ({"trace": "cost_usd", "above": 0.0001}, {"above": 0.00037}),
        ({"spend_by": "user", "above": 0.0001}, {"limits": {"ann": 0.00037}, "warn_at": 1}),
        ({"spend_by": "user", "above": 0.0001, "window": "day"}, {"limits": {"ann": 0.00046}}),
    ],
)
def test_a_custom_rule_gets_a_higher_limit(start, rule, change):
    rule = rule | {"name": "mine"}
    server = start(custom_rules=[rule]).send(Story(user="ann", tokens=1010).call().finish()).wait(120, every=60)
    assert answer_for(server, rule="mine")["setting"] == {"custom_rules": [rule | change]}


def test_a_query_loses_only_the_row_of_the_alert(start):
    rule = {"name": "mine", "sql": "SELECT arrayJoin(['it''s', 'other']) AS service, 7 AS key; "}
    server = start(custom_rules=[rule]).wait(61)
    answer = answer_for(server, service="it's")
    assert server.stores.user_sql.rows(answer["setting"]["custom_rules"][0]["sql"]) == [{"service": "other", "key": 7}]
    assert (answer["last_week"]["judged"], answer["last_week"]["quieted"]) == (1, [])


def test_a_quiet_service_gets_a_time_longer_than_its_silence(start):
    server = start(rules={"service_quiet": {"after": "5m"}}).send(Story().finish()).wait(630, every=210)
    server.send(Story().finish()).wait(6)
    assert answer_for(server, state="ended")["setting"] == for_shop(rules={"service_quiet": {"after": "11m"}})


def test_a_rate_spike_gets_a_higher_threshold(start):
    server = start().send(*(Story(at=NOON - 7200).finish() for _ in range(20)))
    server.send(*(loop() for _ in range(6))).wait(30, every=15)
    assert answer_for(server, rule="rate_spike")["setting"] == for_shop(rules={"rate_spike": {"min_runs": 7}})


def test_the_work_is_bounded_and_says_what_it_left_out(start, monkeypatch):
    server = start().send(loop(9), *(loop() for _ in range(5)))
    monkeypatch.setattr(quieting, "MAX_OTHERS", 2)
    week = answer_for(server, count=9)["last_week"]
    assert week["candidates"] == 5 and len(week["quieted"]) == week["judged"] <= 2
    monkeypatch.setattr(quieting, "MAX_SPANS", 10)
    assert "can't be judged again" in answer_for(server, count=9)["why_none"]


@given(st.floats(0, 1e6), st.integers(1, 400))
def test_each_step_raises_an_amount(value, steps):
    threshold = Threshold("usd", value, "amount")
    assert value < threshold.raised(steps) < threshold.raised(steps + 1)
