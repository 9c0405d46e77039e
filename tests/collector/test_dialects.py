"""What holds for every dialect. test_recordings.py reads real spans of each."""

import pytest
from msgspec.structs import replace

from loopwatch_collector.extract.dialects import DIALECTS
from loopwatch_collector.extract.no_content import without_content
from loopwatch_collector.extract.span_facts import content_facts_of
from loopwatch_collector.identity.hashing import Hasher
from loopwatch_collector.model.facts import ContentFacts
from loopwatch_collector.model.span import Span
from loopwatch_collector.runs.blind_spot_records import STACKS
from loopwatch_collector.runs.blind_spots import PROBLEMS, blind_spots_of
from tests.support.assembling import run_of
from tests.support.story import Story

GENAI_AGENT = {"gen_ai.operation.name": "invoke_agent"}


def test_stacks_have_distinct_names_and_fix_only_known_blind_spots():
    assert len({stack.name for stack in STACKS}) == len(STACKS)
    assert {kind for stack in STACKS for kind in stack.fixes} <= PROBLEMS.keys()


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_span_without_content_keeps_what_its_dialect_lists_and_no_more(dialect):
    kept = dict.fromkeys(dialect.kept_without_content, "label")
    assert without_content(Span("t", "s", attributes=kept | {"other": "text"}), ContentFacts()).attributes == kept


@pytest.mark.parametrize(
    ("scope", "words"),
    [
        ("openinference.instrumentation.autogen", "OPENINFERENCE_HIDE_OUTPUTS"),
        ("ai", "recordInputs"),
        ("opentelemetry.instrumentation.openai.v1", "TRACELOOP_TRACE_CONTENT"),
        ("autogen-core", "AutoGen's own events"),
        ("openai", "gen_ai.tool.call.arguments"),
    ],
)
def test_a_blind_spot_gives_the_fix_of_its_stack(scope, words):
    tool_span = replace(Story().call().spans[1], scope=scope)
    fixes = {spot.kind: spot.fix for spot in blind_spots_of([run_of([tool_span])])}
    assert words in fixes["arguments_unseen"]


@pytest.mark.parametrize(
    ("attributes", "error", "fact", "value"),
    [
        (GENAI_AGENT, "Recursion limit of 25 reached", "step_limit", True),
        ({}, "The next request would exceed the request_limit of 5", "step_limit", True),
        (GENAI_AGENT, "Connection lost", "step_limit", False),
        (GENAI_AGENT | {"finish_reason": "limit_turns"}, "", "step_limit", True),
        (GENAI_AGENT | {"gen_ai.system": "autogen"}, "", "stops_silently", True),
        ({"ai.operationId": "ai.generateText", "ai.response.finishReason": "tool-calls"}, "", "stops_silently", True),
        ({"openinference.span.kind": "AGENT", "smolagents.max_steps": 6}, "", "max_steps", 6),
    ],
)
def test_signs_of_a_step_limit_count_in_any_dialect(attributes, error, fact, value):
    span = Span("t", "s", attributes=attributes, status=2 if error else 0, status_message=error)
    assert getattr(content_facts_of(Hasher(), span), fact) == value
