"""AutoGen with one line: a run is one trace, and its content goes to Loopwatch alone."""

import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from loopwatch.sdk.content_attributes import MAX_PROMPT_LENGTH, model_attributes
from loopwatch_collector.extract.calls import MessageCall, MessageResult
from loopwatch_collector.extract.dialects.dialect import ModelContent, ToolContent
from loopwatch_collector.extract.messages import Message
from loopwatch_collector.extract.span_facts import content_of
from loopwatch_collector.model.span import Span
from loopwatch_collector.otlp.from_protobuf import read_traces
from tests.support.receivers import Receiver
from tests.support.servers import eventually, python
from tests.support.story import fired

TEAM = "run RoundRobinGroupChat"
RUNS = {  # the root of each trace, and its model calls
    "swarm": (["run Swarm"], [2]),
    "selector": (["run SelectorGroupChat"], [4]),
    "nested": ([TEAM], [3]),
    "side_by_side": ([TEAM, TEAM], [2, 2]),
    "shared_runtime": ([TEAM, TEAM], [2, 2]),
    "run_twice": ([TEAM, TEAM], [2, 2]),
    "under_a_parent": (["request"], [2]),
    "streams_read_in_turn": ([TEAM, TEAM], [2, 2]),
    "stream_closed_early": ([TEAM, TEAM], [2, 2]),
    "stream_abandoned": (["invoke_agent support"], [1]),
    "bare_on_messages": (["invoke_agent support"], [2]),
    "custom_agent": (["invoke_agent own"], [2]),
    "failing_agent": (["invoke_agent own"], [2]),
    "one_call": (["invoke_agent support"], [1]),
}


def run(set_up, *ways, address="LOOPWATCH_ENDPOINT", **variables):
    """What the other exporter saw, the log, and the requests to Loopwatch."""
    with Receiver() as receiver:
        done = python("-m", "tests.support.autogen_teams", set_up, *ways, **{address: receiver.address}, **variables)
    return json.loads(done.stdout), done.stderr, [request.body for request in receiver.requests]


@pytest.fixture(scope="module")
def runs():
    elsewhere, log, bodies = run("own-exporter", *RUNS)
    assert log == ""
    return elsewhere, [span for body in bodies for span in read_traces(body).spans]


@pytest.mark.parametrize("way", RUNS)
def test_a_run_is_one_trace_and_only_loopwatch_gets_its_content(runs, way):
    elsewhere, spans = runs[0][way], [span for span in runs[1] if span.trace_id in runs[0][way]["traces"]]
    calls = [(span.trace_id, content) for span in spans if isinstance(content := content_of(span), ModelContent)]
    assert (elsewhere["roots"], list(Counter(trace_id for trace_id, _ in calls).values())) == RUNS[way]
    assert all(content.input and content.output for _, content in calls)
    assert not elsewhere["has_content"]
    assert any(span.attributes.get("error.type") == "LookupError" for span in spans) == (way == "failing_agent")


def test_a_result_that_no_prompt_shows_can_be_read(runs):
    elsewhere, spans = runs
    contents = [content_of(span) for span in spans if span.trace_id in elsewhere["one_call"]["traces"]]
    [tool] = [each for each in contents if isinstance(each, ToolContent)]
    assert json.loads(tool.arguments) == {"customer": "ada@example.com", "limit": 3}
    assert tool.result == "no confidential orders for ada@example.com"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("set_up", "options", "advice"),
    [
        ("plain", {"address": "OTEL_EXPORTER_OTLP_ENDPOINT"}, ["set LOOPWATCH_ENDPOINT"]),
        ("own-filter", {}, ["Turn on an instrumentor yourself"]),
        ("plain", {"LOOPWATCH_CONTENT": "false"}, []),
    ],
)
def test_where_content_may_not_go_only_facts_leave(set_up, options, advice):
    _, log, bodies = run(set_up, "bare_on_messages", **options)
    sent = b"".join(bodies)
    assert sent.count(b"model call gpt-4o-mini") == 2
    assert b"confidential" not in sent and b"@example" not in sent
    assert all(each in line for each, line in zip(advice, log.splitlines(), strict=True))


@pytest.mark.slow
def test_content_that_waits_stays_within_the_bound_and_the_loop_is_still_seen(receiver, model):
    script = """if True:
        import asyncio, sys, loopwatch
        from tests.support.agents import Shop, autogen
        provider = loopwatch.instrument()
        asyncio.run(autogen(sys.argv[1], Shop()))
        provider.force_flush()
    """
    receiver.gate.clear()
    variables = {"LOOPWATCH_ENDPOINT": receiver.address, "LOOPWATCH_BUFFER_MB": 0.2}
    with ThreadPoolExecutor() as pool:
        agent = pool.submit(python, "-c", script, url := model.url("long_loop"), **variables)
        eventually(lambda: agent.done() or model.calls_served(url) == 41)
        receiver.gate.set()
        agent.result()
    spans = [span for request in receiver.requests for span in read_traces(request.body).spans]
    prompts = ["gen_ai.input.messages" in span.attributes for span in spans if span.name.startswith("model call")]
    assert len(prompts) == 41 and 0 < sum(prompts) < 41
    assert fired(spans) == [("tool_loop", "no_progress", 40)]


def read_back(messages):
    return content_of(Span("", "", attributes=model_attributes(ModelContent(input=messages)))).input


texts, names = st.text(max_size=20), st.text("ab_", min_size=1, max_size=5)
messages = st.one_of(
    st.builds(Message, st.sampled_from(["system", "user"]), names, texts),
    st.builds(
        Message,
        st.just("assistant"),
        names,
        texts,
        st.tuples(st.builds(MessageCall, names, names, texts, st.just(True))),
    ),
    st.builds(lambda call_id, text: Message("tool", results=(MessageResult(call_id, text),)), names, texts),
)


@pytest.mark.slow
@given(st.lists(messages, min_size=1, max_size=5))
def test_the_server_reads_a_prompt_as_it_was(prompt):
    assert read_back(prompt) == prompt


def test_a_huge_prompt_is_cut_and_keeps_every_message():
    prompt = [Message("user", text=f"{index} " + "x" * 500_000) for index in range(40)]
    assert len(model_attributes(ModelContent(input=prompt))["gen_ai.input.messages"]) <= MAX_PROMPT_LENGTH
    assert [each.text.split()[0] for each in read_back(prompt)] == [str(index) for index in range(40)]
    assert read_back(prompt[:1])[0].text.endswith("x… [400,002 more characters]")
