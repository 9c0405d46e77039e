"""A guarded Pydantic AI agent whose model asks for chapter after chapter, at a dollar a call.

Its arguments are the seconds that a model call takes, and for each request `tenant:calls`. It prints how each ended.
"""

import asyncio
import json
import secrets
import sys
import time

from openai import AsyncOpenAI
from opentelemetry import trace
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from pydantic_ai.usage import UsageLimits

import loopwatch
from loopwatch.demo.local_server import json_server
from loopwatch.pydantic_ai import GuardCapability

thinking, *requests = sys.argv[1:]
calls = []


def complete(path, request):
    tenant, wanted = request["messages"][0]["content"].split(":")
    turn = sum(message["role"] == "assistant" for message in request["messages"]) + 1
    calls.append(tenant)
    time.sleep(float(thinking))
    function = {"name": "read", "arguments": json.dumps({"chapter": turn})}
    ask = {"tool_calls": [{"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}]}
    message = {"role": "assistant"} | (ask if turn < int(wanted) else {"content": "Done."})
    return {
        "id": secrets.token_hex(12),
        "object": "chat.completion",
        "created": 1,
        "model": "dollar",
        "choices": [{"index": 0, "message": message, "finish_reason": "stop"}],
        "usage": {"prompt_tokens": 1000, "completion_tokens": 1, "total_tokens": 1001},
    }


def read(chapter: int) -> str:
    return " ".join(secrets.token_hex(4) for _ in range(20))


async def handle(agent, request):
    with trace.get_tracer("shop").start_as_current_span("request") as root:
        tenant = request.split(":")[0]
        root.set_attributes({"tenant.id": tenant, "card": f"4111-{tenant}"})
        before = len(calls)
        result = await agent.run(request, usage_limits=UsageLimits(request_limit=None))
        return result.output, len(calls) - before


async def main(url):
    model = OpenAIChatModel("dollar", provider=OpenAIProvider(openai_client=AsyncOpenAI(base_url=url, api_key="-")))
    agent = Agent(model, tools=[read], capabilities=[GuardCapability()])
    return [await handle(agent, request) for request in requests]


others = InMemorySpanExporter()
loopwatch.instrument("shop").add_span_processor(SimpleSpanProcessor(others))
with json_server(complete) as address:
    ends = asyncio.run(main(address))
seen = {key for span in others.get_finished_spans() for key in span.attributes}
print(json.dumps({"ends": ends, "seen_by_others": sorted(seen)}))
