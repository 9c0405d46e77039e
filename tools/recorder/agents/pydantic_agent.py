"""Pydantic AI with its built-in tracing."""

from plain_otlp import set_global_otlp_tracer_provider
from pydantic_ai import Agent, UsageLimits
from scenario import AGENT_NAME, INSTRUCTIONS, MODEL, STEP_LIMIT, TASK, lookup_orders, play


def set_up_telemetry() -> None:
    set_global_otlp_tracer_provider()
    Agent.instrument_all()


async def run_agent() -> object:
    agent = Agent(f"openai-chat:{MODEL}", name=AGENT_NAME, instructions=INSTRUCTIONS, tools=[lookup_orders])
    result = await agent.run(TASK, usage_limits=UsageLimits(request_limit=STEP_LIMIT))
    return result.output


play(set_up_telemetry, run_agent)
