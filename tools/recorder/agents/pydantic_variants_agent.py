"""Pydantic AI, streamed or not, with tool errors that are retried or end the run."""

from functools import wraps

from installed_instrumentors import turn_on_installed_instrumentors
from pydantic_ai import Agent, ModelRetry
from scenario import AGENT_NAME, INSTRUCTIONS, MODEL, SCENARIO, STEP_LIMIT, TASK, TOOLS, lookup_orders, play


def set_up_telemetry() -> None:
    turn_on_installed_instrumentors()
    Agent.instrument_all()


@wraps(lookup_orders)
def lookup_orders_or_retry(customer: str, limit: int) -> str:
    try:
        return lookup_orders(customer, limit)
    except RuntimeError as error:
        raise ModelRetry(str(error)) from error


async def run_agent() -> object:
    tools = [lookup_orders_or_retry] if SCENARIO == "error_loop" else TOOLS
    agent = Agent(f"openai-chat:{MODEL}", name=AGENT_NAME, instructions=INSTRUCTIONS, tools=tools, retries=STEP_LIMIT)
    if "stream" in SCENARIO:
        async with agent.run_stream(TASK) as stream:
            return await stream.get_output()
    return (await agent.run(TASK)).output


play(set_up_telemetry, run_agent)
