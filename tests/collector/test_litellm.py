"""LiteLLM's own callback. test_recordings.py reads its real spans."""

import pytest

from tests.support.assembling import run_of
from tests.support.one_span import arguments_of, facts_of, span_of


def raw_request(number):
    call = {"id": f"call_{number}", "type": "function", "function": {"name": "lookup", "arguments": '{"a": "it\'s"}'}}
    fields = {
        "model": "gpt-4o",
        "messages": [{"role": "user", "content": "Find it"}],
        "choices": [{"message": {"role": "assistant", "content": None, "tool_calls": [call]}}],
        "usage": {"prompt_tokens": 1000, "completion_tokens": 50, "prompt_tokens_details": None},
    }
    return span_of({f"llm.openai.{key}": str(value) for key, value in fields.items()}, number, parent_id=f"{1:016x}")


@pytest.mark.parametrize("operation", ["acompletion", "responses", "aresponses", "anthropic_messages"])
def test_the_name_of_litellms_function_is_a_model_call(operation):
    assert facts_of({"gen_ai.operation.name": operation, "gen_ai.request.model": "gpt-4o"}).model.model == "gpt-4o"


@pytest.mark.parametrize("left_on_parent", [{}, {"gen_ai.request.model": "gpt-4o", "gen_ai.usage.input_tokens": 1000}])
def test_calls_under_a_parent_are_each_counted_once(left_on_parent):
    parent = span_of(left_on_parent, 1, end=span_of({}, 9).end)
    run = run_of([parent, *map(raw_request, (2, 3, 4))])
    assert [turn.cost for turn in run.turns] == [pytest.approx(0.003)] * 3
    assert [call.arguments for call in run.calls] == [arguments_of({"a": "it's"})] * 3
