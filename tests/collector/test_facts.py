"""Walks the fields of the facts, so that a new one can't be dropped or left unsealed on its way."""

import msgspec
import pytest
from msgspec import inspect
from msgspec.structs import asdict, replace

from loopwatch_collector.extract.no_content import span_from_facts, without_content
from loopwatch_collector.extract.prompts import join_prompts
from loopwatch_collector.extract.span_facts import read_facts
from loopwatch_collector.identity.hashing import Hasher
from loopwatch_collector.identity.sealing import Seal
from loopwatch_collector.model.facts import ContentFacts, ModelCall, Prompt, SpanFacts, ToolCall
from loopwatch_collector.model.span import Span
from loopwatch_collector.runs.assembly import gather
from loopwatch_collector.runs.duplicate_spans import find_executions, find_turns

# Names, ids and counts, which tell nothing of what was said. A field that is worked out from the text of the
# conversation, such as a hash or a sketch, doesn't belong here: seal it in identity/sealing.py.
SAFE_UNSEALED = {
    "ContentFacts": {
        *("guarded_run", "obeyed", "caller"),
        "agent",
        "conversation",
        "user",
        "max_steps",
        "guard",
        "uninstrumented",
        "looks_like",
    },
    "ModelCall": {"model", "provider", "response_id", "tools_listed_twice", "tools_not_listed", "node", "earlier_call"},
    "Arguments": {"prose"},  # digests of parameters' names, as the keys of `fields` are
    "ToolCall": {"name", "call_id"},
    "Request": {"name", "call_id"},
    "Answer": {"call_id", "tool"},
    "Outcome": {"prevented", "kilobytes"},
    "Prefix": {"tools_size", "system_size"},
    "Prompt": {"size", "calls"},
    "UserText": {"sender", "nth"},
    "Speech": {"repeats"},
    "Usage": {
        *("input", "output", "cache_read", "cache_write", "cache_write_1h", "cache_audio_read", "cache_image_read"),
        *("input_audio", "input_image", "input_video", "output_audio", "output_image", "output_video"),
        *("web_searches", "storage_searches", "tier", "reasoning"),
    },
    "OpenCall": {"span_id", "kind", "name", "call_id", "running_ms", "quiet_ms", "state"},
    "Subject": {"attribute", "key", "name", "holder"},  # the key only beside a name
    "Dropped": {"spans", "content"},
}
PLAIN_HASH = Hasher().hash(b"secret")


def filled(kind):
    """A value of this type with nothing left at its default."""
    match kind:
        case type():
            return filled(inspect.type_info(kind))
        case inspect.StructType():
            return kind.cls(**{field.name: filled(field.type) for field in kind.fields})
        case inspect.UnionType():
            return filled(kind.types[0])
        case inspect.VarTupleType():
            return (filled(kind.item_type),)
        case inspect.DictType():
            return {filled(kind.key_type): filled(kind.value_type)}
        case inspect.BytesType():
            return b"mark"
    simple = {inspect.StrType: PLAIN_HASH, inspect.IntType: 7, inspect.FloatType: 7.0, inspect.BoolType: True}
    return simple[type(kind)]


def leaves(fact):
    for name, value in asdict(fact).items():
        inner = value[0] if isinstance(value, tuple) else value
        yield from leaves(inner) if isinstance(inner, msgspec.Struct) else [(type(fact).__name__, name, value)]


def test_sealing_changes_every_field_that_is_not_listed_as_safe():
    plain = filled(ContentFacts)
    for (owner, name, before), (_, _, after) in zip(leaves(plain), leaves(Seal("key").facts(plain)), strict=True):
        is_safe = before is True or name in SAFE_UNSEALED.get(owner, ())
        assert after or (owner, name) == ("Prefix", "lines"), f"{owner}.{name} was dropped"
        assert (before == after) == is_safe, f"{owner}.{name}"


def test_every_fact_survives_a_span_without_content():
    facts = filled(ContentFacts)
    [read] = read_facts(Hasher(), [without_content(Span("1" * 32, "1" * 16), facts)])
    assert {name: getattr(read, name) for name in asdict(facts)} == asdict(facts)


def test_every_fact_survives_the_expiry_of_its_content():
    facts = filled(SpanFacts)
    assert read_facts(Hasher(), [span_from_facts(facts)]) == [replace(facts, received=0.0, imported=False)]


@pytest.mark.parametrize("known_to", ["outer", "inner"])
def test_what_only_one_of_two_duplicate_spans_knows_is_kept(known_to):
    def nested(field, whole, blank):
        outer, inner = (whole, blank) if known_to == "outer" else (blank, whole)
        return gather(
            [
                SpanFacts(trace_id="t", span_id="outer", start=1, end=4, **{field: outer}),
                SpanFacts(trace_id="t", span_id="inner", parent_id="outer", start=2, end=3, **{field: inner}),
            ]
        )

    model, tool = filled(ModelCall), filled(ToolCall)
    assert [turn.model for turn in find_turns(nested("model", model, ModelCall()))] == [model]
    assert [each.tool for each in find_executions(nested("tool", tool, ToolCall(tool.name)))] == [tool]


def test_all_that_a_log_record_tells_of_a_model_call_reaches_its_span():
    model = filled(ModelCall)
    log = SpanFacts(trace_id="t", span_id="log", parent_id="chat", is_log=True, model=model)
    [trace] = gather([SpanFacts(trace_id="t", span_id="chat", model=ModelCall()), log])
    assert trace.spans["chat"].model == model


def test_every_field_of_a_prompt_survives_the_joining_of_log_records():
    prompt = filled(Prompt)
    joined = join_prompts([Prompt(), prompt, Prompt()])
    assert replace(joined, users=prompt.users) == prompt
    assert joined.users == (replace(prompt.users[0], nth=1, unanswered=False),)
