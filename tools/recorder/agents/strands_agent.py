"""Strands Agents with its built-in tracing."""

from scenario import AGENT_NAME, INSTRUCTIONS, MODEL, STEP_LIMIT, TASK, lookup_orders, play
from strands import Agent, tool
from strands.models.openai import OpenAIModel
from strands.telemetry import StrandsTelemetry


def set_up_telemetry() -> None:
    StrandsTelemetry().setup_otlp_exporter()


async def run_agent() -> object:
    model = OpenAIModel(model_id=MODEL)
    agent = Agent(name=AGENT_NAME, model=model, system_prompt=INSTRUCTIONS, tools=[tool(lookup_orders)])
    result = await agent.invoke_async(TASK, limits={"turns": STEP_LIMIT})
    return result.stop_reason


play(set_up_telemetry, run_agent)
