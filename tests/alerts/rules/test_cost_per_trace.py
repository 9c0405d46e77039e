import pytest
from msgspec.structs import replace

from tests.support.story import Story, fired, report


def test_a_guardrail_that_opens_each_trace_does_not_part_their_cost():
    story = Story(conversation="chat", model="gpt-4o", tokens=60_000)
    for n in range(4):
        own, story.prompt = story.prompt, []
        story.user(f"Is this safe? {n}").answer("Yes.").prompt = own
        story.call(arguments={"n": n}).end().new_trace(1)
    assert fired(story) == [("cost_per_trace", "large_prompt", 8)]


def test_the_tokens_of_a_wrapper_count_when_its_attempts_have_none():
    story = Story(tokens=0).think(error="429").answer()
    story.tokens = 1000
    first, second, outer = story.answer().spans
    spans = [
        replace(outer, start=first.start - 1),
        *(replace(each, parent_id=outer.span_id) for each in (first, second)),
    ]
    assert report(spans).traces[0].cost == pytest.approx(0.00018)


def test_cost_adds_up_over_a_split_run_until_the_user_speaks():
    def conversation(user_speaks):
        story = Story(conversation="chat", model="gpt-4o", tokens=100_000)
        for n in range(4):
            story.call(arguments={"n": n}).end().new_trace(1)
            if user_speaks:
                story.user(f"Question {n}")
        return story

    [alert] = report(conversation(user_speaks=False)).alerts
    assert (alert.rule, alert.cost_usd) == ("cost_per_trace", pytest.approx(1.002))
    assert fired(conversation(user_speaks=True)) == []
    assert fired(conversation(user_speaks=False), rules={"cost_per_trace": {"usd": 2}}) == []


def test_a_conversation_whose_prompts_are_unseen_is_cut_at_each_answer():
    story = Story(conversation="chat", model="gpt-4o", tokens=100_000)
    for _ in range(6):
        story.finish().new_trace(1)
    for span in story.spans:
        span.attributes.pop("gen_ai.input.messages", None)
    assert fired(story) == []
