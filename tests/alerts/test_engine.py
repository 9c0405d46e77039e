"""Timelines of spans arriving and alerts changing."""

import random

import pytest

from loopwatch_collector.store.errors import StoreError
from tests.support.parity import assert_agrees_with_check
from tests.support.recordings import EXPECTED, TRUTHS, load, name_of
from tests.support.story import NOON, Story, loop


def states(server):
    return [(alert["rule"], alert["state"], alert["count"]) for alert in server.alerts]


def test_an_alert_keeps_its_id_as_its_run_grows_and_ends_with_it(start):
    server, story = start(), Story()
    assert server.send(story.call(times=2)).alerts == []
    [first] = server.send(story.call()).alerts
    assert states(server.send(story.call(times=2))) == [("tool_loop", "open", 5)]
    assert states(server.send(story.finish())) == [("tool_loop", "ended", 5)]
    assert server.alerts[0]["id"] == first["id"]
    assert len(server.hook.alerts) == len(server.slack.messages) == 1


@pytest.mark.parametrize("name", ["smolagents/loop", "strands/step_limit", "vercel-ai/step_limit"])
def test_an_alert_ends_with_a_run_whose_last_step_is_a_tool(start, name):
    assert {alert["state"] for alert in start().send(load(f"recorded/{name}")).alerts} == {"ended"}


def test_an_alert_ends_when_its_run_falls_silent(start):
    server = start().send(Story().call(times=3))
    assert states(server.wait(290)) == [("tool_loop", "open", 3)]
    assert states(server.wait(20).wait(1)) == [("tool_loop", "ended", 3)]


def test_an_alert_that_later_spans_disprove_is_retracted_and_its_readers_are_told(start):
    server, story = start(), Story().call(times=2).call(result="Found it.")
    server.send(story).send(story.finish()).wait(2)
    assert states(server) == [("tool_loop", "retracted", 3)]
    assert [alert["state"] for alert in server.hook.alerts] == ["open", "retracted"]
    assert server.titles == ["Tool loop in shop", "False alarm: Tool loop in shop"]


def test_tool_spans_that_come_after_their_requests_raise_no_second_alert(start):
    server, story = start(), loop()
    server.send(story.spans[::2]).send(story.spans[1::2])
    assert states(server) == [("tool_loop", "ended", 3)]
    assert [message["kind"] for message in server.hook.messages] == ["alert"]


def counted_ids():
    return Story().call("get", {"n": 1}, call_id="call_0").call("get", {"n": 2}, call_id="call_0")


def test_a_late_model_span_pages_nobody(start):
    server, story = start(), counted_ids()
    late = story.spans.pop(2)
    server.send(story).wait(8, every=2).send([late]).wait(20, every=10)
    assert server.alerts == []


def test_tool_spans_that_come_before_the_requests_of_a_reused_id_page_nobody(start):
    server, story = start(), Story()
    for n in range(3):
        story.call("get", {"n": n}, call_id="call_Jq3fA81xZk0pLm2nQr5sTu7v")
    server.send(story.spans[1::2]).wait(4).send(story.spans[:1]).wait(4).send(story).wait(20, every=10)
    assert server.alerts == []


def test_a_finding_that_rests_on_absence_waits_ten_seconds_even_across_a_restart(start):
    server = start().send(Story().ask("refund", {}, "call_0").execute().execute())
    assert server.wait(8, every=2).alerts == []
    server.restart()
    assert states(server.wait(12, every=2)) == [("duplicate_id", "open", 2)]


def test_the_engine_resumes_where_it_stopped(start):
    server = start().send(loop())
    server.wait(600).post(loop())
    server.now += 3 * 3600
    server.post(loop())
    server.restart()
    assert len(server.wait(1).hook.alerts) == 3


def test_rows_that_commit_behind_newer_ones_are_judged(start):
    server = start().send(loop())
    server.now -= 15
    server.post(loop())
    assert len(server.wait(16).alerts) == 2


