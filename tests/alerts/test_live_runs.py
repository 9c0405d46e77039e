"""A run in memory is judged by excerpts and reviews, and must come out as `check` judges it."""

import os
import random
from collections import Counter

import pytest

from loopwatch_alerts.engine.evaluation import live_run, live_runs, recent_spans, reviews, runs
from loopwatch_alerts.engine.intake import arrivals
from loopwatch_collector.store.errors import StoreError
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
        server.judge(0)

    def __call__(self, *_):
        self.server.now += 0.01
        self.server.post(self.story.spans[self.sent :])
        self.sent = len(self.story.spans)
        self.server.judge(0.3)


@pytest.fixture
def read(stores, monkeypatch):
    """The facts that the engine reads from the store."""
    facts = []
    for name in ("facts_of", "facts_received_at"):
        real = getattr(stores.spans, name)
        monkeypatch.setattr(stores.spans, name, lambda *a, real=real: facts.extend(found := real(*a)) or found)
    return facts


@pytest.fixture
def reviewed(monkeypatch):
    """The spans of the runs that are reviewed. No review is routine, as on a server that has no time to spare."""
    spans, record = [], reviews.Reviewer.record

    def recording(self, review, batch):
        spans.extend(span for run in review.loaded.runs for trace in run.traces for span in trace.records)
        record(self, review, batch)

    monkeypatch.setattr(reviews.Reviewer, "record", recording)
    monkeypatch.setattr(reviews.RoutineReviews, "schedule", lambda *given: None)
    return spans


@pytest.mark.parametrize(
    ("grow", "options", "new_calls"),
    [(work, {}, 2), (chat, {}, 3), (work, {"tool_spans": False}, 2), (work, {"parent": False}, 2)],
    ids=["one trace", "chat", "no tool spans", "a trace a span"],
)
def test_one_more_turn_reads_nothing_and_writes_only_its_own_rows(
    start, read, reviewed, monkeypatch, grow, options, new_calls
):
    server, story = start(**QUIET, rules={"llm_calls_per_trace": False}), Story(conversation="c", history=4, **options)
    feed, written, write = Feed(server, story), [], server.stores.totals.write
    feed(grow(story, 400))
    monkeypatch.setattr(server.stores.totals, "write", lambda rows, calls: written.extend(calls) or write(rows, calls))
    read.clear(), reviewed.clear()
    for _ in range(3):
        feed(grow(story, 1))
    assert (read, reviewed, len(written)) == ([], [], 3 * new_calls)
    assert_as_checked(server, story.spans, rules={"llm_calls_per_trace": False})


def test_a_run_that_is_over_its_limits_is_not_reviewed_for_each_turn(start, reviewed):
    server, story = start(**QUIET, rules={"cost_per_trace": {"usd": 0.03}}), Story(history=2)
    feed, counts = Feed(server, story), set()
    feed(work(story, 97))
    for _ in range(6):
        reviewed.clear()
        feed(work(story, 1))
        counts.add(len(reviewed))
    assert (counts, [alert["count"] for alert in server.alerts]) == ({0, 200}, [100])
    feed(work(story, 63))
    feed(work(story, 1))
    assert {alert["rule"]: alert["count"] for alert in server.alerts} == {
        "llm_calls_per_trace": 167,
        "cost_per_trace": 167,
    }


@pytest.mark.parametrize("options", [{}, {"tool_spans": False}, {"tool_spans": False, "parent": False}])
def test_a_loop_in_a_long_run_is_raised_at_once_and_counted_in_full_within_seconds(start, options):
    settings = {"rules": {"cost_per_trace": {"usd": 0.2}}}
    server, story = start(**QUIET, **settings), Story(history=2, **options)
    feed = Feed(server, story)
    feed(work(story, 900))
    feed(story.call(times=4))
    assert "tool_loop" in [alert["rule"] for alert in server.alerts]
    for _ in range(6):
        feed(story.call(times=50))
    server.wait(6, every=2)
    assert_as_checked(server, story.spans, **settings)


def test_a_long_run_that_keeps_writing_does_not_hold_the_cursor_back(start):
    server, story = start(**QUIET), Story()
    feed = Feed(server, story)
    story.call("send_email", {"n": 0})
    story.history = 2
    feed(work(story, 310))
    for number in range(1, 8):
        feed(story.call("send_email", {"n": number}))
        server.wait(100, every=50)
    assert server.now - server.stores.engine.get("cursor") < 3 * reviews.REVIEW_PERIOD


def test_a_review_that_is_overdue_counts_as_lag(start):
    server = start(**QUIET)
    server.post(work(Story(history=2), 310))
    for seconds in (0, 30):
        server.now += seconds
        server.alerting.runs.tick()
    assert server.alerting.runs.lag == pytest.approx(30)
    server.judge(0), server.judge(0)
    assert server.alerting.runs.lag == 0


