"""Five times the calls take five times the work. Work is counted, as lines run or bytes allocated, and not timed."""

import itertools
import json
import sys
import tracemalloc

import pytest
from msgspec.structs import replace

from loopwatch_collector.extract.messages import read_messages
from loopwatch_collector.extract.prompts import join_prompts
from loopwatch_collector.model.facts import Answer, Prompt, UserText
from tests.support.assembling import run_of
from tests.support.story import Story, new_id

IDS = {
    "counted": lambda number: f"call_{number}",
    "empty": lambda number: "",
    "random": lambda number: f"call_{new_id()}",
    "one random id": lambda number: "call_Jq3fX9aK2mB7cD4eF6gH8iLn",
}


def run_traced(function, given, on_line):
    def trace(frame, event, argument):
        on_line()
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        function(given)
    finally:
        sys.settrace(before)


def lines_run(function, given):
    lines = itertools.count()
    run_traced(function, given, lines.__next__)
    return next(lines)


def bytes_allocated(function, given):
    """Shows the copying that one line does, as in `calls += (call,)`."""
    allocated = held = 0

    def count():
        nonlocal allocated, held
        now, peak = tracemalloc.get_traced_memory()
        allocated, held = allocated + peak - held, now
        tracemalloc.reset_peak()

    tracemalloc.start()
    try:
        run_traced(function, given, count)
    finally:
        tracemalloc.stop()
    return allocated


def assert_linear(function, make, size=50, work=lines_run):
    function(make(2))  # loads the prices
    assert work(function, make(5 * size)) < 6 * work(function, make(size))


@pytest.mark.parametrize("ids", IDS)
@pytest.mark.parametrize("own_arguments", [False, True])
def test_a_wide_response_whose_calls_each_run_twice(ids, own_arguments):
    def make(size):
        calls = [{"type": "tool_call", "id": IDS[ids](n), "name": "search", "arguments": {"q": n}} for n in range(size)]
        story = Story().think(*calls)
        for call in reversed(calls):
            story.tool, story.call_id = call["name"], call["id"]
            arguments = {"gen_ai.tool.call.arguments": json.dumps(call["arguments"])} if own_arguments else {}
            story.execute(**arguments).execute(**arguments).tell("x")
        return story.answer().finish().spans

    assert_linear(run_of, make)


@pytest.mark.parametrize("ids", IDS)
def test_a_long_run(ids):
    def make(size):
        story = Story(history=2)
        for number in range(size):
            story.call("search", {"q": number}, call_id=IDS[ids](number))
        return story.finish().spans

    assert_linear(run_of, make, 25)


def test_many_spans_of_one_execution():
    span = Story().call().spans[1]
    assert_linear(run_of, lambda size: [replace(span, span_id=new_id(16), scope=str(n)) for n in range(size)], 100)


@pytest.mark.parametrize("kind", ["tool_call", "tool_result"])
def test_a_message_of_many_parts_and_a_turn_of_many_items(kind):
    assert_linear(
        read_messages, lambda size: [{"role": "assistant", "parts": [{"type": kind}] * size}], 100, bytes_allocated
    )
    assert_linear(read_messages, lambda size: [{"type": kind}] * size, 100, bytes_allocated)


def test_a_prompt_of_many_log_records():
    def make(size):
        return [Prompt(1, 0, (UserText("v1:0", str(number)),), (Answer(str(number)),)) for number in range(size)]

    assert_linear(join_prompts, make, 100)
