import asyncio
import gc
import json
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from loopwatch import ToolCallProcessor
from loopwatch.sdk import processor
from loopwatch_collector import internal_errors
from loopwatch_collector.identity.hashing import Hasher

HASH = "loopwatch.tool.args_hash"


class Agent:
    """This file also runs on the oldest supported SDK, with nothing else installed."""

    def __init__(self, exporting=True, **options):
        provider, self.exporter = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
        if exporting:
            provider.add_span_processor(SimpleSpanProcessor(self.exporter))
        provider.add_span_processor(ToolCallProcessor(**options))
        self.tracer = provider.get_tracer("test")

    def model(self, *calls):
        parts = [{"type": "tool_call", "id": call_id, "name": "get", "arguments": {"n": n}} for call_id, n in calls]
        output = {"gen_ai.output.messages": json.dumps([{"role": "assistant", "parts": parts}])} if calls else {}
        return self.tracer.start_span("chat", attributes={"gen_ai.operation.name": "chat"} | output)

    def tool(self, call_id):
        attributes = {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": "get",
            "gen_ai.tool.call.id": call_id,
        }
        return self.tracer.start_span("execute_tool get", attributes=attributes)

    def run(self):
        return self.tracer.start_as_current_span("run")


def hash_of(n, key=None):
    return Hasher(key).arguments({"n": n}, whole=True).hash


def random_id(n):
    return f"call_{Hasher().digest(str(n).encode())}"


def test_an_exporter_added_earlier_sees_the_hash_and_no_argument():
    agent = Agent()
    agent.model((random_id(1), "secret")).end()
    agent.tool(random_id(1)).end()
    exported = agent.exporter.get_finished_spans()[-1].attributes
    assert exported[HASH] == hash_of("secret")
    assert "secret" not in str(dict(exported))


def test_a_span_that_says_what_it_is_only_at_its_end_gets_the_hash_of_its_own_arguments():
    agent = Agent(hash_key="k")
    with agent.tracer.start_as_current_span("get") as span:
        span.set_attributes({"openinference.span.kind": "TOOL", "tool.name": "get", "input.value": '{"n": 1.0}'})
    assert agent.exporter.get_finished_spans()[0].attributes[HASH] == hash_of(1, "k")


@pytest.mark.parametrize("call_id", ["", "get", "call_0"])
def test_parallel_calls_without_usable_ids_link_in_order_and_end_in_any(call_id):
    agent = Agent()
    with agent.run():
        agent.model(*((call_id, n) for n in range(3))).end()
        tools = [agent.tool(call_id) for _ in range(3)]
        for span in reversed(tools):
            span.end()
    assert [span.attributes[HASH] for span in tools] == [hash_of(n) for n in range(3)]


def test_an_ambiguous_link_stays_unknown():
    agent = Agent()
    with agent.run():
        first, second = agent.model(("call_0", 1)), agent.model(("call_0", 2))
        first.end()
        second.end()
        assert HASH not in agent.tool("call_0").attributes


def test_an_old_request_does_not_stand_in_for_one_that_cannot_be_seen():
    agent = Agent()
    with agent.run():
        agent.model(("call_0", 1)).end()
        agent.tool("call_0").end()
        agent.model().end()
        assert HASH not in agent.tool("call_0").attributes


def test_threads_and_tasks_with_one_counted_id_keep_their_own_hashes():
    agent = Agent(exporting=False)

    async def task(n):
        with agent.run():
            agent.model(("call_0", n)).end()
            await asyncio.sleep(0)
            return agent.tool("call_0").attributes[HASH]

    async def tasks(first):
        return await asyncio.gather(*(task(n) for n in range(first, first + 100)))

    with ThreadPoolExecutor(8) as pool:
        hashes = [each for some in pool.map(lambda n: asyncio.run(tasks(n)), range(0, 800, 100)) for each in some]
    assert hashes == [hash_of(n) for n in range(800)]


@pytest.mark.slow
def test_memory_is_bounded_when_tools_never_run(monkeypatch):
    monkeypatch.setattr(processor, "MAX_REQUESTS", 100)
    agent, sizes = Agent(exporting=False), []
    tracemalloc.start()
    for _ in range(3):
        for n in range(500):
            agent.model((random_id(n), n)).end()
        gc.collect()
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert sizes[2] - sizes[1] < 16_000


def test_an_error_of_its_own_never_reaches_the_application(monkeypatch, caplog):
    monkeypatch.setattr(internal_errors, "raise_errors", False)
    monkeypatch.setattr(internal_errors, "_reported", set())
    monkeypatch.setattr(processor, "recognise", lambda attributes: 1 / 0)
    agent = Agent()
    for _ in range(3):
        agent.tool("call_0").end()
    assert len(agent.exporter.get_finished_spans()) == 3
    assert [record.message for record in caplog.records] == [
        "Loopwatch could not read a starting span",
        "Loopwatch could not read an ending span",
    ]
