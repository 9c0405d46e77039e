"""What a span tells of a provider's cache: whether it was hit, and where the prompt stops matching."""

import json
from itertools import pairwise

import pytest
from msgspec.structs import replace

from loopwatch_collector.extract.outcomes import read_outcome
from loopwatch_collector.extract.replies import highest_usage, read_usage
from loopwatch_collector.extract.span_facts import content_facts_of, read_facts
from loopwatch_collector.identity.hashing import Hasher
from loopwatch_collector.identity.prefixes import first_change
from loopwatch_collector.identity.sealing import Seal
from loopwatch_collector.model.facts import Usage
from loopwatch_collector.runs.assembly import gather
from loopwatch_collector.runs.duplicate_spans import find_turns
from tests.support.one_span import facts_of, span_of
from tests.support.recordings import load

SYSTEM = "You sell lamps.\nBe brief.\nPromise no date."
TOOLS = [{"type": "function", "name": name, "parameters": {}} for name in ("find", "refund")]
HISTORY = [{"role": "user", "content": "Where is my lamp?"}, {"role": "assistant", "content": "Which one?"}]
CHAT = {"gen_ai.operation.name": "chat", "gen_ai.usage.input_tokens": 100}
MARKER = {"cache_control": {"type": "ephemeral"}}


def genai(system=SYSTEM, tools=TOOLS, history=HISTORY):
    instructions = {"gen_ai.system_instructions": [{"type": "text", "content": system}]}
    return CHAT | instructions | {"gen_ai.tool.definitions": tools, "gen_ai.input.messages": history}


def openinference(system=SYSTEM, tools=TOOLS, history=HISTORY):
    messages = [{"role": "developer", "content": system}, *history]
    flat = {f"llm.input_messages.{n}.message.{key}": each[key] for n, each in enumerate(messages) for key in each}
    flat |= {f"llm.tools.{n}.tool.json_schema": tool for n, tool in enumerate(tools)}
    return flat | {"openinference.span.kind": "LLM", "input.value": {"instructions": system, "input": history}}


def vercel(system=SYSTEM, tools=TOOLS, history=HISTORY):
    prompt = {"ai.prompt.messages": [{"role": "system", "content": system}, *history]}
    return prompt | {"ai.operationId": "ai.generateText.doGenerate", "ai.prompt.tools": tuple(map(json.dumps, tools))}


def litellm(system=SYSTEM, tools=TOOLS, history=HISTORY):
    fields = {"system": [{"type": "text", "text": system}], "tools": tools, "messages": history}
    return {f"llm.anthropic.{name}": repr(value) for name, value in fields.items()}


def prefix(attributes, **fields):
    return facts_of(attributes, **fields).model.prefix


@pytest.mark.parametrize("dialect", [genai, openinference, vercel, litellm])
@pytest.mark.parametrize(
    ("change", "place"),
    [
        ({"history": [*HISTORY, {"role": "user", "content": "The red one."}]}, ""),
        ({"tools": TOOLS[::-1], "system": "Other"}, "tools"),
        ({"system": f"It is 10:01. {SYSTEM}"}, "system 1"),
        ({"system": SYSTEM.replace("date", "time")}, "system 3"),
        ({"system": f"{SYSTEM}\nIt is 10:01."}, "system 4"),
        ({"history": [HISTORY[0], {"role": "assistant", "content": "(left out)"}]}, "message 2"),
    ],
)
def test_the_first_change_is_found_in_every_dialect(dialect, change, place):
    before = prefix(dialect())
    assert first_change(before, prefix(dialect(**change))) == place
    assert before.system_size == len(SYSTEM)
    assert before.tools_size == pytest.approx(len(json.dumps(TOOLS)), rel=0.15)


@pytest.mark.parametrize(
    "read",
    [
        lambda attributes: Seal("secret").facts(facts_of(attributes)).model.prefix,
        lambda attributes: content_facts_of(Hasher("secret"), span_of(attributes)).model.prefix,
    ],
)
def test_with_a_secret_only_the_part_is_named(read):
    plain, hidden = prefix(genai()), read(genai())
    assert (hidden.lines, len(hidden.parts)) == (b"", 8) and hidden.parts != plain.parts
    assert first_change(hidden, read(genai(system="Other"))) == "system"
    assert first_change(hidden, read(genai(tools=[]))) == first_change(hidden, plain) == ""


def test_a_cache_marker_that_moves_is_no_change():
    def history(marker, *more):
        image, text = {"type": "image", "source": {"data": "AAAA"}} | marker, {"type": "text", "text": "Sent"} | marker
        return [
            {"role": "user", "content": [image, *more]},
            {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "find", "input": {}} | marker]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": [text]} | marker]},
        ]

    marked = genai(tools=[TOOLS[0], TOOLS[1] | MARKER], history=history(MARKER, {"cachePoint": {"type": "default"}}))
    assert prefix(marked).parts == prefix(genai(history=history({}))).parts


