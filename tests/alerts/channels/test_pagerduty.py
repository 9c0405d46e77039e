import pytest
from apprise.plugins import pagerduty
from msgspec.structs import replace

from loopwatch_alerts.notify.channels.settings import ChannelSettings
from tests.alerts.test_problem_messages import act, loop_from_now
from tests.support.story import Story, loop

URL = f"pagerduty://{'k' * 32}@apikey"


def only(name):
    return {"slack_webhook_url": None, "webhook_url": None, "channels": {name: {"type": "apprise", "url": URL}}}


@pytest.fixture
def events(receiver, monkeypatch):
    """The events that PagerDuty took, each checked against the limits of its Events API v2."""
    monkeypatch.setitem(pagerduty.PAGERDUTY_API_LOOKUP, "us", receiver.url)
    receiver.largest = 512_000

    def taken():
        for event in receiver.messages:
            assert len(event["routing_key"]) == 32 and 0 < len(event["dedup_key"]) <= 255
            if event["event_action"] == "trigger":
                assert 0 < len(event["payload"]["summary"]) <= 1024 and event["payload"]["source"]
                assert event["payload"]["severity"] in ("critical", "error", "warning", "info")
        return [(event["event_action"], event["dedup_key"]) for event in receiver.messages]

    return taken


def test_a_problem_is_one_incident_until_it_is_resolved_even_under_a_new_name(start, events, receiver):
    server = start(**only("pager"))
    server.send(*(Story("shop " * 200).call("tool " * 200, times=3).finish() for _ in range(4))).wait(301)
    server.restart(**only("renamed"))
    receiver.replies = [(429, {}, b"")]
    key = act(server, "resolve")
    server.wait(4, every=1).wait(60)
    assert events() == [("trigger", key), ("trigger", key), ("resolve", key)]


def test_a_problem_that_comes_straight_back_gets_a_new_incident(start, events, receiver):
    server = start(**only("pager")).send(loop())
    key = act(server, "resolve")
    server.send(loop_from_now(server, service_version="2")).wait(3, every=1)
    assert events() == [("trigger", key), ("resolve", key), ("trigger", key)]
    assert receiver.messages[-1]["payload"]["summary"].startswith("Regression in 2: Tool loop in shop")


def test_false_alarms_open_nothing_and_the_last_resolves(start, events):
    server = start(**only("pager")).send(loop(), loop())
    key = server.alerts[0]["problem_id"]

    def retract(alert_id):
        alert = server.stores.alerts.by_id([alert_id])[alert_id]
        server.alerting.outbox.record([(alert, replace(alert, state="retracted"))], server.now)
        server.wait(2, every=1)

    first, second = (alert["id"] for alert in server.alerts)
    retract(first)
    assert events() == [("trigger", key)]
    retract(second)
    assert events()[1:] == [("resolve", key)]
    server.send(loop())
    assert events()[2:] == [("trigger", key)]


def test_an_incident_follows_an_alert_to_another_cause_and_no_other_channel_hears_it_twice(start, events):
    server = start(channels=only("pager")["channels"]).send(loop())
    [before] = server.stores.alerts.by_id([server.alerts[0]["id"]]).values()
    after = replace(before, cause=None)
    server.alerting.outbox.record([(before, after)], server.now)
    server.wait(3, every=1)
    assert sorted(events()[1:]) == [("resolve", before.problem_id), ("trigger", after.problem_id)]
    assert len(server.titles) == len(server.hook.alerts) == 1


def test_it_shares_no_channel():
    with pytest.raises(ValueError, match="a channel of its own"):
        ChannelSettings(type="apprise", url=f"{URL}, json://127.0.0.1/").build()
