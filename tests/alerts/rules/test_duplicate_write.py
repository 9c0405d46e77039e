import pytest
from msgspec.structs import replace

from tests.support.recordings import load
from tests.support.story import NOON, Story, fired, report


@pytest.mark.parametrize(
    "story",
    [
        Story().call("send_email", error="connection refused").call("send_email"),
        Story().call("send_email").answer().user("Again, please.").call("send_email"),
        Story().call("set_mode", {"on": 1}).call("set_mode", {"on": 0}).call("set_mode", {"on": 1}),
        Story().call("create_user").call("delete_user").call("create_user"),
        Story().call("toggle_data", times=2),
        Story().call("transfer_to_researcher", {}).call("get").call("transfer_to_researcher", {}),
    ],
    ids=["the first failed", "the user asked", "set back", "made again", "toggled", "handed off"],
)
def test_writes_that_are_no_duplicates(story):
    assert fired(story.finish()) == []


@pytest.mark.parametrize(
    "first",
    [
        '{"status": "failed"}',
        '{"errors": ["no"], "data": null}',
        '{"statusCode": 503}',
        '{"result": "Error: mailbox full"}',
        "HTTP 503",
    ],
)
def test_a_write_whose_result_says_that_it_failed_may_be_tried_again(first):
    assert fired(Story().call("send_email", result=first).call("send_email", result="Sent.").finish()) == []


def test_two_teammates_make_the_same_write():
    one, other = (
        Story(at=NOON + 9 * n, conversation="chat", agent=f"agent-{n}").call("refund").finish() for n in range(2)
    )
    assert fired(one, other) == [("duplicate_write", "model_asked_again", 2)]


def test_the_settings_can_name_a_write():
    story = Story().call("checkout", result="Order 1").call("checkout", result="Order 2").finish()
    assert fired(story) == []
    assert fired(story, tools={"checkout": {"writes": True}}) == [("duplicate_write", "model_asked_again", 2)]


@pytest.mark.parametrize(
    ("name", "cause", "count"),
    [
        ("subagent-same-email", "delegated_again", 5),
        ("job-redelivered", "redelivered", 2),
        ("write-retried-after-unclear-error", "unclear_error", 2),
    ],
)
def test_reported_cases(name, cause, count):
    assert fired(load(f"field/{name}"), rules={"agent_loop": False}) == [("duplicate_write", cause, count)]


@pytest.mark.parametrize(
    "error",
    [
        "ReadTimeout",
        "The request timed out after 30 s",
        "HTTP 504 Gateway Timeout",
        "context deadline exceeded",
        "('Connection aborted.', RemoteDisconnected('Remote end closed connection without response'))",
        "read ECONNRESET",
        "HTTPSConnectionPool(host='mail', port=443): Read timed out. (read timeout=5)",
        "JSONDecodeError: Expecting value: line 1 column 1 (char 0)",
        "Unexpected end of JSON input",
        "could not parse the server's response",
    ],
)
def test_a_retry_after_an_error_that_leaves_it_open(error):
    by_model = Story().call("send_email", error=error).call("send_email")
    by_wrapper = Story().ask("send_email", {"to": "ada"}).execute(error).execute().tell("Sent.")
    untraced = Story(tool_spans=False).call("send_email", result=f"Error: {error}").call("send_email")
    for story in (by_model, by_wrapper, untraced):
        assert fired(story.finish()) == [("duplicate_write", "unclear_error", 2)]


@pytest.mark.parametrize(
    "error",
    [
        "HTTP 429 Too Many Requests",
        "503 Service Unavailable",
        "400 Bad Request: invalid JSON",
        "ConnectTimeout",
        "connect ETIMEDOUT 10.0.0.1:443",
        "Lock wait timeout exceeded",
        "Error parsing arguments: invalid JSON",
        "Invalid value for timeout",
        "no such recipient",
    ],
)
def test_a_retry_after_a_clear_refusal(error):
    assert fired(Story().call("send_email", error=error).call("send_email").finish()) == []


def test_a_retry_after_a_timeout_that_is_safe():
    def retried(tool="send_email", arguments=None, between=None, second=None):
        story = Story().call(tool, arguments, error="timeout")
        if between:
            story.call(between, {"about": "it"})
        return [cause for _, cause, _ in fired(story.call(tool, arguments, error=second).finish())]

    assert retried(between="get_weather") == retried(between="sleep") == ["unclear_error"]
    assert retried(between="list_emails") == retried(second="409 Conflict") == []
    assert retried("set_address") == retried("delete_user") == retried(arguments={"idempotency_key": "k"}) == []


def delegating(*, inside_tool, user_speaks=False):
    lead = Story(agent="lead")
    for wording in ("Mail Ada.", "Write to Ada."):
        lead.ask("delegate", {"task": wording})
        worker = Story(at=lead.now / 1e9 + 0.1, agent="worker")
        worker.trace_id, worker.prompt = lead.trace_id, []
        *inner, outer = worker.user(wording).call("send_email").finish().spans
        lead.execute()
        lead.now = worker.now + 10**8
        if inside_tool:
            lead.spans[-1] = replace(lead.spans[-1], end=lead.now)
        lead.spans += [*inner, replace(outer, parent_id=lead.spans[-1].span_id if inside_tool else lead.root)]
        lead.tell(f"Done: {wording}")
        if user_speaks:
            lead.answer().user(f"Thanks for that. {wording}")
    return lead.finish()


@pytest.mark.parametrize("inside_tool", [True, False])
def test_a_sub_agents_task_is_no_word_of_the_user(inside_tool):
    assert fired(delegating(inside_tool=inside_tool)) == [("duplicate_write", "delegated_again", 2)]
    assert fired(delegating(inside_tool=inside_tool, user_speaks=True)) == []


@pytest.mark.parametrize(
    ("tool", "arguments"), [("transfer_to_agent", {"agent_name": "billing"}), ("transfer_to_billing", {})]
)
def test_a_hand_off_is_no_write(tool, arguments):
    runs = [Story(at=NOON + after).call(tool, arguments).call("get").call(tool, arguments) for after in (0, 30)]
    assert fired(*(story.finish() for story in runs)) == []


def test_the_summary_says_when_it_is_not_known():
    [alert] = report(load("field/write-retried-after-unclear-error")).alerts
    assert alert.summary == "The write gmail.send_email may have gone through 2 times with the same arguments."
