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


def story_of(*calls):
    """Each is a tool's name, or that with its arguments and perhaps its result."""
    story = Story()
    for n, call in enumerate(calls):
        tool, arguments, *result = (call, {"id": 17}) if isinstance(call, str) else call
        story.call(tool, arguments, *result or [f"Done as number {n}."])
    return story.finish()


ENTER, TEXT = ("send_keys", {"keys": "Enter"}), ("reply", {"text": "This is fixed now."})
GET, POST = (("send_request", {"method": method, "url": "/orders/1"}) for method in ("GET", "POST"))
RIGHTLY_AGAIN = {
    "push, edit, push": ["push_branch", "edit_file", "push_branch"],
    "commit after a shell": ["commit_changes", "bash", "commit_changes"],
    "delete, create, delete": ["delete_user", "create_user", "delete_user"],
    "enter after each search": [each for word in "abc" for each in (("type", {"text": word}), ENTER)],
    "a key twice": [ENTER, ENTER],
    "a click twice": ["send_mouse_click"] * 2,
    "a shell command twice": [("send_command", {"command": "pytest"})] * 2,
    "a read by a general tool": [GET, POST, GET, GET],
    "a form after typing": ["submit_form", "fill", "submit_form"],
    "a file on another branch": ["create_file", "bash", "create_file"],
    "a file after it was moved": ["create_file", "move_file", "create_file"],
    "a row after a rollback": ["insert_row", "rollback", "insert_row"],
    "a second cart": ["add_to_cart", "checkout", "add_to_cart"],
    "an order of the next cart": [("place_order", {}), "add_to_cart", ("place_order", {})],
    "booked again after a cancel": ["book_room", "cancel_booking", "book_room"],
    "refunded again after that was cancelled": ["refund", "cancel_refund", "refund"],
    "a request about a refund": ["process_refund_request", "get_order", "process_refund_request"],
    "one answer to two tickets": [TEXT, "open_ticket", TEXT],
    "a queue": [each for n in "ab" for each in (("get_next", {}, f"request {n}"), ("approve_request", {}))],
    "declined in plain words": [("pay", {"id": 1}, "Nicht genug Guthaben"), "top_up", ("pay", {"id": 1}, "Bezahlt")],
}
DUPLICATES = {
    "after a look": ["refund", "get_order", "refund"],
    "after other work": ["refund", "update_ticket", "bash", "send_email", "refund"],
    "money under a creating verb": ["make_payment", "log_event", "make_payment"],
    "money under a verb that says nothing": ["process_refund", "send_email", "process_refund"],
    "a payment that is carried out": ["stripe_execute_payment"] * 2,
    "refunded around the order's cancelling": ["refund", "cancel_order", "refund"],
    "created around a message": ["create_ticket", "send_email", "create_ticket"],
    "created around a wait and a sub-agent": ["create_ticket", "sleep", "ask_agent", "create_ticket"],
    "a state after a look": ["push_branch", "get_status", "push_branch"],
    "deleted around another delete": ["delete_user", "delete_group", "delete_user"],
    "an order after a look": [("place_order", {}), "get_cart", ("place_order", {})],
    "results that are only ids": [("refund", {"id": 1}, "301"), "get_order", ("refund", {"id": 1}, "302")],
    "a write by a general tool": [POST, GET, POST],
    "a key that is no key press": ["send_license_key"] * 2,
}


@pytest.mark.parametrize("calls", RIGHTLY_AGAIN.values(), ids=RIGHTLY_AGAIN)
def test_a_write_that_rightly_comes_again(calls):
    assert fired(story_of(*calls)) == []


@pytest.mark.parametrize("calls", DUPLICATES.values(), ids=DUPLICATES)
def test_what_is_between_does_not_excuse_a_duplicate(calls):
    assert fired(story_of(*calls)) == [("duplicate_write", "model_asked_again", 2)]


def test_a_task_that_starts_over_creates_twice_whatever_it_did_between():
    story = Story().call("create_order").call("checkout").think(error="HTTP 500")
    del story.prompt[1:]
    assert fired(story.call("create_order").finish()) == [("duplicate_write", "turn_retried", 2)]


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
        "HTTPSConnectionPool(host='connect.payments.example', port=443): Read timed out. (read timeout=5)",
        "POST https://dns.example/lock timed out",
        "The Connect API timed out",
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
        "connect timed out",
        "Timed out connecting to mail.example",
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
