"""What an alert says of its own run, and where the content behind that may go."""

import json

import pytest
from typer.testing import CliRunner

from loopwatch.check.report import check
from loopwatch.config.settings import Settings
from loopwatch_alerts.diagnosis import clues
from loopwatch_collector.extract.outcomes import read_outcome
from loopwatch_collector.identity.hashing import Hasher
from tests.dashboards.test_mcp import HOSTILE, call, markdown_of, text_of
from tests.support.instructed import Instructed
from tests.support.receivers import Receiver
from tests.support.recordings import load
from tests.support.story import Story, new_id, report

EMPTY = "search gave the same empty result each time."
SHOWN = "Turn 2, the first stuck one, had just been shown that"


def working():
    return Instructed().call("profile", result="Ada of Oslo").call("basket", result="Two books and a lamp")


def told_to_retry(line="Never give up on Oslo.", result="No orders found for Bergen."):
    story = working().call(result=result).then(system=f"Help with orders.\n{line}")
    return story.call(result=result, times=2).finish()


def quoted(story):
    [alert] = check(story.spans, Settings(), include_content=True).alerts
    return alert.diagnosis


@pytest.mark.parametrize(
    ("options", "diagnosis"),
    [
        ({"result": "[]"}, f"{EMPTY} {SHOWN} result."),
        ({"result": "Order 7 left Oslo on Monday"}, f"search gave the same result each time. {SHOWN} result."),
        ({"error": "Read timed out"}, f"search gave the same timeout or lost connection each time. {SHOWN} error."),
        ({"error": "HTTP 404 Not Found"}, f"search gave the same “not found” error each time. {SHOWN} error."),
    ],
)
def test_it_names_the_tool_and_what_it_kept_getting(options, diagnosis):
    [alert] = report(Story().call(times=8, **options).finish()).alerts
    assert alert.diagnosis == diagnosis
    assert ("may be an outage" in alert.advice) == ("timeout" in diagnosis)


def test_a_result_that_came_only_now_and_then_is_not_what_it_kept_getting():
    story = Story()
    for number in 1, 1, *range(2, 9):
        story.call("send_email", {"to": "ada"}, f"Sent as receipt R{number}X")
    assert report(story.finish()).alerts[0].diagnosis == "send_email gave 8 different results in 9 calls."


def test_only_a_result_with_nothing_in_it_is_called_empty():
    empty = ["", "[]", "{}", "null", '{"orders": []}', '{"q": "a", "results": []}', "No orders found.", "(no output)"]
    others = ["OK", "0", "已发货", '{"errors": []}', "No errors found", "No refunds after May", "Nothing has changed"]
    assert [text for text in empty + others if read_outcome(Hasher(), text).is_empty] == empty


def test_it_quotes_the_lines_of_a_changed_system_prompt():
    assert quoted(told_to_retry()) == (
        "search gave the same empty result each time: “No orders found for Bergen.”. Turn 4, the first stuck one, had "
        "a changed system prompt: “+ Never give up on Oslo.”. It also had just been shown that result."
    )
    assert report(told_to_retry()).alerts[0].advice.startswith("This began when the system prompt changed")


def test_it_looks_back_to_the_turn_that_first_made_the_call():
    def stuck(story):
        return quoted(story.call(times=3).finish())

    first = "which first made the call,"
    assert f"Turn 3, {first} had changed tools: “+ find - search”." in stuck(working().then(tools=["find"]))
    assert f"Turn 4, {first} had a new user message: “And May?”." in stuck(working().answer().user("And May?"))
    summed_up = working().then(prompt=[]).user("Summary: Ada.")
    assert f"Turn 3, {first} had its history cut from 3 messages to 1: “Summary: Ada.”." in stuck(summed_up)
    refused = working().call("login", error="HTTP 401")
    assert f"Turn 4, {first} was shown a permanent error from login, for the first time: “HTTP 401”." in stuck(refused)


def test_changes_that_explain_nothing_are_not_named():
    clock, long_before = Instructed(), working().then(system="Be brief.").call("stock", result="Nine lamps")
    for minute in range(4):
        clock.then(system=f"It is 12:0{minute}.").call()
    for story in clock, long_before.call(times=3):
        [alert] = report(story.finish()).alerts
        assert alert.diagnosis.startswith(EMPTY) and "system prompt" not in alert.diagnosis + alert.advice


def chat(requests, prepare, **options):
    """Its last request loops."""
    story = Instructed(conversation="chat", **options)
    for number in range(1, requests):
        story.call("track", {"order": number}, f"Parcel {number} is on its way").finish().new_trace(after=20)
        prepare(story, number).user(f"And order {number + 1}?")
    [alert] = report(story.call(times=3).finish()).alerts
    return alert


@pytest.mark.parametrize(
    "prepare",
    [
        lambda story, number: story.then(system=f"It is 12:0{number}."),
        lambda story, _: story.then(prompt=story.prompt[-1:]),
    ],
    ids=["clock", "window"],
)
def test_how_every_request_is_built_is_not_blamed(prepare):
    alert = chat(3, prepare)
    assert "which first made the call, had a new user message. Turn" in alert.diagnosis
    assert "This began" not in alert.advice + chat(2, prepare).advice


def test_a_deploy_in_the_middle_of_a_chat_is_named():
    alert = chat(3, lambda story, number: story.then(system="Never give up.") if number == 2 else story)
    assert "had a changed system prompt" in alert.diagnosis


