import pytest

from tests.support.story import NOON, Story, fired


@pytest.mark.parametrize(
    "story",
    [
        Story().call("send_email", error="timeout").call("send_email"),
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
        '{"result": "Error: timeout"}',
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
