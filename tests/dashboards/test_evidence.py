"""What the pages show of who said and did what, and how a run is found."""

import base64
import json
import random
import re

import pytest

from loopwatch_collector.extract.messages import Message, read_messages
from loopwatch_collector.extract.span_facts import read_facts
from loopwatch_collector.extract.subjects import subject_in
from loopwatch_collector.identity.hashing import Hasher
from loopwatch_collector.model.span import Span
from loopwatch_collector.runs.content import RunContent
from loopwatch_collector.store.typed_ids import TypedId
from loopwatch_dashboards.queries.trace.prompt_diff import prompt_diff
from loopwatch_dashboards.queries.trace.texts import shown_message
from tests.dashboards.test_circles import read
from tests.dashboards.test_search import DAY, hits
from tests.support import circling
from tests.support.assembling import run_of
from tests.support.recordings import load
from tests.support.story import Story, loop, new_id

NODE = "traceloop.association.properties.langgraph_node"


def arguments_in(spans):
    run = run_of(spans)
    return [RunContent(run, lambda *_: spans).arguments(call) for call in run.calls]


def graph_team():
    """Two nodes of one graph take turns at a search, each in its own words."""
    story = Story()
    for number, question in enumerate([*circling.QUESTIONS, "the refund rules"]):
        node = ("researcher", "checker")[number % 2]
        story.call("search", {"query": f"find {question} for late parcels {('today', 'now')[number % 2]}"})
        story.spans[-2].attributes.update({NODE: node, "gen_ai.system_instructions": f"You are the {node}."})
    return story._add(story.root, "", "LangGraph", story.began, {}, None)


def test_a_hand_off_shows_what_the_agent_said(start):
    def hand_off(other, _):
        story.tool, story.call_id = f"transfer_to_{other}", f"call_{new_id()}"
        said = [{"type": "text", "content": "That is <b>theirs</b>."}] if other == "triage" else []
        story.think(*said, {"type": "tool_call", "id": story.call_id, "name": story.tool, "arguments": {}})
        story.execute().tell("Transferred.")

    story = Story(conversation="chat")
    server = start().send(circling._take_turns(story, ("billing", "triage"), 8, hand_off))
    [alert] = [alert for alert in server.alerts if alert["cause"] == "handoff_cycle"]
    page = read(server, f"/alerts/{alert['id']}")
    assert "billing called transfer_to_triage That is <b>theirs</b>." in page
    assert "triage called transfer_to_billing It said nothing" in page and "{}" not in page
    assert "theirs" in server.page(f"/alerts/{alert['id']}").partition('id="markdown"')[2].partition("</pre>")[0]


def test_a_teams_rows_name_their_agents_and_diffs_stay_within_one(start):
    story = graph_team()
    server = start().send(story)
    [alert] = [alert for alert in server.alerts if alert["cause"] == "reworded_call"]
    page = server.page(f"/alerts/{alert['id']}")
    assert "<strong>researcher</strong>" in page and "<strong>checker</strong>" in page
    marked = " ".join(re.findall("<mark>(.*?)</mark>", page)).split()
    assert marked and not any(word.startswith(("today", "now")) for word in marked)

    waterfall = read(server, f"/traces/{story.trace_id}")
    assert "model researcher gpt-4o-mini" in waterfall and "tool checker search" in waterfall
    third = server.get(f"/api/traces/{story.trace_id}/spans/{story.spans[4].span_id}")["model"]
    assert (third["previous"]["span_id"], third["previous_agent"]) == (story.spans[0].span_id, "researcher")
    assert {change["change"] for change in third["changes"]} == {"same", "added"}


def test_a_running_run_is_found_by_the_ids_on_its_open_request_span_and_by_a_span_id(start):
    story = Story().call()
    above = {story.root: {"session.id": "chat-81", "user.id": "ana-17"}}
    story.spans[0].attributes["loopwatch.inherited"] = json.dumps(above)
    server, span_id = start().send(story), story.spans[1].span_id
    assert hits(server, "chat-81") == [("conversation", "chat-81")]
    assert hits(server, "(ana-17).") == [("user", "ana-17")]
    assert hits(server, f"{story.trace_id}.") == [("trace", story.trace_id)]
    found = server.http.get("/search", params={"q": f"{span_id.upper()},"})
    assert found.headers["location"] == f"/traces/{story.trace_id}?span={span_id}"


@pytest.mark.parametrize(
    ("typed", "text"),
    [("`abc`.", "abc"), ("(call_9f...).", "call_9f..."), ("call_9f…", "call_9f…"), ("a.b?", "a.b"), ("?", "?")],
)
def test_an_id_is_taken_out_of_its_sentence(typed, text):
    assert TypedId.of(typed).text == text


