"""LiteLLM's own callback. test_recordings.py reads its real spans."""

import msgspec
import pytest

from loopwatch_collector.extract.span_facts import read_facts
from loopwatch_collector.identity.hashing import Hasher
from loopwatch_collector.runs.assembly import gather, runs_of
from tests.support.assembling import PRICES, run_of
from tests.support.one_span import arguments_of, facts_of, span_of
from tests.support.story import new_id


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


def streamed_run(turns, first=0, user="ines", history=(), **more):
    """The spans of a proxy, each in a trace of its own. The output of a streamed call shows none of its tool calls."""
    messages, spans = [*history, {"role": "user", "content": "Where is parcel 7?"}], []
    for turn in range(turns + 1):
        reason = "tool_calls" if turn < turns else "stop"
        attributes = {
            "gen_ai.operation.name": "acompletion",
            "gen_ai.input.messages": messages,
            "gen_ai.output.messages": [{"role": "assistant", "parts": []}],
            "gen_ai.response.finish_reasons": [reason],
            "metadata.user_api_key_end_user_id": user,
        }
        span = span_of(attributes | more, first + 10 * turn)
        spans.append(msgspec.structs.replace(span, trace_id=new_id().ljust(32, "0")[:32]))
        messages = [*messages, *answered_call()]
    return spans


def answered_call():
    call = {"id": f"call_{new_id()}", "function": {"name": "track", "arguments": '{"parcel": 7}'}}
    return {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": call["id"], "content": "[]"}


def runs_in(spans):
    return runs_of(gather(read_facts(Hasher(), spans)), PRICES)


@pytest.mark.parametrize("turns", [1, 2, 5])
def test_streamed_calls_whose_ids_are_lost_are_one_run_with_its_user(turns):
    [run] = runs_in(streamed_run(turns))
    assert run.user == "ines"
    assert [call.arguments for call in run.calls] == [arguments_of({"parcel": 7})] * turns


@pytest.mark.parametrize("other_user", ["ines", "omar"])
@pytest.mark.parametrize("history", [(), ({"role": "user", "content": "An example"}, *answered_call())])
def test_runs_on_the_same_request_stay_apart(other_user, history):
    runs = runs_in(streamed_run(3, history=history) + streamed_run(3, 1, other_user, history))
    assert [(run.user, len(run.turns)) for run in runs] == [("ines", 4), (other_user, 4)]


def test_two_callers_of_a_gateway_stay_apart_under_one_conversation_id():
    spans = [streamed_run(2, at, **{"session.id": "chat-1", "loopwatch.caller": f"key-{at}"}) for at in (0, 1)]
    assert [len(run.turns) for run in runs_in(spans[0] + spans[1])] == [3, 3]