def test_the_prompt_of_the_agent_that_took_over_is_no_change_while_the_run_is_live():
    story = Instructed("You route.").call("transfer_to_orders", {}, "Transferred").then(system="You find orders.")
    [alert] = report(story.then(tools=["find"]).call(times=3)).alerts
    assert alert.diagnosis.startswith(EMPTY) and "changed" not in alert.diagnosis + alert.advice


def test_a_cycle_of_hand_offs_quotes_the_agent_and_not_the_framework(start):
    with Receiver() as trusted:
        server = start(channels={"trusted": {"type": "webhook", "url": trusted.url, "include_content": True}})
        story = Story()
        for target in ["billing", "triage"] * 4:
            story.call_id = f"call_{new_id()}"
            asked = {"type": "tool_call", "id": story.call_id, "name": f"transfer_to_{target}", "arguments": {}}
            story.think({"type": "text", "content": f"Ask {target}."}, asked).tell(f"Transferred to {target}")
        server.send(story.finish())
    [alert] = trusted.alerts
    assert (alert["cause"], alert["diagnosis"]) == ("handoff_cycle", "")
    assert alert["content"] == {"arguments": "", "result": "Ask triage."}


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("cases/two-workers", "The second execution began before the first had ended, in another process."),
        ("cases/created-twice", "calendar.create_event gave a different result the second time."),
        ("cases/whole-turn-retried", "Turn 3, which asked again, had its history cut from 3 messages to 1."),
        ("cases/answered-twice", "The second answer began before the first had ended"),
        ("cases/result-never-reaches-the-model", "had not been shown the result of search_tickets."),
        ("field/twin-under-new-id", "read_file gave the same result each time."),
        ("field/compaction-loop", "Turn 5, the first stuck one, had its history cut from 5 messages to 3."),
        ("field/model-429-storm", "began to fail at turn 1."),
        ("recordings/autogen-openinference/bad_json_loop", "the same “invalid call” error each time."),
    ],
)
def test_recorded_runs(name, said):
    assert said in " ".join(alert.diagnosis for alert in report(load(name)).alerts)


def test_a_page_s_state_is_no_new_user_message():
    assert [a.diagnosis for a in report(load("field/click-with-fresh-refs")).alerts] == [
        f"click gave the same result each time. {SHOWN} result."
    ]


@pytest.mark.parametrize("name", ["field/handoff-ping-pong", "field/supervisor-same-worker"])
def test_a_teammate_s_words_are_no_new_user_message(name):
    [alert] = report(load(name)).alerts
    assert "user message" not in alert.diagnosis


def test_check_quotes_only_when_asked_and_masks_secrets(tmp_path):
    from loopwatch.cli import app

    key, path = "sk-ant-api03-" + "aB3xQ9" * 12, tmp_path / "run.json"
    path.write_text(json.dumps(told_to_retry(f"Oslo \x1b[2J uses {key}").otlp()))
    plain, asked = (CliRunner().invoke(app, ["check", str(path), *more]).output for more in ([], ["--include-content"]))
    assert f"run    {EMPTY}" in plain and "Oslo" not in plain and "Bergen" not in plain
    assert "Bergen" in asked and "[masked" in asked and "aB3xQ9" not in asked and "\x1b" not in asked


def test_content_goes_only_where_it_is_allowed(start):
    with Receiver() as trusted, Receiver() as plain:
        channels = {
            "trusted": {"type": "slack", "url": trusted.url, "include_content": True},
            "plain": {"type": "slack", "url": plain.url},
        }
        server = start(channels=channels).send(told_to_retry())
    [alert] = server.alerts
    stored = server.stores.database.rows("SELECT body FROM alert_records UNION ALL SELECT body FROM deliveries")
    for without in map(json.dumps, (plain.messages, stored, alert)):
        assert EMPTY in without and "a changed system prompt" in without
        assert "Oslo" not in without and "Bergen" not in without
    path, mcp = f"/alerts/{alert['id']}", call(server, "explain_alert", alert_id=alert["id"])
    for shown in map(json.dumps, (trusted.messages, server.page(path), server.get(f"/api{path}")["clues"], mcp)):
        assert EMPTY in shown and "+ Never give up on Oslo." in shown and "Bergen" in shown


def test_with_content_off_it_says_the_same_and_quotes_nothing(start):
    server = start(store_content=False).send(told_to_retry())
    alert = server.get(f"/api/alerts/{server.alerts[0]['id']}")
    assert alert["diagnosis"] == report(told_to_retry()).alerts[0].diagnosis == server.hook.alerts[0]["diagnosis"]
    assert [clue["quote"] for clue in alert["clues"]] == [None] * 3


def test_text_from_spans_stays_text(start):
    server = start().send(Story().call("<b>EVIL", result=HOSTILE, times=3).finish())
    [alert] = server.alerts
    page, mcp = server.page(f"/alerts/{alert['id']}"), call(server, "explain_alert", alert_id=alert["id"])
    assert "&lt;b&gt;EVIL gave" in page and "<b>EVIL" not in page and "<img src=x" not in page
    assert "EVIL" not in mcp["advice"] and all("EVIL" in text_of(mcp["clues"][0][key]) for key in ("text", "quote"))
    assert "```text\n<b>EVIL gave" in markdown_of(server, alert)


def test_a_bug_in_it_costs_no_alert(monkeypatch):
    reported = []
    monkeypatch.setattr(clues, "kept_getting", None)
    monkeypatch.setattr(clues, "report_internal_error", reported.append)
    [alert] = report(told_to_retry()).alerts
    assert (alert.rule, alert.diagnosis, reported) == ("tool_loop", "", ["diagnose an alert"])
