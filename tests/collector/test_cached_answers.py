"""An answer from a cache costs nothing, and is no fault."""

import json

import pytest
from msgspec.structs import replace

from tests.support.story import NOON, SECOND, Story, fired, new_id, report

PRICE = 0.00018
HIT = {"litellm.cache_hit": True}


def asked_again(story, seconds, **attributes):
    """The same spans in a new trace, as when a cache answers the same question."""
    trace_id, shift = new_id(32), seconds * SECOND
    return [
        replace(s, trace_id=trace_id, start=s.start + shift, end=s.end + shift, attributes=s.attributes | attributes)
        for s in story.spans
    ]


def costs(*stories):
    return [trace.cost for trace in report(*stories).traces]


@pytest.mark.parametrize(("model", "marks", "cost"), [("gpt-4o-mini", {}, PRICE), ("in-house", {"total_cost": 0}, 0)])
def test_langchains_mark_makes_an_answer_free_also_from_a_model_with_no_price(model, marks, cost):
    message = {"content": "Hi", "usage_metadata": {"input_tokens": 1000, "output_tokens": 50} | marks}
    attributes = {
        "openinference.span.kind": "LLM",
        "llm.model_name": model,
        "llm.token_count.prompt": 1000,
        "llm.token_count.completion": 50,
        "output.value": json.dumps({"generations": [[{"message": {"kwargs": message}}]]}),
    }
    found = report(Story(at=NOON).span("ChatModel", attributes))
    assert ([trace.cost for trace in found.traces], found.blind_spots) == ([pytest.approx(cost)], [])


def test_a_hit_is_free_though_a_second_instrumentor_repeats_the_counts():
    [outer] = Story().answer().spans
    inner = replace(outer, span_id=new_id(16), parent_id=outer.span_id, attributes=outer.attributes | HIT)
    assert costs([outer, inner]) == [0]


def test_an_answer_that_comes_again_under_its_id_is_free():
    first = asked_again(story := Story().answer(), 0, **(served := {"gen_ai.response.id": f"chatcmpl-{new_id()}"}))
    assert costs(first, asked_again(story, 60, **served)) == pytest.approx([PRICE, 0])


@pytest.mark.parametrize(
    "second",
    [
        {"gen_ai.response.id": f"chatcmpl-{new_id()}"},
        {"gen_ai.usage.input_tokens": 2000},
        {"gen_ai.input.messages": '[{"role": "user", "parts": [{"type": "text", "content": "And now?"}]}]'},
    ],
)
def test_an_answer_is_paid_for_if_its_id_its_tokens_or_its_prompt_are_new(second):
    story, served = Story().ask("search", {"q": 1}), {"gen_ai.response.id": f"chatcmpl-{new_id()}"}
    assert min(costs(asked_again(story, 0, **served), asked_again(story, 60, **served | second))) >= PRICE


@pytest.mark.parametrize(("tool", "alerts"), [("search", []), ("refund_order", [("duplicate_id", "replayed", 6)])])
def test_a_cached_request_may_read_again_but_not_write_again(tool, alerts):
    story = Story().call(tool).finish()
    again = [asked_again(story, 60 * n, **HIT) for n in range(1, 6)]
    assert fired(story, *again) == alerts
