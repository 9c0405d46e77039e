"""An AutoGen agent that loops, with the one line that Loopwatch needs. Start `loopwatch serve` first.

It runs on a scripted model, so it needs no API key.
"""

import asyncio

from autogen_agentchat.agents import AssistantAgent
from autogen_ext.models.openai import OpenAIChatCompletionClient

import loopwatch
from loopwatch.demo.scripted_model import LARGE, scripted_model

loopwatch.instrument(service_name="autogen-example")


def lookup_orders(customer: str) -> str:
    """List a customer's orders."""
    return "[]"


async def main(model_url: str) -> None:
    client = OpenAIChatCompletionClient(model=LARGE, base_url=f"{model_url}/loop", api_key="unused")
    agent = AssistantAgent("support", client, tools=[lookup_orders], max_tool_iterations=10)
    result = await agent.run(task="Find my last order.")
    print(result.messages[-1].to_text())
    await client.close()


with scripted_model() as url:
    asyncio.run(main(url))
