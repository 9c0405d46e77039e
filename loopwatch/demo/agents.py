"""The demo's AutoGen agent with its tools, and its team."""

import asyncio
from typing import Any

from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.conditions import MaxMessageTermination, TextMentionTermination
from autogen_agentchat.teams import RoundRobinGroupChat
from autogen_ext.models.openai import OpenAIChatCompletionClient
from opentelemetry import trace

from loopwatch.autogen import guarded
from loopwatch.demo.scripted_model import SCENARIOS

TOOL_SECONDS = 0.06
MAX_MESSAGES = 13


async def lookup_orders(customer: str) -> str:
    """List a customer's orders."""
    await asyncio.sleep(TOOL_SECONDS)
    return '[{"order": "A-1042", "total": 49}]' if customer.startswith("buyer") else "[]"


async def track_parcel(order: str) -> str:
    """Say where an order is."""
    await asyncio.sleep(TOOL_SECONDS)
    return f"{order} is out for delivery."


async def refund_order(order: str, amount: int) -> str:
    """Pay a customer back."""
    await asyncio.sleep(TOOL_SECONDS)
    return f"Refunded ${amount} for {order}."


async def read_policy(chapter: int) -> str:
    """Read a chapter of the shop's policies."""
    await asyncio.sleep(TOOL_SECONDS)
    return f"The full text of chapter {chapter}, some forty pages."


def _client(model_url: str, name: str) -> OpenAIChatCompletionClient:
    return OpenAIChatCompletionClient(model=SCENARIOS[name].model, base_url=f"{model_url}/{name}", api_key="unused")


async def run_team(model_url: str) -> str:
    """The team stops when it hears "APPROVE", but its reviewer never uses that exact word."""
    clients = {name: _client(model_url, name) for name in ("writer", "reviewer")}
    team = RoundRobinGroupChat(
        [AssistantAgent(name, client, system_message=f"You are the {name}.") for name, client in clients.items()],
        termination_condition=TextMentionTermination("APPROVE") | MaxMessageTermination(MAX_MESSAGES),
    )
    result = await team.run(task=SCENARIOS["writer"].task)
    for client in clients.values():
        await client.close()
    return result.messages[-1].to_text()


async def run_agent(model_url: str, name: str, with_guard: bool = False) -> str:
    scenario, client = SCENARIOS[name], _client(model_url, name)
    tools: list[Any] = [lookup_orders, track_parcel, refund_order, read_policy]
    parts: Any = guarded(client, tools) if with_guard else {"model_client": client, "tools": tools}
    attributes = {"user.id": f"user-{len(name)}", "gen_ai.conversation.id": f"chat-{name}{'-guarded' * with_guard}"}
    with trace.get_tracer("demo").start_as_current_span("handle request", attributes=attributes):
        agent = AssistantAgent(
            "support", system_message="You help a shop's customers.", max_tool_iterations=100, **parts
        )
        result = await agent.run(task=scenario.task)
    await client.close()
    return result.messages[-1].to_text()
