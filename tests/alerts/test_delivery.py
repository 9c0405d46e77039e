"""Timelines of grouping, routing, retries and silences."""

import json

import pytest

from loopwatch_collector.store.errors import StoreError
from tests.support.receivers import Receiver
from tests.support.servers import eventually
from tests.support.story import Story, loop


def silence(server, duration="10m", **matchers):
    body = {"matchers": matchers, "duration": duration, "reason": "known"}
    return server.http.post("/api/silences", json=body).raise_for_status().json()


def channel(server, name):
    return next(each for each in server.get("/api/channels")["channels"] if each["name"] == name)


@pytest.mark.slow
def test_three_hundred_loops_are_one_message_and_a_digest_for_people_and_all_for_the_webhook(start):
    server = start()
    for _ in range(10):
        server.send(*(loop() for _ in range(30)))
    assert len({alert["id"] for alert in server.hook.alerts}) == len(server.hook.alerts) == 300
    assert server.wait(280, every=40).titles == ["Tool loop in shop"]
    assert server.send(loop(9)).wait(20, every=5).titles[1:] == ["Tool loop in shop: 300 more"]
    digest = json.dumps(server.slack.messages[1])
    assert "$0.11" in digest  # 299 runs that wasted two model calls, and one that wasted eight
    assert digest.index("9 times") < digest.index("3 times")
    assert len(server.wait(900, every=300).titles) == 2


def test_each_problem_is_a_group_of_its_own_and_slack_gets_one_message_a_second(start):
    server = start().send(loop(), loop(deployment_environment="dev"), Story().call("get", times=3).finish())
    assert len(server.titles) == 1
    assert len(server.wait(2, every=1).titles) == 3


def test_a_group_that_was_quiet_is_told_at_once_again(start):
    assert start().send(loop()).wait(301).send(loop(), loop()).titles == ["Tool loop in shop"] * 2


def test_a_restart_keeps_the_digest_waiting_and_loses_none_of_it(start):
    server = start().send(loop(), loop(), loop())
    server.restart()
    assert len(server.wait(200, every=100).titles) == 1
    assert server.wait(101).titles[1] == "Tool loop in shop: 2 more"


def test_a_run_is_reported_again_each_time_its_cost_grows_tenfold_even_if_it_is_acknowledged(start):
    server, story = start(), Story(model="gpt-4o", tokens=500_000)

    def spend(tokens):
        story.tokens = tokens
        return server.send(story.call(arguments={"n": tokens})).wait(400).titles

    assert spend(500_000) == spend(4_000_000) == ["Costly run in shop"]
    assert spend(1_000_000)[1:] == ["Still burning: Costly run in shop"]
    assert len({alert["id"] for alert in server.hook.alerts}) == 1
    server.http.post(f"/api/alerts/{server.alerts[0]['id']}/acknowledge", json={"note": "on it"})
    assert len(spend(10_000_000)) == 2
    assert len(spend(100_000_000)) == 3


def test_routes(start):
    routes = [
        {"service": "sandbox-*", "channels": []},
        {"environment": "prod", "severity": "critical", "channels": ["slack", "webhook"]},
        {"rule": ["tool_loop", "duplicate_*"], "channels": "webhook"},
    ]
    server = start(routes=routes, services={"minor": {"rules": {"tool_loop": {"severity": "info"}}}})
    unmatched = Story("unmatched").call().end("GraphRecursionError")
    server.send(
        loop(service="sandbox-1"),
        loop(service="live", deployment_environment="prod"),
        loop(),
        loop(service="minor"),
        unmatched,
    )
    assert sorted(alert["service"] for alert in server.wait(3, every=1).hook.alerts) == ["live", "shop", "unmatched"]
    assert sorted(server.titles) == ["Step limit in unmatched", "Tool loop in live"]
    assert len(server.alerts) == 5


def test_a_passing_error_is_retried_with_backoff_across_a_restart_under_one_id(start):
    server = start()
    server.hook.status = 503
    server.send(loop()).wait(15, every=1)
    assert len(server.hook.requests) == 5  # at 0, 1, 3, 7 and 15 seconds
    assert channel(server, "webhook").items() >= {"last_error": "HTTP 503", "pending": 1, "is_failing": True}.items()
    server.restart()
    server.hook.status = 200
    assert not server.wait(15, every=5).hook.alerts
    assert len(server.wait(1).wait(600).hook.alerts) == 1
    assert len({request.headers["webhook-id"] for request in server.hook.requests}) == 1