@pytest.mark.parametrize("key", ["gen_ai.system_instructions", "gen_ai.tool.definitions", "gen_ai.input.messages"])
def test_a_part_that_is_cut_or_missing_is_no_change(key):
    whole = genai()
    for value in (json.dumps(whole[key])[:-9], None):
        assert first_change(prefix(whole), prefix(whole | {key: value})) == ""


def test_a_span_past_the_attribute_limit_is_compared_by_what_is_left():
    whole = prefix(openinference())
    raw = openinference(system="Other", history=[{"role": "user", "content": "As the raw request spells it"}])
    assert first_change(whole, prefix(raw, dropped_attributes=3)) == "system 1"
    raw["input.value"]["instructions"] = SYSTEM
    assert first_change(whole, prefix(raw, dropped_attributes=3)) == ""
    tail = {key: value for key, value in openinference(history=HISTORY * 2).items() if ".0." not in key}
    assert first_change(whole, prefix(tail | {"input.value": None}, dropped_attributes=3)) == ""


def test_a_history_that_the_provider_keeps_is_no_change():
    only_results = [{"type": "function_call_output", "call_id": "a", "output": "Sent"}]
    assert first_change(prefix(genai()), prefix(genai(history=only_results))) == ""


@pytest.mark.parametrize(
    "name",
    [
        *(f"recordings/{name}" for name in ("pydantic-ai", "langgraph-double", "autogen-otel-v2-events")),
        *(f"recorded/{name}" for name in ("google-adk-legacy", "google-adk-events", "crewai", "strands", "vercel-ai")),
    ],
)
def test_a_recorded_history_that_only_grows_shows_no_change(name):
    prefixes = [turn.model.prefix for turn in find_turns(gather(read_facts(Hasher(), load(f"{name}/healthy"))))]
    assert all(each.system_size for each in prefixes) and len(prefixes) > 3
    assert all(b.parts.startswith(a.parts) and b.parts != a.parts for a, b in pairwise(prefixes))


@pytest.mark.parametrize(
    ("usage", "is_zero"),
    [
        ({"prompt_tokens": 9, "prompt_tokens_details": {"cached_tokens": 0}}, True),
        ({"input_tokens": 9, "cache_read_input_tokens": 0}, True),
        ({"input_tokens": 9, "input_token_details": {"cache_read": 0}}, True),
        ({"promptTokenCount": 9, "totalTokenCount": 9}, True),
        ({"prompt_tokens": 9, "prompt_tokens_details": {"cached_tokens": None}}, False),
        ({"prompt_tokens": 9}, False),
    ],
)
def test_a_provider_that_says_nothing_of_its_cache_has_not_said_zero(usage, is_zero):
    assert read_usage(usage) == Usage(9, reports_no_hits=is_zero)


@pytest.mark.parametrize(
    ("scope", "attributes", "is_zero"),
    [
        ("any", {"gen_ai.usage.cache_read.input_tokens": 0}, True),
        ("any", {"gen_ai.provider.name": "anthropic"}, False),
        ("pydantic-ai", {"gen_ai.provider.name": "anthropic"}, True),
        ("pydantic-ai", {"gen_ai.provider.name": "openai", "server.address": "gateway.internal"}, False),
        ("pydantic-ai", {"gen_ai.provider.name": "openai", "gen_ai.usage.details.reasoning_tokens": 0}, True),
        ("opentelemetry.instrumentation.genai.openai", {"server.address": "api.openai.com"}, True),
    ],
)
def test_no_figure_is_zero_only_from_a_sender_that_drops_zeros(scope, attributes, is_zero):
    assert facts_of(CHAT | attributes, scope=scope).model.usage == Usage(100, reports_no_hits=is_zero)


def test_two_reports_of_a_call_keep_what_each_knows_and_stay_unpriced():
    unclear, detailed = Usage(100, 50, unclassified=True), Usage(100, 50, reasoning=20, reports_no_hits=True)
    assert highest_usage([unclear, detailed]) == replace(detailed, unclassified=True)
    assert highest_usage([detailed, Usage(100, 50, 80)]) == Usage(100, 50, 80, reasoning=20)


def test_a_result_has_its_size_in_kilobytes():
    results = ["Sent", "lamp " * 2000, {"rows": ["lamp"] * 1000}, "Error: " + "no " * 1000]
    assert [read_outcome(Hasher(), result).kilobytes for result in results] == [0, 10, 7, 3]
