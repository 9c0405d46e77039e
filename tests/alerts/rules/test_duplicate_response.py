import pytest

from tests.support.story import NOON, Story, fired, report


def test_answers_one_after_the_other_are_no_duplicate_response():
    assert fired(Story(conversation="chat").finish(), Story(conversation="chat", at=NOON + 5).finish()) == []


def test_overlapping_runs_answer_one_input():
    stories = [Story(conversation="chat", at=NOON + after).finish() for after in (0, 0.1)]
    assert fired(*stories) == [("duplicate_response", "overlapping_runs", 2)]


def test_two_answers_in_a_prompt_are_only_for_information():
    story = Story().answer()
    story.prompt.append(story.prompt[-1])
    [alert] = report(story.user("And now?").finish()).alerts
    assert (alert.rule, alert.cause, alert.severity) == ("duplicate_response", "repeated_in_prompt", "info")


@pytest.mark.parametrize(("conversation", "named"), [("default", False), ("default", True), ("lobby", True)])
def test_users_who_share_a_conversation_id_each_get_their_own(conversation, named):
    stories = [
        Story(conversation=conversation, at=NOON + n * 0.3, user=named and f"user-{n}").call("cancel_plan", {}).finish()
        for n in range(20)
    ]
    assert fired(*stories) == []


@pytest.mark.parametrize("conversation", ["default", "lobby"])
def test_one_of_them_is_answered_twice(conversation):
    stories = [Story(conversation=conversation, at=NOON + n / 10, user=user).finish() for n, user in enumerate("aba")]
    assert fired(*stories) == [("duplicate_response", "overlapping_runs", 2)]