def test_retry_after_pauses_the_whole_channel(start):
    server = start()
    server.slack.replies = [(429, {"Retry-After": "30"}, b"rate_limited")]
    server.send(loop(), loop(service="other")).wait(10, every=1).restart()
    assert len(server.wait(19, every=1).slack.requests) == 1
    assert len(server.wait(3, every=1).titles) == 2


@pytest.mark.parametrize("status", [302, 400, 403, 404, 410])
def test_a_refused_message_is_sent_again_when_a_person_asks(start, status):
    server = start()
    server.slack.replies = [(status, {"Location": server.hook.url}, b"channel_is_archived")]
    server.send(loop()).wait(280, every=70)
    assert len(server.slack.requests) == len(server.hook.requests) == 1
    [undelivered] = channel(server, "slack")["undelivered"]
    assert (undelivered["state"], undelivered["error"]) == ("failed", f"HTTP {status} channel_is_archived")
    assert server.http.post("/api/channels/slack/retry").json() == {"retried": 1}
    assert server.wait(1).titles == ["Tool loop in shop"]


def test_a_message_that_a_channel_chokes_on_holds_up_no_other(start):
    server = start()
    server.hook.replies = [(500, {}, b"")] * 4
    server.send(loop(service="poison")).wait(7, every=1)
    assert [alert["service"] for alert in server.send(loop()).hook.alerts] == ["shop"]


@pytest.mark.slow
@pytest.mark.parametrize("status", [503, 500, 403])
def test_a_dead_channel_is_probed_with_backoff_and_only_what_is_sent_is_read(start, monkeypatch, status):
    monkeypatch.setattr("loopwatch_alerts.notify.queue.BATCH", 2)
    server, read = start(slack_webhook_url=None), []
    server.hook.status = status
    server.post(*(loop() for _ in range(16)))
    server.judge()
    documents, sender = server.stores.database.documents, server.alerting.senders["webhook"]

    def counting(*arguments, **parameters):
        read.extend(found := documents(*arguments, **parameters))
        return found

    with monkeypatch.context() as counted:
        counted.setattr(server.stores.database, "documents", counting)
        for _ in range(60):
            sender.run()
            server.now += 1
    splits = 8 if status == 403 else 0  # each batch might be the one at fault
    assert 8 <= len(server.hook.requests) <= (60 if status == 503 else 31 + splits)  # at 0, 1, 3, 5… seconds
    reads = len(server.hook.requests) // 4 if status == 503 else len(server.hook.requests)
    assert len(read) <= 4 * reads  # two deliveries and their alerts
    server.hook.status = 200
    assert len({alert["id"] for alert in server.wait(3700).hook.alerts}) == len(server.hook.alerts) == 16


def test_a_channel_that_hangs_delays_no_other(start):
    server = start()
    server.slack.gate.clear()
    server.post(loop())
    server.alerting.start(judges=True)
    eventually(lambda: server.hook.alerts)
    assert not server.slack.requests
    server.slack.gate.set()


def test_nothing_is_sent_twice_while_the_store_cannot_record_it(start, monkeypatch):
    def refuse(deliveries):
        if deliveries:
            raise StoreError("disk full")

    server = start()
    server.post(loop())
    server.judge()
    with monkeypatch.context() as broken:
        broken.setattr(server.stores.deliveries, "write", refuse)
        for _ in range(3):
            server.now += 20
            with pytest.raises(StoreError):
                server.alerting.senders["webhook"].run()
    assert len(server.wait(20).hook.alerts) == 1


def test_a_silence_holds_what_matches_until_it_expires_also_across_a_restart(start):
    server = start()
    silence(server, "2m", service="sh*", rule="tool_loop")
    server.send(Story().call(times=3), loop(), loop(service="other")).restart()
    assert [alert["service"] for alert in server.wait(100, every=50).hook.alerts] == ["other"]
    assert sum(bool(alert["silenced_by"]) for alert in server.alerts) == 2
    assert sorted(alert["state"] for alert in server.wait(30, every=15).hook.alerts[1:]) == ["ended", "open"]
    assert server.titles[1:] == ["Silence ended: 2 alerts of 1 problem"]
    assert server.get("/api/silences") == {"silences": []}


def test_a_short_silence_costs_a_waiting_digest_nothing(start):
    server = start().send(*(loop() for _ in range(6)))
    silence(server, "5s", service="shop")
    server.send(loop()).wait(20, every=10)
    assert channel(server, "slack").items() >= {"pending": 5, "held": 0}.items()
    assert server.wait(300).titles[1:] == ["Silence ended: 1 alert of 1 problem", "Tool loop in shop: 5 more"]
    assert len(server.hook.alerts) == 7


