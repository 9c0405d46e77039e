"""The clock steps, by minutes or by days, while the server runs or while it is down."""

import random
import time

import pytest

from loopwatch_alerts.model.clock import StoreTime
from loopwatch_alerts.store.notes import Notes
from loopwatch_collector.store import revisions
from loopwatch_collector.store.upkeep import DAY
from tests.support.story import Story, loop

STEPS = [-120, -3 * DAY, 120, 3 * DAY]


def told(server):
    return sorted(alert["service"] for alert in server.hook.alerts)


def silence(server, duration):
    body = {"matchers": {"service": "shop"}, "duration": duration, "reason": "known"}
    return server.http.post("/api/silences", json=body).raise_for_status().json()["id"]


@pytest.fixture
def new_process_a_day_behind(monkeypatch):
    def begin():
        real = time.time_ns
        monkeypatch.setattr(revisions, "_revision", 0)
        monkeypatch.setattr(time, "time_ns", lambda: real() - DAY * 10**9)

    return begin


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("step", STEPS)
def test_loops_from_before_and_after_a_step_are_told_at_once(start, step, restarts):
    server = start(slack_webhook_url=None).send(loop(service="a"))
    server.post(loop(service="b"))
    server.step(step)
    if restarts:
        server.restart(slack_webhook_url=None)
    assert told(server.send(loop(service="c"))) == ["a", "b", "c"]
    assert told(server.wait(40).send(loop(service="d"))) == ["a", "b", "c", "d"]
    assert server.get("/healthz")["problems"] == []


@pytest.mark.parametrize("step", [-DAY, DAY])
def test_spans_from_a_step_that_the_engine_never_saw_are_judged(start, step):
    server = start().send(loop(service="a")).wait(10)
    server.step(step).post(loop(service="b"))
    server.step(-step).restart()
    assert told(server.wait(1)) == ["a", "b"]


def test_spans_behind_a_cursor_that_was_saved_in_the_future_are_judged(start):
    server = start().send(loop(service="a")).step(DAY).wait(80, every=40).step(-DAY)
    server.post(loop(service="b"))
    server.now += 600
    server.restart()
    assert told(server.wait(1)) == ["a", "b"]


@pytest.mark.parametrize("seed", range(3))
def test_any_mix_of_steps_and_crashes_tells_each_loop_once(start, seed):
    chance, server, sent = random.Random(seed), start(slack_webhook_url=None), []
    for action in chance.choices(["step", "post", "judge", "crash"], [3, 3, 3, 1], k=24):
        if action == "step":
            server.step(chance.choice([*STEPS, -20, -45, -4]))
        elif action == "post":
            sent.append(f"service-{len(sent):02}")
            server.post(loop(service=sent[-1]))
        elif action == "judge":
            server.judge(chance.choice([1, 6, 40]))
        else:
            server.now += chance.choice([0, 600])
            server.restart(slack_webhook_url=None)
    assert told(server.wait(1)) == sent


@pytest.mark.parametrize("step", [-DAY, DAY])
def test_health_follows_the_engine_and_not_the_clock(start, step):
    server = start().send(loop()).step(step)
    server.alerting._is_leader = True  # with no threads
    assert server.get("/healthz")["problems"] == []
    server.now += 121
    assert server.http.get("/healthz").json()["problems"] == ["the engine is behind"]


def test_retries_pauses_and_digests_do_not_wait_for_the_clock_to_come_back(start):
    server = start()
    server.hook.replies = [(429, {"Retry-After": "30"}, b"")]
    server.send(loop(), loop(), loop()).step(-DAY).restart()
    assert server.wait(20).hook.alerts == []
    assert len(server.wait(11).hook.alerts) == 3
    assert server.titles == ["Tool loop in shop", "Tool loop in shop: 2 more"]
    assert not any(each["is_failing"] for each in server.get("/api/channels")["channels"])


@pytest.mark.parametrize("step", [-DAY, DAY])
def test_a_finding_waits_its_ten_seconds_for_a_late_span_across_a_step(start, step):
    server = start().send(Story().ask("refund", {}, "call_0").execute().execute()).step(step)
    assert told(server.wait(5)) == []
    assert told(server.wait(6)) == ["shop"]


def test_an_alert_ends_after_a_step_back(start):
    server = start().send(Story().call(times=3)).step(-DAY).wait(400).step(DAY)
    assert [alert["state"] for alert in server.alerts] == ["ended"]


@pytest.mark.parametrize("step", [-DAY, DAY])
def test_a_service_is_quiet_after_its_time_has_really_passed(start, step):
    server = start(rules={"service_quiet": {"after": "10m"}}).send(Story().finish()).step(step)
    assert server.wait(10).wait(500).titles == []
    assert server.wait(100).titles == ["Quiet service in shop"]


def test_a_step_back_does_not_stretch_a_silence_over_days(start):
    server = start()
    silence(server, "1h")
    assert told(server.step(-120).send(loop())) == []
    assert told(server.step(-3 * DAY).wait(11)) == ["shop"]


def test_a_process_with_a_slow_clock_replaces_what_another_wrote(start, new_process_a_day_behind):
    server, story = start(), Story().call(times=3)
    server.send(story)
    new_process_a_day_behind()
    server.restart()
    assert [(alert["state"], alert["count"]) for alert in server.send(story.call().finish()).alerts] == [("ended", 4)]


def test_a_note_from_a_process_with_a_slow_clock_counts(stores, new_process_a_day_behind):
    Notes(stores.database, "example", str).put("key", "first", 1)
    new_process_a_day_behind()
    notes = Notes(stores.database, "example", str)
    notes.put("key", "second", 1)
    assert notes.get("key") == "second"


def test_a_receiver_with_a_slow_clock_keeps_the_time_of_the_store(server_stores, monkeypatch):
    real = time.time
    monkeypatch.setattr(time, "time", lambda: real() - 600)
    before, shared = real(), StoreTime(server_stores.database)
    shared.synchronize()
    assert before - 1 < shared.now() < real() + 1


@pytest.mark.parametrize(("days", "restarts"), [(10, False), (10, True), (400, False), (400, True)])
def test_a_wild_step_forward_deletes_nothing(start, days, restarts):
    server = start().send(loop())
    server.alerting.expire()
    server.step(days * DAY)
    if restarts:
        server.restart()
    server.wait(7200).alerting.expire()
    server.step(-days * DAY).wait(1).alerting.expire()
    [alert] = server.alerts
    assert len(server.stores.spans.content_of([alert["trace_id"]])) == 8


def test_retention_follows_a_step_that_has_lasted_a_day_of_running(start):
    server = start().send(loop()).step(400 * DAY)
    for kept in (8, 0):
        server.wait(1).alerting.expire()
        server.wait(0.6 * DAY).alerting.expire()
        assert server.stores.spans.count() == kept
        server.restart()


def test_spans_that_were_never_judged_outlast_retention(start):
    server = start(retention={"content_days": 1, "facts_days": 1})
    server.post(loop())
    server.now += 3 * DAY
    server.alerting.expire()
    assert told(server.wait(1)) == ["shop"]


def test_a_server_that_gets_no_spans_saves_its_cursor_once(start):
    server = start(slack_webhook_url=None, webhook_url=None)
    server.judge()
    saved = server.now
    server.judge(6)
    assert server.stores.engine.get("cursor") == saved
