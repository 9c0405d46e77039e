"""AutoGen with only the README's line and no parent span. A second exporter stands for another backend.

As a program: python -m tests.support.autogen_teams SET_UP SCENARIO ...
Each scenario names a function below. It prints what that exporter got from each.
"""

import asyncio
import inspect
import json
import logging
import os
import sys
import threading
import time
from contextlib import suppress
from http.server import ThreadingHTTPServer

from autogen_agentchat.agents import AssistantAgent, BaseChatAgent
from autogen_agentchat.base import Response
from autogen_agentchat.messages import TextMessage
from autogen_agentchat.teams import RoundRobinGroupChat, SelectorGroupChat, Swarm
from autogen_core import CancellationToken, SingleThreadedAgentRuntime
from autogen_core.models import UserMessage
from autogen_ext.models.openai import OpenAIChatCompletionClient
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import loopwatch
from loopwatch.demo.local_server import json_server
from loopwatch_collector import internal_errors
from tests.support import scripted_model
from tests.support.agents import TASK, Shop, autogen_agent
from tests.support.story import new_id

RESPONSE_DELAY = 0.02  # seconds before the model's first byte
ASKED = [TextMessage(content=TASK, source="user")]
addresses = {}


class SlowModel(scripted_model.Handler):
    def do_POST(self):
        time.sleep(RESPONSE_DELAY)
        super().do_POST()


def talk(path, request):
    """It never calls a tool, so no id joins its turns. Each costs $0.25."""
    said = f"bob has confidential news: {new_id()}"
    return {
        "id": f"chatcmpl-{new_id()}",
        "model": request["model"],
        "choices": [{"index": 0, "message": {"role": "assistant", "content": said}, "finish_reason": "stop"}],
        "usage": {"prompt_tokens": 100_000, "completion_tokens": 0},
    }


def talking_client():
    return OpenAIChatCompletionClient(model="gpt-4o-2024-08-06", base_url=addresses["talk"], api_key="unused")


def talkers(*names):
    client = talking_client()
    return [AssistantAgent(name, client) for name in names or ("ada", "bob")]


def shopper(scenario, **options):
    return autogen_agent(f"{addresses['shop']}/{new_id()}/{scenario}/v1", Shop(), **options)


async def looping_team(**options):
    await RoundRobinGroupChat([shopper("loop", max_tool_iterations=1, **options)], max_turns=6).run(task=TASK)


async def streaming_team():
    await looping_team(stream=True)


async def costly_team():
    await RoundRobinGroupChat(talkers(), max_turns=5).run(task=TASK)


async def swarm():
    await Swarm(talkers(), max_turns=2).run(task=TASK)


async def selector():
    await SelectorGroupChat(talkers(), talking_client(), max_turns=2, allow_repeated_speaker=True).run(task=TASK)


async def nested():
    inner = RoundRobinGroupChat(talkers(), name="inner", max_turns=2)
    await RoundRobinGroupChat([inner, *talkers("cy")], max_turns=2).run(task=TASK)


async def side_by_side(**options):
    await asyncio.gather(*(RoundRobinGroupChat(talkers(), max_turns=2, **options).run(task=TASK) for _ in range(2)))


async def shared_runtime():
    runtime = SingleThreadedAgentRuntime()
    runtime.start()
    await side_by_side(runtime=runtime)
    await runtime.stop_when_idle()


async def run_twice():
    team = RoundRobinGroupChat(talkers(), max_turns=2)
    for _ in range(2):
        await team.run(task=TASK)


async def under_a_parent():
    with trace.get_tracer("app").start_as_current_span("request"):
        await swarm()


async def streams_read_in_turn():
    streams = [RoundRobinGroupChat(talkers(), max_turns=2).run_stream(task=TASK) for _ in range(2)]
    assert inspect.isasyncgen(streams[0])
    for _ in range(5):
        await anext(streams[0], None)
        assert not trace.get_current_span().get_span_context().is_valid
        await asyncio.ensure_future(anext(streams[1], None))


async def stream_closed_early():
    team = RoundRobinGroupChat(talkers(), max_turns=2)
    await anext(stream := team.run_stream(task=TASK))
    await stream.aclose()
    await team.run(task=TASK)


async def stream_abandoned():
    async for _ in shopper("loop").on_messages_stream(ASKED, CancellationToken()):
        break


async def bare_on_messages():
    await shopper("parallel").on_messages(ASKED, CancellationToken())


def own_agent(fails):
    class Own(BaseChatAgent):
        produced_message_types = (TextMessage,)

        async def on_messages(self, messages, cancellation_token):
            for _ in range(2):
                await talking_client().create([UserMessage(content=TASK, source="user")])
            if fails:
                raise LookupError("no such thing")
            return Response(chat_message=TextMessage(content="Done.", source=self.name))

        async def on_reset(self, cancellation_token):
            pass

    return Own("own", "An agent that is defined after instrument().")


async def custom_agent():
    await own_agent(fails=False).on_messages(ASKED, CancellationToken())


async def failing_agent():
    with suppress(LookupError):
        await own_agent(fails=True).on_messages(ASKED, CancellationToken())
        raise AssertionError("the error was swallowed")


async def one_call():
    """AutoGen's default: no later prompt shows the result."""
    await shopper("loop", max_tool_iterations=1).run(task=TASK)


class Filter(SimpleSpanProcessor):
    def on_end(self, span):
        super().on_end(span)


def has_new_content(span):
    shown = json.loads(span.to_json())
    if span.name.startswith("autogen "):
        shown["attributes"].pop("message", None)  # AutoGen's runtime puts a team's messages there itself
    return any(text in json.dumps(shown) for text in ("confidential", "@example"))


def main(set_up, *scenarios):
    internal_errors.raise_errors = True
    logging.basicConfig(level=logging.WARNING)
    provider = loopwatch.instrument(service_name="teams")
    provider.add_span_processor(SimpleSpanProcessor(other := InMemorySpanExporter()))
    if processor := {"own-exporter": BatchSpanProcessor, "own-filter": Filter}.get(set_up):
        provider.add_span_processor(processor(OTLPSpanExporter(f"{os.environ['LOOPWATCH_ENDPOINT']}/v1/traces")))
    seen = {}
    with ThreadingHTTPServer(("127.0.0.1", 0), SlowModel) as shop, json_server(talk) as addresses["talk"]:
        threading.Thread(target=shop.serve_forever, daemon=True).start()
        addresses["shop"] = f"http://127.0.0.1:{shop.server_port}"
        for scenario in scenarios:
            other.clear()
            asyncio.run(globals()[scenario]())
            # AutoGen traces each constructor too, which is no part of a run.
            spans = [span for span in other.get_finished_spans() if not span.name.startswith("create_agent")]
            seen[scenario] = {
                "traces": sorted({f"{span.context.trace_id:032x}" for span in spans}),
                "roots": [span.name for span in spans if not span.parent],
                "has_content": any(map(has_new_content, spans)),
            }
    print(json.dumps(seen))


if __name__ == "__main__":
    main(*sys.argv[1:])