def test_an_alert_under_two_silences_waits_for_both(start):
    server = start()
    silence(server, "1m", service="shop")
    silence(server, "5m", rule="tool_loop")
    assert server.send(loop()).wait(200, every=100).titles == []
    assert server.wait(110).titles == ["Silence ended: 1 alert of 1 problem"]


def test_a_silence_can_be_ended_early(start):
    server = start()
    silence_id = silence(server, "7d", tool="search")["id"]
    server.send(Story().call(times=3)).http.delete(f"/api/silences/{silence_id}")
    assert not server.titles
    assert server.wait(1).titles == ["Silence ended: 1 alert of 1 problem"]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"matchers": {}}, "needs a matcher"),
        ({"matchers": {"servce": "x"}}, "'service'"),
        ({"matchers": {"rule": "loop"}}, "tool_loop"),
        ({"duration": "soon"}, "such as 30s"),
        ({"reason": " "}, "needs a reason"),
    ],
)
def test_a_wrong_silence_is_told_why(start, body, cause):
    response = start().http.post(
        "/api/silences", json={"matchers": {"service": "x"}, "duration": "1h", "reason": "r"} | body
    )
    assert response.status_code == 400
    assert cause in response.json()["detail"]


def test_a_blind_spot_is_told_once_and_late_spans_are_none(start):
    server, late = start(), Story("late").call().finish()
    server.send(Story(model="acme-7b").finish(), late.spans[1:2]).wait(3).send(late).wait(60, every=10)
    assert server.titles == ["Blind spot in shop"]
    assert [(each["alerts"], each["blind_spots"][0]["kind"]) for each in server.hook.messages] == [([], "no_price")]
    server.restart()
    assert len(server.send(Story(model="acme-7b").finish()).wait(600, every=60).titles) == 1
    assert server.alerts == []


def test_a_quiet_service_alerts_only_when_asked_for(start):
    server = start(services={"shop": {"rules": {"service_quiet": {"after": "10m"}}}})
    server.send(Story().finish(), Story("other").finish())
    assert server.wait(500).alerts == []
    assert server.wait(200).titles == ["Quiet service in shop"]
    server.restart(services={"shop": {"rules": {"service_quiet": {"after": "10m"}}}})
    assert [alert["state"] for alert in server.wait(900, every=300).alerts] == ["open"]
    assert [alert["state"] for alert in server.send(Story().finish()).wait(10).alerts] == ["ended"]


def test_content_goes_only_to_a_channel_that_opts_in(start):
    with Receiver() as trusted:
        server = start(channels={"trusted": {"type": "slack", "url": trusted.url, "include_content": True}})
        server.send(
            Story().user("a private prompt").call(arguments={"q": "a private name"}, error="a private error", times=3)
        )
    assert b"private" not in server.slack.requests[0].body + server.hook.requests[0].body
    assert b"a private name" in trusted.requests[0].body
    assert b"a private error" in trusted.requests[0].body


def test_metrics_count_each_thing_once_within_bounded_labels(start):
    server, story = start(), Story()
    server.slack.status = 500
    server.send(story.call(times=3)).send(story.finish()).send(story)
    server.judge(5)
    text = server.page("/metrics")
    values = dict(line.rsplit(" ", 1) for line in text.splitlines() if not line.startswith("#"))
    assert values['loopwatch_tool_loops_total{service="shop",tool="search"}'] == "1.0"
    assert float(values['loopwatch_spend_usd_total{service="shop"}']) == pytest.approx(4 * 0.00018)
    assert float(values['loopwatch_failed_deliveries_total{channel="slack"}']) >= 1
    assert (values["loopwatch_ingested_spans_total"], values["loopwatch_engine_lag_seconds"]) == ("22.0", "0.0")
    server.send(*(loop(service=f"service-{n}") for n in range(150)))
    assert server.page("/metrics").count("loopwatch_tool_loops_total{") == 101


def test_a_new_alert_costs_a_webhook_few_queries(start, monkeypatch):
    server, queries = start(slack_webhook_url=None).send(loop()), []
    server.post(loop())
    server.judge()
    database = server.stores.database
    raw, insert = database.raw, database.insert
    monkeypatch.setattr(database, "raw", lambda sql, *more, **given: queries.append(sql) or raw(sql, *more, **given))
    monkeypatch.setattr(database, "insert", lambda table, rows: rows and (queries.append(table), insert(table, rows)))
    server.alerting.senders["webhook"].run()
    assert len(server.hook.alerts) == 2 and len(queries) <= 5, queries
