"""A long run is judged by its window, and must come out as if it were judged whole."""

import os
import random
from collections import Counter

import pytest

from loopwatch_alerts.engine.evaluation import earlier_totals, long_runs, runs, window
from tests.support.story import Story, loop, new_id, report

QUIET = {"slack_webhook_url": None, "webhook_url": None}
FIELDS = "service", "rule", "trace_id", "tool", "cause", "count", "summary", "cost_usd", "wasted_usd"
SUMS = "llm_calls", "input_tokens", "output_tokens", "unpriced_calls", "prevented_calls"


def essence(alerts):
    def rounded(value):
        return round(value, 8) if isinstance(value, float) else value

    return sorted(str([rounded(alert[name]) for name in FIELDS]) for alert in alerts if alert["state"] != "retracted")


def assert_as_checked(server, spans, **settings):
    checked = report(spans, **settings).as_json()
    told, expected = Counter(essence(server.alerts)), Counter(essence(checked["alerts"]))
    assert (told - expected, expected - told) == ({}, {})
    rows = server.stores.database.rows
    stored = {row["trace_id"]: row for row in rows("SELECT * FROM traces")}
    assert len(stored) == len(checked["traces"]) == len(rows("SELECT 1 FROM traces"))
    for trace in checked["traces"]:
        assert [stored[trace["trace_id"]][name] for name in SUMS] == [trace[name] for name in SUMS]
        assert stored[trace["trace_id"]]["tool_calls"] == len(trace["tool_calls"])
        assert stored[trace["trace_id"]]["cost_usd"] == pytest.approx(trace["cost_usd"])
    ran = Counter((call["span_id"], call["args_hash"]) for trace in checked["traces"] for call in trace["tool_calls"])
    assert (
        Counter((row["span_id"], row["args_hash"]) for row in rows("SELECT span_id, args_hash FROM tool_calls")) == ran
    )
    asked = Counter(row["trace_id"] for row in rows("SELECT trace_id FROM model_calls"))
    assert asked == Counter({trace["trace_id"]: trace["llm_calls"] for trace in checked["traces"]})


def work(story, calls):
    for _ in range(calls):
        story.call("read", {"page": new_id()}, new_id())
    return story


def chat(story, turns):
    for _ in range(turns):
        work(story.new_trace(5).user(new_id()), 1).finish()
    return story


class Feed:
    """Sends what a story has gained."""

    def __init__(self, server, story):
        self.server, self.story, self.sent = server, story, 0

    def __call__(self, *_):
        self.server.now += 0.01
        self.server.post(self.story.spans[self.sent :])
        self.sent = len(self.story.spans)
        self.server.judge(0.01)


@pytest.fixture
def read(stores, monkeypatch):
    """The facts that the engine reads from the store."""
    facts = []
    for name in ("facts_of", "facts_since"):
        real = getattr(stores.spans, name)
        monkeypatch.setattr(stores.spans, name, lambda *a, real=real: facts.extend(found := real(*a)) or found)
    return facts


@pytest.mark.parametrize(("grow", "new_spans"), [(work, 2), (chat, 4)])
def test_one_more_turn_reads_only_itself_and_writes_little(start, read, monkeypatch, grow, new_spans):
    server, story = start(**QUIET), Story(conversation="c", history=4)
    feed, written, write = Feed(server, story), [], server.stores.totals.write
    feed(grow(story, 500))
    monkeypatch.setattr(server.stores.totals, "write", lambda rows: written.extend(rows) or write(rows))
    read.clear()
    feed(grow(story, 1))
    assert len(read) == new_spans
    assert len(written) == 1 and len(written[0].models) < earlier_totals.PAGE + 2 * window.REACH
    assert_as_checked(server, story.spans)


def test_a_loop_longer_than_the_window_is_counted_and_priced_in_full_without_a_review(start, read):
    settings = {"rules": {"cost_per_trace": {"usd": 0.2}}}
    server, story = start(**QUIET, **settings), Story(history=2)
    feed = Feed(server, story)
    feed(work(story, 900).call(times=100))
    read.clear()
    for _ in range(6):
        feed(story.call(times=50))
    assert len(read) == 600
    assert sorted(alert["count"] for alert in server.alerts) == [400, 1300, 1300]
    assert_as_checked(server, story.spans, **settings)


