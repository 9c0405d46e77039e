"""Judging a turn by an excerpt of its run raises each alert as soon as judging the whole run would."""

import math
import random
from collections import Counter

import pytest
from msgspec.structs import replace

from loopwatch_alerts.engine.evaluation import live_run, reviews
from tests.alerts.rules.test_learning import STUCK
from tests.alerts.test_live_runs import QUIET, Feed, assert_as_checked, chat, work
from tests.support.recordings import DATA, EXPECTED, load, name_of
from tests.support.story import NOON, SECOND, Story, new_id, report
from tests.support.timeline import empty

SPEND = "SELECT service, trace_id, llm_calls, round(cost_usd, 8) AS usd FROM traces WHERE llm_calls > 0"
ALERTS = "SELECT service, rule FROM alerts WHERE state != 'retracted'"


NO_LIMIT = {"rules": {"llm_calls_per_trace": False}}


@pytest.fixture
def busy(start, monkeypatch):
    """A server that has no time for routine reviews."""
    monkeypatch.setattr(reviews.RoutineReviews, "schedule", lambda *given: None)
    return start(**QUIET, **NO_LIMIT)


def history(server, runs):
    """The alerts and the spend after each round, in which every run sends its next span."""
    seen = Counter()
    for at in range(max(map(len, runs))):
        server.post([run[at] for run in runs if at < len(run)])
        server.judge(0.1)
        seen.update((at, str(row)) for sql in (ALERTS, SPEND) for row in server.stores.database.rows(sql))
    return seen


@pytest.mark.slow
def test_on_every_recording_and_case_the_alerts_and_the_spend_are_the_same_after_each_span(start, monkeypatch):
    in_the_field = {f"field/{path.name.partition('.')[0]}" for path in DATA.glob("field/*.json")} - {"field/expected"}
    runs = [sorted(load(name), key=lambda span: span.end)[:90] for name in [*map(name_of, EXPECTED), *in_the_field]]
    with monkeypatch.context() as always_whole:
        always_whole.setattr(live_run, "SHORT_RUN", math.inf)
        always_whole.setattr(live_run.LiveRun, "can_be_excerpted", False)
        whole = history(server := start(**QUIET), runs)
    empty(server.stores)
    monkeypatch.setattr(live_run, "SHORT_RUN", 2)
    monkeypatch.setattr(reviews.RoutineReviews, "schedule", lambda *given: None)
    by_excerpts = history(start(**QUIET), runs)
    assert by_excerpts == whole, f"{sorted(by_excerpts - whole)} in place of {sorted(whole - by_excerpts)}"
    assert sum("rule" in row for _, row in whole) > 1000


def side_by_side(chance, traced):
    """Eight agents in one trace, whose model calls overlap. In the order in which an exporter would send them."""
    trace_id, sent = new_id(32), []
    for number in range(8):
        agent = Story(history=4, tool_spans=traced != "without tool spans")
        agent.trace_id, agent.prompt = trace_id, []
        agent.user(new_id())
        for turn in range(6):
            agent.now = (NOON + 5 * turn) * SECOND + number * 10**5
            agent.ask("read", {"page": new_id()}).now += chance.randrange(3 * SECOND)
            span = agent.spans[-1] = replace(agent.spans[-1], end=agent.now)
            if traced == "by two instrumentors":
                agent.spans.append(replace(span, span_id=new_id(16), start=span.start + 5 * 10**6, scope="other"))
            if traced == "with usage in late logs":
                usage = {key: span.attributes.pop(key) for key in list(span.attributes) if "usage" in key}
                log = replace(span, name="gen_ai.client.inference.operation.details", attributes=usage, is_log=True)
                sent.append(
                    (span.end + 2 * SECOND, replace(log, span_id=new_id(16), parent_id=span.span_id, start=span.end))
                )
            agent.execute().tell(new_id())
        sent += [(span.end, span) for span in agent.spans]
    return [span for _, span in sorted(sent, key=lambda pair: pair[0])]


@pytest.mark.parametrize("traced", ["by two instrumentors", "without tool spans", "with usage in late logs"])
def test_the_calls_and_spend_of_parallel_agents_are_right_after_each_batch(busy, traced):
    chance, sent = random.Random(2), 0
    spans = side_by_side(chance, traced)
    while sent < len(spans):
        busy.post(spans[sent : (sent := sent + chance.randint(4, 9))])
        busy.judge(0.5)
        [truth] = report(spans[:sent]).as_json()["traces"]
        [stored] = busy.stores.database.rows("SELECT llm_calls, tool_calls, round(cost_usd, 10) AS usd FROM traces")
        assert list(stored.values()) == [truth["llm_calls"], len(truth["tool_calls"]), truth["cost_usd"]]


def test_a_second_loop_like_the_first_gets_its_own_alert(busy):
    feed = Feed(busy, story := Story(conversation="c", history=4))
    feed(chat(story, 20))
    for loops in (1, 2, 3):
        feed(story.new_trace(5).user(new_id()).call("search", {"q": new_id()}, times=6).finish())
        assert len(busy.alerts) == loops


def test_a_running_turn_of_a_chat_is_spent_by_the_user_whom_its_earlier_roots_name(busy):
    feed = Feed(busy, story := Story(conversation="c", history=4))
    for _ in range(6):
        chat(story, 1).spans[-1].attributes["user.id"] = "ann"
    feed()
    feed(work(story.new_trace(5).user("More."), 2))
    assert busy.stores.database.rows("SELECT DISTINCT user FROM model_calls") == [{"user": "ann"}]


def test_an_answer_from_a_cache_stays_free(busy):
    feed = Feed(busy, story := Story(history=1))
    for _ in range(2):
        feed(work(story, 70))
        story.user("Classify this.").answer("Billing.").spans[-1].attributes["gen_ai.response.id"] = (
            f"chatcmpl-{'9f8a7b6c' * 3}"
        )
        feed()
    for _ in range(3):
        feed(work(story, 1))
    assert busy.stores.database.value("SELECT countIf(cost_usd = 0) FROM model_calls") == 1
    assert_as_checked(busy, story.spans, **NO_LIMIT)


@pytest.mark.slow
def test_a_stall_in_a_long_run_is_raised_at_the_same_turn_as_by_a_review(busy):
    stories = {shape: work(Story(shape, history=3), 30) for shape in STUCK}
    feeds, due = [Feed(busy, story) for story in stories.values()], set()
    for n in range(20):
        for shape, story in stories.items():
            STUCK[shape](story, n)
            due |= {shape} if shape not in due and report(story, **NO_LIMIT).alerts else set()
        busy.post([span for feed in feeds for span in feed.story.spans[feed.sent :]])
        for feed in feeds:
            feed.sent = len(feed.story.spans)
        busy.judge(0.3)
        assert {alert["service"] for alert in busy.alerts} == due, n
    assert due == STUCK.keys()