def test_an_alert_stays_open_while_its_run_waits_for_a_review(start, reviewed):
    server, story = start(**QUIET), Story(history=2)
    feed = Feed(server, story)
    feed(work(story, 101))
    for _ in range(4):
        feed(work(story, 1))
        server.wait(100)
    assert [(alert["count"], alert["state"]) for alert in server.alerts] == [(101, "open")]


@pytest.mark.parametrize("grow", [work, chat])
def test_only_the_end_of_a_long_run_stays_in_memory(start, grow):
    server, story = start(**QUIET), Story(conversation="c", history=2)
    Feed(server, story)(grow(story, 400))
    held = server.alerting.runs._live.traces.values()
    assert 0 < sum(len(trace.stored.calls) for trace in held) <= sum(len(trace.spans) for trace in held) < 330


@pytest.mark.slow
def test_routine_reviews_of_many_runs_are_spread_out_and_a_loop_goes_first(start, monkeypatch):
    monkeypatch.setattr(reviews, "MAX_SAVED_SPANS", 50)
    monkeypatch.setattr(reviews, "MIN_SPANS_A_SECOND", 1)
    server, stories = (
        start(**QUIET, rules={"llm_calls_per_trace": {"calls": 10}}),
        [Story(history=2) for _ in range(30)],
    )
    looping = work(Story("looping", history=2), 5).call(times=4)
    server.send(looping, *[work(story, 10) for story in stories])
    server.send(*[work(story, 1).spans[-2:] for story in stories])
    server.send(looping.call().spans[-2:]).wait(5)
    assert [alert["count"] for alert in server.alerts if alert["rule"] == "tool_loop"] == [5]
    updated = [sum(alert["count"] == 11 for alert in server.wait(30).alerts) for _ in range(25)]
    assert updated[0] < 10 < updated[4] and updated[-1] == 30


def test_a_loop_in_a_long_chat_is_raised_and_retracted_at_once(start, reviewed):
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
def test_a_duplicate_of_a_call_long_before_is_found_within_seconds(start, reviewed, rule, spans):
    server, story = start(**QUIET, rules={"llm_calls_per_trace": False}), Story(history=2, tool_spans=spans)
    feed, first = Feed(server, story), story.call("refund", {"order": 1}, "Paid.").call_id
    feed(work(story, 400))
    feed(work(story.call("refund", {"order": 1}, "Paid.", call_id=first if rule == "duplicate_id" else None), 1))
    assert [alert["rule"] for alert in server.wait(1).alerts] == [rule]


def test_a_heavy_run_is_left_to_the_review_and_holds_up_no_other(start, read):
    server = start(**QUIET, rules={"llm_calls_per_trace": False})
    server.judge(0)
    server.post(Story("heavy", history=2).call(times=1000), loop())
    server.alerting.runs.tick()
    assert [alert["service"] for alert in server.alerts] == ["shop"] and read == []
    assert {alert["service"]: alert["count"] for alert in server.wait(1).alerts} == {"shop": 3, "heavy": 1000}


@pytest.mark.parametrize("grow", [work, chat])
def test_spans_that_come_during_a_review_are_not_lost(start, monkeypatch, grow):
    server, story = start(**QUIET), Story(conversation="c", history=2)
    server.post(grow(story, 400))
    judge = reviews.Reviewer.judge

    def slowly(self, trace_ids, rules, lock=None):
        review, sent = judge(self, trace_ids, rules, lock), len(story.spans)
        if lock:
            server.now += 1
            server.post(grow(story, 1).call(times=3).spans[sent:])
            server.alerting.runs.tick()
        return review

    with monkeypatch.context() as slow:
        slow.setattr(reviews.Reviewer, "judge", slowly)
        slow.setattr("loopwatch_alerts.engine.evaluation.runs.REVIEW_TIMEOUT", 0.001)
        server.judge(), server.judge()
    server.wait(150, every=15)
    assert_as_checked(server, story.spans)


def test_spans_that_a_review_reads_before_a_tick_takes_them_count_once(start):
    server, story = start(**QUIET), Story(history=2)
    feed = Feed(server, story)
    feed(work(story, 400))
    server.now += 10
    server.post(work(story, 1).spans[-2:])
    server.alerting.runs.tick()
    server.post(work(story, 10).spans[-20:])
    server.alerting.runs.review()
    server.alerting.runs.tick()
    assert_as_checked(server, story.spans)


def test_a_job_that_outlives_the_request_that_began_it_stays_in_memory(start, reviewed):
    server, story = start(**QUIET), Story(history=2).span("queue the job", {}).end()
    feed = Feed(server, story)
    feed(work(story, 30))
    reviewed.clear()
    feed(work(story, 1))
    assert reviewed == []