@pytest.mark.parametrize("write", ["deliveries", "alerts", "totals"])
def test_a_store_fault_at_any_write_loses_no_alert_and_doubles_none(start, monkeypatch, write):
    def fail(*rows):
        raise StoreError("down")

    server = start()
    with monkeypatch.context() as broken, pytest.raises(StoreError):
        broken.setattr(getattr(server.stores, write), "write", fail)
        server.send(loop())
    server.wait(1).restart()
    assert len(server.wait(2, every=1).alerts) == len(server.hook.alerts) == len(server.slack.messages) == 1


@pytest.mark.parametrize(("late_arguments", "count"), [(None, 1), ({"order": 1}, 1), ({"order": 2}, 0)])
def test_a_second_execution_with_unseen_arguments_waits_for_its_request(start, late_arguments, count):
    first = Story().call("get", {"order": 1}).finish()
    request, execution = Story(at=NOON + 60).call("get", late_arguments, call_id=first.call_id).spans
    server = start().send(first, [execution])
    assert server.alerts == []
    if late_arguments:
        assert len(server.send([request]).alerts) == count
    assert [alert["rule"] for alert in server.wait(10).alerts] == ["duplicate_id"] * count


def test_a_replay_hours_later_is_found_after_a_restart(start):
    story = Story().ask("refund", {}).execute().end()
    server = start().send(story)
    server.wait(20 * 3600).restart()
    server.send(story.new_trace(20 * 3600).execute().tell("ok").finish().spans[-3:])
    assert [(alert["rule"], alert["cause"]) for alert in server.alerts] == [("duplicate_id", "replayed")]


@pytest.mark.slow
def test_a_long_chain_of_traces_stays_one_run(start):
    server, story = start(), Story(history=2)
    for _ in range(12):
        server.post(story.call().end().new_trace(1).spans[-3:])
        server.judge()
    assert states(server) == [("tool_loop", "open", 12)]
    assert server.get("/api/overview")["totals"]["runs"] == 1


def test_changed_settings_retract_nothing(start):
    server = start().send(Story().call(times=3))
    server.restart(rules={"tool_loop": {"repeats": 9}})
    assert states(server.wait(2, every=1)) == [("tool_loop", "ended", 3)]
    assert len(server.hook.alerts) == 1


def test_a_rate_spike_is_told_once_and_ends(start):
    server = start(slack_webhook_url=None)
    server.send(*(Story(at=NOON - n * 1900, service_version="1").call().finish() for n in range(1, 30)))
    for minute in range(3):
        server.send(*(loop(at=NOON + minute * 60, service_version="2") for _ in range(5))).wait(20)
    [spike] = [alert for alert in server.hook.alerts if alert["rule"] == "rate_spike"]
    assert spike["version"] == "2"
    assert server.wait(3600).get(f"/api/alerts/{spike['id']}")["state"] == "ended"


@pytest.mark.parametrize("seed", range(2))
def test_any_order_batching_and_resending_ends_in_the_alerts_of_check(start, seed):
    chance = random.Random(seed)
    names = [*map(name_of, EXPECTED), *(f"recorded/{name}" for name in TRUTHS)]
    spans = [span for name in names for span in load(name)]
    arriving = spans + chance.sample(spans, len(spans) // 3)
    chance.shuffle(arriving)
    cuts = sorted(chance.sample(range(1, len(arriving)), chance.randint(2, 7)))
    server = start(slack_webhook_url=None, webhook_url=None)
    for begin, end in zip([0, *cuts], [*cuts, len(arriving)], strict=True):
        server.post(arriving[begin:end])
        server.judge(chance.choice([0.5, 3, 12]))
        if chance.random() < 0.2:
            server.restart(slack_webhook_url=None, webhook_url=None)
    server.wait(24, every=12)
    assert_agrees_with_check(server, spans)
