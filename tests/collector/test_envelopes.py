"""A wrapped value has the hash of the bare one."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from loopwatch_collector.extract.python_repr import parse_repr
from loopwatch_collector.identity.jsontext import NOT_JSON
from tests.support.assembling import run_of
from tests.support.one_span import arguments_of, facts_of
from tests.support.recordings import load
from tests.support.story import report

ARGUMENTS = {"customer": "ada"}
FIELDS = {"content": "two orders", "tool_call_id": "call_1", "id": "fresh"}
MESSAGE = {"lc": 1, "type": "constructor", "id": ["langchain", "ToolMessage"], "kwargs": FIELDS}
CALLBACK = {"input_str": str(ARGUMENTS), "tags": ["seq:step:1"], "metadata": {"langgraph_step": 2}, "kwargs": {}}
DIALECTS = {
    "openinference": ({"openinference.span.kind": "TOOL"}, "input.value", "output.value"),
    "genai": ({"gen_ai.tool.name": "lookup"}, "gen_ai.tool.call.arguments", "gen_ai.tool.call.result"),
    "traceloop": ({"traceloop.span.kind": "tool"}, "traceloop.entity.input", "traceloop.entity.output"),
}


def tool(dialect, arguments=None, result=None):
    attributes, arguments_key, result_key = DIALECTS[dialect]
    return facts_of(attributes | {arguments_key: arguments, result_key: result}).tool


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize(
    "wrapped",
    [
        CALLBACK | {"inputs": ARGUMENTS},
        CALLBACK | {"inputs": None},
        {"kwargs": ARGUMENTS},
        {"kwargs": ARGUMENTS | {"ctx": "<workflows.context.Context object at 0x7f01>"}},
        {"args": [], "kwargs": ARGUMENTS, "sanitize_inputs_outputs": False},
        {"args": [ARGUMENTS], "kwargs": {}},
        {"type": "tool_call", "name": "lookup", "id": "call_1", "args": ARGUMENTS},
    ],
)
def test_arguments_are_unwrapped(dialect, wrapped):
    assert tool(dialect, wrapped).arguments == arguments_of(ARGUMENTS)


@pytest.mark.parametrize(
    "wrapped",
    [
        MESSAGE,
        {"type": "tool", "data": FIELDS},
        {"output": MESSAGE},
        {"output": MESSAGE, "kwargs": {"tags": ["seq:step:3"]}},
        {"output": "two orders", "kwargs": {"tags": ["seq:step:3"]}},
        {"output": {"update": {"messages": [MESSAGE]}, "goto": []}, "kwargs": {}},
        {"blocks": [{"text": "two orders"}], "tool_name": "lookup", "raw_input": {}, "raw_output": 2},
    ],
)
def test_a_result_is_unwrapped(wrapped):
    assert tool("openinference", result=wrapped).outcome == tool("genai", result="two orders").outcome


def test_an_envelope_can_say_that_the_call_failed():
    message = {"output": {"kwargs": FIELDS | {"status": "error"}}}
    llamaindex = {"content": "No", "tool_name": "lookup", "raw_input": {}, "raw_output": "No", "is_error": True}
    assert [tool("genai", result=each).outcome.failed for each in (message, llamaindex)] == [True, True]


@pytest.mark.parametrize("own", [{"args": ["ls"]}, {"function": "plot", "kwargs": {"x": 1}}, {"kwargs": "x=1"}])
def test_a_tools_own_arguments_are_not_taken_for_an_envelope(own):
    assert tool("genai", own).arguments == arguments_of(own)


@pytest.mark.parametrize(("name", "calls"), [("traceloop-langgraph", 8), ("langchain-js", 6)])
def test_a_loop_of_wrapped_calls_alerts(name, calls):
    spans = load(f"field/{name}")
    run = run_of(spans)
    assert [(call.args_hash, call.outcome) for call in run.calls] == [
        (run.calls[0].args_hash, run.calls[0].outcome)
    ] * calls
    assert [alert.rule for alert in report(spans).alerts] == ["tool_loop"]


@given(
    st.recursive(
        st.none() | st.booleans() | st.integers(-(10**9), 10**9) | st.text(),
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
        max_leaves=8,
    )
)
def test_a_repr_is_read_back(value):
    assert parse_repr(repr(value)) == value


def test_a_dataclass_is_read_as_a_dict():
    text = "Reply(\n parts=(Part(text='a=(', done=True),),\n rest=(), data=<dict: 10 keys>,\n)"
    assert parse_repr(text) == {"parts": [{"text": "a=(", "done": True}], "rest": [], "data": None}


@pytest.mark.parametrize("text", ["{'a': 'cut", "set([1])", "1)", r"'\x'", r"'\d'"])
def test_any_other_repr_is_not_json(text):
    assert parse_repr(text) is NOT_JSON