@pytest.mark.parametrize(("parent", "at_once"), [(True, 50), (False, 10)])
def test_a_long_hand_written_loop_is_counted_in_full_without_a_review(start, read, parent, at_once):
    server, story = start(**QUIET), Story(history=2, tool_spans=False, parent=parent)
    feed = Feed(server, story)
    feed(work(story, 350))
    read.clear()
    for _ in range(3):
        feed(story.call(times=at_once))
    assert len(read) == 3 * at_once
    assert_as_checked(server, story.spans)


def test_a_loop_in_a_long_chat_is_raised_and_retracted_by_the_window(start):
    server, story = start(**QUIET), Story(conversation="c", history=4)
    feed = Feed(server, story)
    feed(chat(story, 200))
    feed(story.new_trace(5).user("Again?").call(times=2).call(result="Found."))
    assert [(alert["rule"], alert["state"]) for alert in server.alerts] == [("tool_loop", "open")]
    feed(story.finish())
    assert [alert["state"] for alert in server.alerts] == ["retracted"]


@pytest.mark.parametrize(
    ("rule", "spans"), [("duplicate_write", True), ("duplicate_write", False), ("duplicate_id", True)]
)
def test_a_duplicate_of_a_call_before_the_window_is_found_within_seconds(start, rule, spans):
    server, story = start(**QUIET, rules={"llm_calls_per_trace": False}), Story(history=2, tool_spans=spans)
    feed, first = Feed(server, story), story.call("refund", {"order": 1}, "Paid.").call_id
    feed(work(story, 400))
    feed(work(story.call("refund", {"order": 1}, "Paid.", call_id=first if rule == "duplicate_id" else None), 1))
    assert [alert["rule"] for alert in server.wait(1).alerts] == [rule]


def test_a_heavy_run_is_left_to_the_review_and_holds_up_no_other(start, read):
    server = start(**QUIET, rules={"llm_calls_per_trace": False})
    server.post(Story("heavy", history=2).call(times=1000), loop())
    server.alerting.runs.tick()
    assert [alert["service"] for alert in server.alerts] == ["shop"] and len(read) < 700
    assert {alert["service"]: alert["count"] for alert in server.wait(1).alerts} == {"shop": 3, "heavy": 1000}


def test_spans_that_come_during_a_review_are_not_lost(start, monkeypatch):
    server, story = start(**QUIET), Story(history=2)
    server.post(work(story, 400))
    load, sent = server.stores.runs.load, len(story.spans)

    def slow_load(*given):
        loaded = load(*given)
        server.now += 1
        server.post(story.call(times=3).spans[sent:])
        server.alerting.runs.tick()
        return loaded

    with monkeypatch.context() as slow:
        slow.setattr(server.stores.runs, "load", slow_load)
        server.judge()
    server.judge(0.01)
    assert_as_checked(server, story.spans)


def test_a_review_that_was_owed_survives_a_restart(start):
    server, story = start(**QUIET, rules={"llm_calls_per_trace": False}), Story(history=2)
    feed = Feed(server, story)
    for _ in range(4):
        work(story.call(), 150)
    feed()
    feed(work(story.call(), 1))
    assert server.wait(100, every=20).alerts == []  # the five calls lie too far apart for a window
    server.restart(**QUIET, rules={"llm_calls_per_trace": False})
    assert [(alert["rule"], alert["count"]) for alert in server.wait(1).alerts] == [("tool_loop", 5)]


def test_the_calls_on_a_long_traces_earlier_pages_can_be_found(start):
    server, story = start(**QUIET), Story(history=2).call("rare")
    first = story.call_id
    server.send(work(story, 700).finish())
    for wanted in ({"tool": "rare"}, {"call_id": first}, {}):
        assert [trace["tool_calls"] for trace in server.get("/api/traces", **wanted)["traces"]] == [701]
    assert {tool["tool"]: tool["calls"] for tool in server.get("/api/tools")["tools"]} == {"rare": 1, "read": 700}
    assert [call["call_id"] for call in server.get("/api/tools/calls", tool="rare")["calls"]] == [first]
    assert [server.get("/api/cost", by=by)["rows"][0]["llm_calls"] for by in ("model", "service")] == [702, 702]
    assert server.get("/api/overview")["totals"]["runs"] == 1


