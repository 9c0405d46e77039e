"""A long prompt leaves the agent once for each model call, and Loopwatch reads from it what it did from every copy."""

import dataclasses
import json

import pytest
from langchain_core.messages import HumanMessage
from msgspec.structs import replace
from pydantic import BaseModel, Field

from loopwatch.sdk.integrations.repeated_prompts import drop_raw_request, without_histories
from loopwatch_collector.extract.span_facts import content_facts_of, content_of
from loopwatch_collector.identity.hashing import Hasher
from loopwatch_collector.otlp.files import read_file
from tests.support.applications import Outcome
from tests.support.receivers import Receiver
from tests.support.servers import ROOT

FRAMEWORKS = ["openai_by_hand", "langgraph", "openai_agents", "pydantic_ai", "autogen"]
TASK = "Find my größe order. " * 2000


@pytest.fixture(scope="module")
def long_prompts(model):
    script = f"""
    loopwatch.instrument()
    import agents as sdk
    sdk.set_trace_processors([])
    agents.TASK = {TASK!r}
    from openinference.instrumentation.openai import _request
    parse, parsed = _request._parse_request_args, []
    _request._parse_request_args = lambda args: parsed.append(1) or parse(args)
    for framework in {FRAMEWORKS}:
        run(framework)
    assert len(parsed) == 6, "the client's instrumentor read a request that a framework traces"

    from openinference.instrumentation.langchain import LangChainInstrumentor
    LangChainInstrumentor().instrument()
    run("langgraph", "own")
    """
    with Receiver() as receiver:
        return Outcome(script, model, receiver)


def copies_in(attributes):
    return json.dumps(attributes).count("order. Find my") // (TASK.count("order") - 1)


@pytest.mark.slow
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_each_model_span_has_its_prompt_once_and_the_loop_is_found(long_prompts, framework):
    assert (long_prompts.judged(framework), long_prompts.log) == ((6, [("tool_loop", "no_progress")]), [])
    calls = [(span, content_of(span)) for span in long_prompts.spans[framework]]
    prompts = [(span, content.input) for span, content in calls if getattr(content, "input", None)]
    assert [copies_in(span.attributes) for span, _ in prompts] == [1] * 6
    assert all(TASK in [message.text for message in prompt] for _, prompt in prompts)
    assert not any("pydantic_ai.all_messages" in span.attributes for span, _ in calls)


@pytest.mark.slow
def test_a_nodes_span_leaves_the_history_out_unless_the_application_traces_it(long_prompts):
    def last_model_node(spans, name, attributes):
        return [attributes(span) for span in spans if name(span) == "model"][-1]

    ours = last_model_node(long_prompts.spans["langgraph"], lambda span: span.name, lambda span: span.attributes)
    state = json.loads(ours["input.value"])
    assert (copies_in(ours), len(state["messages"]), state["messages_left_out"]) == (0, 1, 10)
    own = last_model_node(long_prompts.own["own langgraph"], lambda span: span["name"], lambda span: span["attributes"])
    assert len(json.loads(own["input.value"])["messages"]) == 11


def test_every_recorded_span_has_the_same_facts_without_its_raw_request(monkeypatch):
    monkeypatch.setattr("loopwatch.sdk.integrations.repeated_prompts.MAX_REPEATED_REQUEST_LENGTH", 0)
    files = [path for path in (ROOT / "tests/data").rglob("*.json") if '"input.value"' in path.read_text()]
    shortened = 0
    for span in (span for path in files for span in read_file(path) if not span.dropped_attributes):
        drop_raw_request(attributes := dict(span.attributes))
        if attributes != span.attributes:
            shortened += 1
            assert content_facts_of(Hasher(), replace(span, attributes=attributes)) == content_facts_of(Hasher(), span)
    assert shortened > 100


def test_histories_are_cut_in_any_kind_of_state_and_nothing_else_is():
    class State(BaseModel):
        messages: list
        api_key: str = Field("secret", exclude=True)

    @dataclasses.dataclass
    class Update:
        update: dict

    history, short = [HumanMessage(str(n)) for n in range(5)], {"messages": [("user", "Hi")], "rows": [{"a": 1}] * 9}
    cut = {"messages": history[-1:], "messages_left_out": 4}
    assert without_histories(short) is short
    assert without_histories({"input": State(messages=history), "step": 3}) == {"input": cut, "step": 3}
    assert without_histories({"output": [Update({"messages": history})]}) == {"output": [{"update": cut}]}
    assert len(history) == 5
