"""A smolagents ToolCallingAgent under OpenInference."""

from openinference.instrumentation.smolagents import SmolagentsInstrumentor
from plain_otlp import set_global_otlp_tracer_provider
from scenario import AGENT_NAME, MODEL, STEP_LIMIT, TASK, lookup_orders, play
from smolagents import OpenAIModel, ToolCallingAgent, tool


def set_up_telemetry() -> None:
    set_global_otlp_tracer_provider()
    SmolagentsInstrumentor().instrument()


async def run_agent() -> object:
    model = OpenAIModel(model_id=MODEL)
    agent = ToolCallingAgent(name=AGENT_NAME, model=model, tools=[tool(lookup_orders)], max_steps=STEP_LIMIT)
    return agent.run(TASK)


play(set_up_telemetry, run_agent)
