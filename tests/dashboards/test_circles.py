"""What people see of an `agent_loop` alert."""

import html
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from loopwatch_collector.extract.messages import Message
from loopwatch_collector.extract.repetition import repetition_in
from loopwatch_dashboards.queries.trace.changed_words import changed_words
from tests.alerts.test_live_runs import work
from tests.dashboards.test_pages import flat
from tests.support import circling
from tests.support.story import Story

# The same reads in the same order are a tool loop too, which would take the place of context_lost.
ONLY_CIRCLES = {"tool_loop": {"enabled": False}}
FROM_FACTS = {
    "reworded_call": "The same result as call 1",
    "handoff_cycle": "billing tech billing tech",
    "recursion": "delegate",
    "chat_circle": "writer word for word as in turn",
    "context_lost": "After compaction 2 The prompt went from 4,000 to 1,000 tokens.",
    "repeated_text": "400 times",
    "empty_response": "No text and no tool call",
    "model_error": "12:00:02 UTC after a wait of 2.0 s",
    "no_new_information": "Learning stopped at turn 4",
}
FROM_CONTENT = {
    "reworded_call": "Nothing found.",
    "recursion": "research the history of the refund policy",
    "chat_circle": "You are welcome, nothing more here!",
    "context_lost": "The source of a.py.",
    "repeated_text": "I will check the order again.",
    "empty_response": "content_filter",
    "model_error": "429 Too Many Requests",
}


def circles(server):
    return {alert["cause"]: alert for alert in server.alerts if alert["rule"] == "agent_loop"}


def read(server, path):
    return " ".join(html.unescape(re.sub("<pre [^>]*hidden>[^<]*|<[^>]+>", " ", server.page(path))).split())


def test_a_loop_has_what_each_turn_brought_and_its_message_says_since_when(start):
    server = start().send(circling.no_new_information(Story()))
    [alert] = server.alerts
    turns = server.get(f"/api/alerts/{alert['id']}")["turns"]
    assert [turn["share_new"] for turn in turns] == [1] * 3 + [0] * 12 + [None]
    assert [turn["number"] for turn in turns if turn["is_in_alert"]] == list(range(4, 16))
    assert "Turn 6: scroll, counts as 0% new" in read(server, f"/alerts/{alert['id']}")
    assert re.search(r"Since turn\W+n?4.*Wasted\W+n?\$0\.0022", json.dumps(server.slack.messages))


def test_the_chart_of_a_long_run_has_the_turns_around_its_loop(start):
    server = start(rules={"llm_calls_per_trace": False}).send(work(work(Story(history=2), 200).call(times=4), 200))
    turns = server.get(f"/api/alerts/{server.alerts[0]['id']}")["turns"]
    assert (len(turns), [turn["number"] for turn in turns if turn["is_in_alert"]]) == (150, [201, 202, 203, 204])


def test_each_cause_shows_its_evidence_and_still_reads_when_content_has_expired(start):
    server = start(rules=ONLY_CIRCLES).send(*circling.all_circles()).wait(15)
    alerts = circles(server)
    assert alerts.keys() == FROM_FACTS.keys()
    for cause, alert in alerts.items():
        page = read(server, f"/alerts/{alert['id']}")
        assert FROM_FACTS[cause] in page and FROM_CONTENT.get(cause, "") in page, cause
        assert "Text is missing" not in page and len(page) < 5000, cause
        rows = flat(server.get(f"/api/traces/{alert['trace_id']}/waterfall")["rows"])
        assert sum(row["mark"] == "loop" for row in rows) == alert["count"], cause
    assert server.get("/api/overview")["totals"]["loops"] == 9
    assert 'loopwatch_agent_loops_total{service="chat_circle",tool=""} 1.0' in server.page("/metrics")

    server.stores.database.command("TRUNCATE TABLE span_content")
    for cause, alert in alerts.items():
        page = read(server, f"/alerts/{alert['id']}")
        assert FROM_FACTS[cause] in page and "None" not in page, cause
        assert ("Expired or erased" in page) == (cause != "empty_response"), cause


def test_each_cause_reads_from_facts_alone(start):
    server = start(rules=ONLY_CIRCLES, store_content=False).send(*circling.all_circles()).wait(15)
    pages = {cause: read(server, f"/alerts/{alert['id']}") for cause, alert in circles(server).items()}
    for cause, evidence in FROM_FACTS.items():
        assert evidence in pages[cause] and "None" not in pages[cause], cause
    assert "Not stored" in pages["chat_circle"] and FROM_CONTENT["chat_circle"] not in pages["chat_circle"]


def test_the_nodes_of_a_graph_make_the_path_where_no_span_names_an_agent(start):
    story = Story()
    for node, other in [("billing", "tech"), ("tech", "billing")] * 4:
        story.call(f"transfer_to_{other}", {}, "Transferred.")
        story.spans[-2].attributes["traceloop.association.properties.langgraph_node"] = node
    server = start().send(story).wait(15)
    alert = circles(server)["handoff_cycle"]
    assert alert["summary"].startswith("billing and tech handed the work on 8 times")
    assert server.get(f"/api/alerts/{alert['id']}")["circle"]["path"] == ["billing", "tech"] * 4


def test_a_long_circle_shows_its_ends_and_is_marked_between_them(start):
    server = start().send(story := circling.model_error(Story(), tries=120)).wait(15)
    circle = server.get(f"/api/alerts/{circles(server)['model_error']['id']}")["circle"]
    assert [turn["number"] for turn in circle["turns"]] == [*range(1, 7), *range(115, 121)]
    waterfall = server.get(f"/api/traces/{story.trace_id}/waterfall")
    assert [row["mark"] for row in flat(waterfall["rows"]) if row["kind"] == "model"] == ["loop"] * 120
    assert all(point["marked"] for point in waterfall["context"])


@pytest.mark.slow
def test_only_a_channel_that_opts_in_is_quoted_what_went_round(start, receiver):
    channels = {"trusted": {"type": "webhook", "url": receiver.url, "include_content": True}}
    server = start(rules=ONLY_CIRCLES, channels=channels).send(*circling.all_circles()).wait(30, every=5)
    quoted = {alert["cause"]: alert.get("content") for alert in receiver.alerts}
    assert quoted["repeated_text"] == {"arguments": "", "result": circling.REPEATED_PASSAGE}
    assert quoted["model_error"] == {"arguments": "", "result": "429 Too Many Requests"}
    assert quoted["chat_circle"]["result"] in circling.THANKS.values()
    assert "research the history" in quoted["recursion"]["arguments"]
    assert quoted["empty_response"] is None
    told = json.dumps(server.slack.messages)
    assert server.titles.count("Agent loop in model_error") == 1
    assert "None" not in told and not any(text in told for text in FROM_CONTENT.values())


@pytest.mark.parametrize(
    ("before", "text", "marked"),
    [
        ("refund policy", "the refund rules", ["the", "rules"]),
        ("查找退款政策", "查找退款规则", ["规则"]),
        ("pass\n" * 900 + "wait(1)", "pass\n" * 900 + "wait(2)", ["2"]),
    ],
    ids=["english", "chinese", "far into a script"],
)
def test_changed_words_are_marked(before, text, marked):
    words = changed_words(text, before)
    assert [each.text for each in words if each.changed] == marked
    assert sum(len(each.text) for each in words) < 300


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.text("abc ", max_size=60), st.text("defgh", max_size=200), st.integers(800, 900))
def test_the_passage_of_a_response_is_found_where_it_begins(opening, words, times):
    passage = f"X{words}."
    assert repetition_in([Message("assistant", text=opening + passage * times)]) == (opening, passage, times)