def test_a_review_that_was_owed_survives_a_restart(start, reviewed):
    server, story = start(**QUIET, rules={"llm_calls_per_trace": False}), Story(history=2)
    feed = Feed(server, story)
    for _ in range(4):
        work(story.call(), 150)
    feed()
    server.wait(reviews.REVIEW_PERIOD)
    feed(work(story.call(), 1))
    assert server.wait(100, every=20).alerts == []  # the five calls lie too far apart for an excerpt
    server.restart(**QUIET, rules={"llm_calls_per_trace": False})
    assert [(alert["rule"], alert["count"]) for alert in server.wait(1).alerts] == [("tool_loop", 5)]


@pytest.mark.parametrize("table", ["trace_keys", "calls", "trace_totals"])
def test_rows_that_could_not_be_written_are_written_later(start, monkeypatch, reviewed, table):
    server, story = start(**QUIET), Story(history=2)
    feed, insert = Feed(server, story), server.stores.database.insert
    feed(work(story, 30))

    def failing(name, rows):
        if name == table:
            raise StoreError("away")
        insert(name, rows)

    with monkeypatch.context() as outage, pytest.raises(StoreError):
        outage.setattr(server.stores.database, "insert", failing)
        feed(work(story, 1))
    assert_as_checked(server.wait(1), story.spans)


def test_an_engine_that_is_behind_reads_from_the_store_what_it_had_no_room_for(start, monkeypatch, read):
    monkeypatch.setattr(arrivals, "SPANS_AT_ONCE", 10)
    server, stories = start(**QUIET), [loop() for _ in range(5)]
    server.judge(0)
    for story in stories:
        server.now += 0.01
        server.post(story)
    assert len(server.wait(1).alerts) == 5 and len(read) == 3 * len(stories[0].spans)


def test_the_first_calls_of_a_long_trace_can_be_found(start):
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


def shrink_limits(monkeypatch):
    """So that short stories meet every limit."""
    for module, name, small in [
        (live_run, "MAX_SPANS_IN_TICK", 80),
        (reviews, "MAX_SPANS_IN_TICK", 80),
        (reviews, "MAX_SAVED_SPANS", 40),
        (reviews, "MIN_SPANS_A_SECOND", 5),
        (recent_spans, "LOOK_BACK", 12),
        (recent_spans, "MAX_LATENESS", 24),
        (recent_spans, "KEPT_SPANS", 40),
        (live_runs, "MAX_SPANS", 400),
        (arrivals, "SPANS_AT_ONCE", 150),
    ]:
        monkeypatch.setattr(module, name, small)


@pytest.mark.parametrize("seed", range(int(os.environ.get("LOOPWATCH_TEST_SEEDS", 16))))
def test_any_order_batching_or_restart_ends_in_the_alerts_and_totals_of_check(start, monkeypatch, seed):
    shrink_limits(monkeypatch)
    monkeypatch.setattr("tests.support.story._chance", chance := random.Random(seed))
    stories = [troubled(chance, f"service-{n}") for n in range(4)]
    spans = [span for story in stories for span in story.spans]
    lateness = [0, 0.01, 0.05, 1][seed % 4]
    places = [(n / len(story.spans), span) for story in stories for n, span in enumerate(story.spans)]
    places += [(at + chance.random() / 4, span) for at, span in chance.sample(places, 20)]
    arriving = [span for _, span in sorted(places, key=lambda each: each[0] + lateness * chance.random())]
    server = start(**QUIET)
    while arriving:
        size = chance.choice([4, 4, 20, 20, 60, 200])
        server.post(arriving[:size])
        del arriving[:size]
        server.now += 0.01
        if chance.random() < 0.9:
            server.judge(chance.choice([0.01, 0.01, 0.5, 12]))
        if chance.random() < 0.05:
            server.restart(**QUIET)
    for seconds in (12, 12, *[100] * 12, 2000, 12, 12):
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
    assert read == []
    assert [(alert["count"], alert["cost_usd"]) for alert in server.alerts] == [(3, pytest.approx(4 * 0.00018))]
    assert_as_checked(server, [span for user in users for span in user.spans])


def test_a_busy_service_holds_up_no_other_on_a_server_that_is_behind(start, monkeypatch):
    monkeypatch.setattr(runs, "MAX_EXCERPTS_IN_TICK", 2)
    monkeypatch.setattr(reviews.RoutineReviews, "schedule", lambda *_: None)
    server = start(**QUIET)
    busy, other = [work(Story("busy", history=2), 10) for _ in range(5)], work(Story("other", history=2), 10)
    server.send(*busy, other)
    server.post(*(work(story, 1).spans[-2:] for story in busy))
    server.now += 3
    server.post(other.call(times=3).spans[-6:])
    assert server.alerting.runs.tick()
    assert [alert["service"] for alert in server.alerts] == ["other"]
    assert server.alerting.runs.lag == pytest.approx(3, abs=0.1)
    server.judge()
    assert server.stores.database.value("SELECT count() FROM model_calls") == 5 * 11 + 13
