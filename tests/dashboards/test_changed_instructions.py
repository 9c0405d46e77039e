"""The diff and the Input show a system prompt and tools that a span holds apart from its messages."""

import json

import pytest
from msgspec.structs import replace

from loopwatch_collector.extract.messages import Message
from loopwatch_collector.extract.tool_definitions import read_definitions
from loopwatch_collector.runs.content import RunContent
from loopwatch_dashboards.queries.trace.calls import model_details
from loopwatch_dashboards.queries.trace.prompt_diff import prompt_diff
from tests.dashboards.test_circles import read
from tests.support.assembling import run_of
from tests.support.recordings import load
from tests.support.story import Story

SYSTEM, TOOLS = "gen_ai.system_instructions", "gen_ai.tool.definitions"


def second_call(spans):
    run = run_of(spans)
    return model_details(run, run.turns[1], RunContent(run, lambda *_: spans))


def edits(changes):
    return [(c.change, c.message.role, c.message.name) for c in changes if c.change != "same"]


@pytest.mark.parametrize(
    "stack", ["pydantic-ai", "google-adk", "google-adk-events", "vercel-ai", "langchain-traceloop"]
)
def test_a_changed_system_prompt_and_a_new_tool_are_in_the_diff_and_the_input(stack):
    spans = load(f"recorded/{stack}/loop") or load(f"recordings/{stack}/loop")
    assert {role for _, role, _ in edits(second_call(spans).changes)} == {"assistant", "tool"}

    run = run_of(spans)
    changed = {facts.span_id for facts in (run.turns[1].span, *run.turns[1].duplicate_spans)}

    def edited(span):
        if TOOLS not in span.attributes or (span.parent_id if span.is_log else span.span_id) not in changed:
            return span
        tools = span.attributes[TOOLS]
        tools = [*(json.loads(tools) if isinstance(tools, str) else tools), {"name": "refund"}]
        return replace(span, attributes=span.attributes | {SYSTEM: "Never give up.", TOOLS: json.dumps(tools)})

    model = second_call(list(map(edited, spans)))
    assert edits(model.changes)[:2] == [("added", "tool definition", "refund"), ("changed", "system", "")]
    assert ("added", "Never give up.") in model.changes[1].lines
    assert (model.input[0].role, model.input[0].text) == ("system", "Never give up.")
    assert {"lookup_orders", "refund"} <= {tool.name for tool in model.tools}


@pytest.mark.parametrize(
    ("after", "expected"),
    [
        ([{"function": {"name": "a"}}, {"name": "b", "cache_control": {}}], []),
        ([{"functionDeclarations": [{"name": "a"}]}], [("removed", "tool definition", "b")]),
        ([{"name": "a", "description": "New"}, {"name": "b"}], [("changed", "tool definition", "a")]),
        ([{"name": "b"}, {"name": "a"}], [("changed", "order of tools", "")]),
        (None, []),
    ],
)
def test_tools_are_compared_by_name_where_both_lists_are_known(after, expected):
    prompt, before = [Message("user", text="Hi")], read_definitions(['{"name": "a"}', '{"name": "b"}'])
    assert edits(prompt_diff(prompt, prompt, before, after and read_definitions([json.dumps(after)]))) == expected


def test_the_page_does_not_say_that_nothing_changed(start):
    story = Story().think(error="429").think(error="429").end()
    for span, day in zip(story.spans, ("Monday", "Friday"), strict=False):
        span.attributes.update({SYSTEM: f"It is {day}.", TOOLS: json.dumps([{"name": f"<{day}>"}])})
    page = read(start().send(story), f"/traces/{story.trace_id}/spans/{story.spans[1].span_id}")
    assert "Nothing changed" not in page and "- It is Monday. + It is Friday." in page
    assert "removed tool definition · <Monday>" in page and "Input 2 messages 1 tool <Friday>" in page