def troubled(chance, service):
    """A long run with trouble of every kind, in one trace or many."""
    story = Story(service, conversation=chance.choice([None, service]), history=4, tokens=chance.choice([900, 90_000]))
    splits = chance.choice([0, 0.1, 0.6])
    untraced, story.parent = chance.choice([0, 0.3, 1]), chance.random() < 0.8
    for _ in range(chance.randint(25, 45)):
        story.tool_spans = chance.random() >= untraced
        chance.choice(
            [
                *[lambda: work(story, chance.randint(1, 5))] * 5,
                lambda: story.call("search", {"q": chance.randrange(3)}, times=chance.choice([1, 1, 3, 30])),
                lambda: story.call("refund", {"order": chance.randrange(4)}, "Paid."),
                lambda: story.call("fetch", {"n": 1}, error="Error: 404", times=chance.randint(1, 2)),
                lambda: story.ask("get", {"n": new_id()}).execute().execute().tell("ok"),
            ]
        )()
        if chance.random() < splits:
            story.finish().user(new_id()) if chance.random() < 0.7 else story.end()
            story.new_trace(chance.choice([1, 1, 1, 1, 2000]))
    return story.finish() if chance.random() < 0.7 else story


# Seed 7 leaves a stale page behind, and in seed 8 a finding of a conversation's earlier run waits for late spans.
@pytest.mark.parametrize("seed", sorted({7, 8, *range(int(os.environ.get("LOOPWATCH_TEST_SEEDS", 0)))}))
def test_any_order_batching_or_restart_ends_in_the_alerts_and_totals_of_check(start, monkeypatch, seed):
    for module, name, small in [(window, "LONG_RUN", 30), (earlier_totals, "PAGE", 32), (runs, "MAX_IN_A_TICK", 80)]:
        monkeypatch.setattr(module, name, small)
    for module in (runs, long_runs):
        monkeypatch.setattr(module, "REACH", 12)
    monkeypatch.setattr(long_runs, "MAX_SPANS", 120)
    monkeypatch.setattr("tests.support.story._chance", chance := random.Random(seed))
    stories = [troubled(chance, f"service-{n}") for n in range(4)]
    spans = [span for story in stories for span in story.spans]
    lateness = [0, 0.01, 0.05, 1][seed % 4]
    places = [(n / len(story.spans), span) for story in stories for n, span in enumerate(story.spans)]
    places += [(at + chance.random() / 4, span) for at, span in chance.sample(places, 20)]
    arriving = [span for _, span in sorted(places, key=lambda each: each[0] + lateness * chance.random())]
    server = start(**QUIET)
    while arriving:
        size = chance.choice([4, 20, 60, 60, 200])
        server.post(arriving[:size])
        del arriving[:size]
        server.judge(chance.choice([0.01, 0.01, 0.5, 12]))
        if chance.random() < 0.08:
            server.restart(**QUIET)
    for seconds in (12, 12, 2000, 12, 12):
        server.judge(seconds)
    assert_as_checked(server, spans)


@pytest.mark.parametrize("parent", [True, False])
def test_an_example_call_in_every_prompt_joins_no_users(start, read, monkeypatch, parent):
    monkeypatch.setattr("loopwatch_collector.store.runs.MAX_QUOTING", 3)
    server, example = start(**QUIET), Story().call("find", {"order": 1}, "Shipped.").answer().prompt
    users = [Story(parent=parent, tool_spans=False) for _ in range(7)]
    for user in users:
        user.prompt = [*example, {"role": "user", "parts": [{"type": "text", "content": "And mine?"}]}]
        read.clear()
        Feed(server, user)(user.call(times=3 if user is users[-1] else 1).finish())
    assert len(read) == len(users[-1].spans)
    assert [(alert["count"], alert["cost_usd"]) for alert in server.alerts] == [(3, pytest.approx(4 * 0.00018))]
    assert_as_checked(server, [span for user in users for span in user.spans])
