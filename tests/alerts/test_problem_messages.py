"""Timelines of what people are told about problems, and in which order."""

import json

from msgspec.structs import replace

from tests.alerts.test_delivery import channel, silence
from tests.support.story import Story, loop


def act(server, verb):
    [problem_id] = {alert["problem_id"] for alert in server.alerts}
    server.http.post(f"/api/problems/{problem_id}/{verb}").raise_for_status()
    return problem_id


def loop_from_now(server, **resource):
    story = Story(at=server.now + 1, **resource)
    server.now += 30
    return story.call(times=3).finish()


def loops_on(service, *tools):
    return [Story(service).call(tool, times=3).finish() for tool in tools]


def test_an_acknowledged_problem_is_quiet_until_it_grows_tenfold(start):
    server = start().send(loop(), loop())
    problem_id = act(server, "acknowledge")
    assert server.send(*(loop() for _ in range(17))).wait(301).titles == ["Tool loop in shop"]
    assert server.send(loop()).wait(1).titles[1:] == ["Grown since acknowledged: Tool loop in shop"]
    text = json.dumps(server.slack.messages[1])
    assert "20 alerts" in text and f"/problems/{problem_id}" in text
    assert [alert["problem_id"] for alert in server.hook.alerts] == [problem_id] * 20


def test_an_acknowledged_alert_stays_out_of_the_digest(start):
    server = start().send(loop()).send(loop(), loop(), loop(9))
    [worst] = [alert for alert in server.alerts if alert["count"] == 9]
    server.http.post(f"/api/alerts/{worst['id']}/acknowledge", json={}).raise_for_status()
    assert server.wait(301).titles[1:] == ["Tool loop in shop: 2 more"]
    assert worst["id"] not in json.dumps(server.slack.messages)


def test_a_regression_is_told_once_and_at_once_with_its_version(start):
    server = start().send(loop(), loop())
    act(server, "resolve")
    server.send(*(loop_from_now(server, service_version="2.1") for _ in range(3)))
    assert server.titles[1:] == ["Regression in 2.1: Tool loop in shop"]
    assert server.wait(301).titles[2:] == ["Tool loop in shop: 2 more"]
    assert sorted(alert.get("regression", False) for alert in server.hook.alerts) == [False] * 4 + [True]


def test_a_silence_ends_with_one_summary_within_slacks_limits(start):
    server = start()
    silence(server, "1m", service="s*")
    server.send(loop(), loop(), *loops_on("store", *("&" * 200 + str(n) for n in range(12))))
    assert server.wait(61).wait(2, every=1).titles == ["Silence ended: 14 alerts of 13 problems"]
    blocks = server.slack.messages[0]["blocks"]
    assert all(len(block["text"]["text"]) <= 3000 for block in blocks if "text" in block)
    assert json.dumps(blocks).count("/problems/") == 10 and "3 problems" in json.dumps(blocks[-2])
    assert len(server.hook.alerts) == 14


def test_services_take_turns_with_critical_alerts_first_and_no_warning_starves(start):
    server = start(services={"minor": {"rules": {"tool_loop": {"severity": "warning"}}}})
    server.post(*loops_on("minor", "a"))
    server.judge()
    server.send(*loops_on("noisy", *"abcdefg")).send(*loops_on("billing", "a", "b")).wait(4, every=1)
    services = [title.split()[-1] for title in server.titles]
    assert services == ["noisy", "billing", "noisy", "billing", "minor", "noisy"]


def test_a_webhooks_backlog_holds_up_no_other_service(start, monkeypatch):
    monkeypatch.setattr("loopwatch_alerts.notify.queue.BATCH", 2)
    server = start(slack_webhook_url=None)
    server.post(*loops_on("noisy", *"abcd"))
    server.judge()
    server.send(loop())
    assert [alert["service"] for alert in server.hook.messages[0]["alerts"]] == ["noisy", "shop"]


def test_deliveries_that_were_grouped_across_problems_are_sent_by_problem(start):
    server = start()
    server.post(loop(deployment_environment="dev"), loop(deployment_environment="prod"))
    server.judge()
    deliveries = server.stores.deliveries
    deliveries.write([replace(each, group="old") for each in deliveries.in_state("slack", "pending")])
    assert server.wait(3, every=1).titles == ["Tool loop in shop"] * 2


def test_a_renamed_channel_gets_what_it_was_owed_and_no_other_gets_it_twice(start):
    server = start()
    server.slack.status = 503
    server.send(loop(), loop())
    server.slack.status = 200
    renamed = {"slack_webhook_url": None, "channels": {"oncall": {"type": "slack", "url": server.slack.url}}}
    for _ in range(2):
        server.restart(**renamed)
        assert server.wait(2, every=1).titles == ["Tool loop in shop: 2 more"]
    assert len(server.hook.alerts) == channel(server, "oncall")["sent"] == 2
    assert "loopwatch_undelivered{" not in server.page("/metrics")
