"""Microsoft Agent Framework with its built-in tracing."""

from agent_framework import Agent
from agent_framework.observability import configure_otel_providers
from agent_framework.openai import OpenAIChatCompletionClient
from scenario import AGENT_NAME, INSTRUCTIONS, MODEL, STEP_LIMIT, TASK, lookup_orders, play


def set_up_telemetry() -> None:
    configure_otel_providers()


async def run_agent() -> object:
    client = OpenAIChatCompletionClient(model=MODEL)
    client.function_invocation_configuration["max_iterations"] = STEP_LIMIT
    agent = Agent(client=client, name=AGENT_NAME, instructions=INSTRUCTIONS, tools=[lookup_orders])
    response = await agent.run(TASK)
    return response.text


play(set_up_telemetry, run_agent)
