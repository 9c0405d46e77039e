import pytest

from tests.support.assembling import run_of
from tests.support.story import Story


@pytest.mark.parametrize("call_id", [None, "call_0", ""])
def test_a_result_continues_a_segment_and_a_user_message_opens_one(call_id):
    story = Story().call(call_id=call_id).answer("It has shipped.").user("And the invoice?").ask("search", {}, call_id)
    run = run_of(story.spans)
    first, second, third = run.turns
    assert [turn.previous for turn in run.turns] == [None, first, second]
    assert first.segment == second.segment != third.segment
    assert [turn.opens_task for turn in run.turns] == [True, False, True]
    assert [call.shown for call in run.calls] == [True, None]


def test_a_result_that_the_next_prompt_lacks_is_not_shown():
    run = run_of(Story().ask("search", {}).execute().answer().spans)
    assert run.calls[0].shown is False


def test_a_result_given_as_user_text_opens_no_segment():
    run = run_of(Story().ask("search", {}).execute().user("Observation: nothing found.").answer().spans)
    assert run.turns[0].segment == run.turns[1].segment
    assert run.calls[0].shown is None


def test_a_side_call_between_two_turns_is_not_the_previous_turn():
    story = Story().call(call_id="call_0")
    prompt, story.prompt = story.prompt, []
    story.user("Is this safe?").answer("Yes.").prompt = prompt
    first, side_call, last = run_of(story.answer().spans).turns
    assert (side_call.previous, last.previous) == (None, first)


def test_a_call_after_missing_spans_is_marked_also_across_a_turn_with_no_call():
    story = Story().call().call().answer("One moment.").call().call()
    del story.spans[2:4]
    assert [call.after_gap for call in run_of(story.spans).calls] == [False, True, False]
