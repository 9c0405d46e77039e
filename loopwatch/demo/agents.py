"""The demo's AutoGen agent and its tools."""

import asyncio
from typing import Any

from autogen_agentchat.agents import AssistantAgent
from autogen_ext.models.openai import OpenAIChatCompletionClient
from opentelemetry import trace

from loopwatch.autogen import guarded
from loopwatch.demo.scripted_model import SCENARIOS

TOOL_TIME = 0.06  # seconds


async def lookup_orders(customer: str) -> str:
    """List a customer's orders."""
    await asyncio.sleep(TOOL_TIME)
    return '[{"order": "A-1042", "total": 49}]' if customer.startswith("buyer") else "[]"


async def track_parcel(order: str) -> str:
    """Say where an order is."""
    await asyncio.sleep(TOOL_TIME)
    return f"{order} is out for delivery."


async def refund_order(order: str, amount: int) -> str:
    """Pay a customer back."""
    await asyncio.sleep(TOOL_TIME)
    return f"Refunded ${amount} for {order}."


async def read_policy(chapter: int) -> str:
    """Read a chapter of the shop's policies."""
    await asyncio.sleep(TOOL_TIME)
    return f"The full text of chapter {chapter}, some forty pages."


async def run_agent(model_url: str, name: str, with_guard: bool = False) -> str:
    scenario = SCENARIOS[name]
    client = OpenAIChatCompletionClient(model=scenario.model, base_url=f"{model_url}/{name}", api_key="unused")
    tools: list[Any] = [lookup_orders, track_parcel, refund_order, read_policy]
    parts: Any = guarded(client, tools) if with_guard else {"model_client": client, "tools": tools}
    about = {"user.id": f"user-{len(name)}", "gen_ai.conversation.id": f"chat-{name}{'-guarded' * with_guard}"}
    with trace.get_tracer("demo").start_as_current_span("handle request", attributes=about):
        agent = AssistantAgent(
            "support", system_message="You help a shop's customers.", max_tool_iterations=20, **parts
        )
        result = await agent.run(task=scenario.task)
    await client.close()
    return result.messages[-1].to_text()
