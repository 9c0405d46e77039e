"""A hand-written loop on LiteLLM. Nothing traces its tools."""

import asyncio
import json
from contextlib import nullcontext

import litellm
from opentelemetry import trace
from scenario import INSTRUCTIONS, MODEL, SCENARIO, STEP_LIMIT, TASK, lookup_orders

IS_ASYNC = "async" in SCENARIO
# LiteLLM runs its callbacks in the background, and a process that exits at once loses the last ones.
CALLBACK_SECONDS = 2
TOOL = {
    "name": "lookup_orders",
    "description": "Look up a customer's recent orders.",
    "parameters": {"type": "object", "properties": {"customer": {"type": "string"}, "limit": {"type": "integer"}}},
}


async def converse() -> object:
    messages = [{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": TASK}]
    for _ in range(STEP_LIMIT):
        request = {"model": MODEL, "messages": list(messages), "tools": [{"type": "function", "function": TOOL}]}
        response = await litellm.acompletion(**request) if IS_ASYNC else litellm.completion(**request)
        reply = response.choices[0].message
        if not reply.tool_calls:
            return reply.content
        messages.append(reply.model_dump(exclude_none=True))
        for call in reply.tool_calls:
            result = lookup_orders(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return None


async def run_agent() -> object:
    tracer = trace.get_tracer("example-app")
    with nullcontext() if "no_parent" in SCENARIO else tracer.start_as_current_span("handle_request"):
        answer = await converse()
    await asyncio.sleep(CALLBACK_SECONDS)
    return answer