@pytest.mark.parametrize(
    "attributes", [{"metadata": '{"user_id": 17, "step": 1}'}, {"traceloop.association.properties.user_id": "17"}]
)
def test_langgraphs_user_id_is_the_user_for_search_and_for_budgets(attributes):
    [facts] = read_facts(Hasher(), [Span(new_id(32), new_id(16), attributes=attributes)])
    assert facts.user == subject_in(attributes, "user") == "17"


def test_an_alert_and_its_message_name_the_user_whom_it_hit(start):
    server = start().send(loop(user="<ana>"))
    [alert] = server.alerts
    assert alert["evidence"]["user"] == "<ana>" and "for <ana>" in read(server, f"/alerts/{alert['id']}")
    assert "*User*\\n&lt;ana&gt;" in json.dumps(server.slack.messages)


def test_every_call_of_a_tool_reaches_back_to_an_old_trace(start):
    story = Story().call().finish()
    server = start().send(story).wait(2 * DAY)
    panel = server.page(f"/traces/{story.trace_id}/spans/{story.spans[1].span_id}")
    [path] = re.findall('href="([^"]+)">Every call of this tool', panel)
    assert story.call_id in server.page(path.replace("&amp;", "&"))


def test_arguments_that_only_the_next_prompt_holds_are_shown():
    shown = arguments_in(load("recorded/litellm-callback-own-spans/loop"))
    assert [json.loads(each) for each in shown] == [{"customer": "ada@example.com", "limit": 3}] * 5


@pytest.mark.parametrize(
    ("asked", "traced", "shown"),
    [("Oslo", "Oslo", '{"city":"Oslo"}'), (7, "7", '{"city":7}'), ("Oslo", "Rome", "Rome")],
)
def test_a_tools_only_argument_has_its_name(asked, traced, shown):
    story = Story().ask("weather", {"city": asked}).execute(**{"gen_ai.tool.call.arguments": traced})
    assert arguments_in(story.tell("Rain.").finish().spans) == [shown]


def test_a_trace_shows_all_its_alerts(start):
    story = Story()
    for number in range(14):
        story.user(f"Question {number}").call(f"get_{number}", times=3).answer(f"Answer {number}")
    server = start().send(story.end())
    page = server.page(f"/traces/{story.trace_id}")
    assert len(server.alerts) >= 14 and all(f"/alerts/{alert['id']}" in page for alert in server.alerts)
    assert page.split("more-alerts")[0].count('href="/alerts/') == 12


def test_lists_show_first_messages_arguments_and_errors(start):
    chat = Story(user="ana").answer().user("And <b>my</b>\ninvoice?")
    chat.spans.clear()
    chat.call(arguments={"q": "invoice"}, error="503 from <billing>").user("Later").finish()
    untraced = Story(user="ana", tool_spans=False).call(arguments={"q": "x" * 999}).finish()
    server = start().send(chat, untraced)
    runs = {row["trace_id"]: row["first_message"] for row in server.get("/api/traces")["traces"]}
    assert runs == {chat.trace_id: "And <b>my</b> invoice?", untraced.trace_id: "Where is my order?"}
    assert re.search(r"And <b>my</b> invoice\? [^$]*12:00:00", read(server, "/traces"))
    calls = {row["trace_id"]: row for row in server.get("/api/tools/calls", tool="search")["calls"]}
    assert calls[untraced.trace_id]["arguments"] == '{"q":"' + "x" * 194 + "…"
    assert calls[untraced.trace_id]["error"] is None
    assert '{"q":"invoice"} 503 from <billing>' in read(server, "/tools/calls?tool=search")

    server.stores.database.command("TRUNCATE TABLE span_content")
    assert read(server, "/tools/calls?tool=search").count(" hash ") == 2
    assert {row["first_message"] for row in server.get("/api/traces")["traces"]} == {None}


def picture(seed):
    return base64.b64encode(b"\x89PNG\r\n\x1a\n\0\0\0\r" + random.Random(seed).randbytes(288)).decode()


@pytest.mark.parametrize(
    "part",
    [
        lambda data: {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}},
        lambda data: {"type": "image", "source": {"type": "base64", "data": data}},
        lambda data: {"type": "blob", "modality": "image", "content": data},
    ],
)
def test_an_image_is_a_placeholder_that_differs_from_anothers(part):
    def prompt(seed) -> list[Message]:
        return read_messages([{"role": "user", "content": [{"type": "text", "text": "What?"}, part(picture(seed))]}])

    text = shown_message(prompt(1)[0]).text
    assert text.startswith("What?") and "[image/png, 300 bytes, #" in text and len(text) < 150
    [change] = prompt_diff(prompt(1), prompt(2))
    assert [(kind, "[image/png" in line) for kind, line in change.lines] == [("removed", True), ("added", True)]
