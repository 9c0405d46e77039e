"""An Agno agent under OpenInference."""

from agno.agent import Agent
from agno.models.openai import OpenAIChat
from openinference.instrumentation.agno import AgnoInstrumentor
from plain_otlp import set_global_otlp_tracer_provider
from scenario import AGENT_NAME, INSTRUCTIONS, MODEL, MODEL_URL, TASK, lookup_orders, play


def set_up_telemetry() -> None:
    set_global_otlp_tracer_provider()
    AgnoInstrumentor().instrument()


async def run_agent() -> object:
    model = OpenAIChat(id=MODEL, base_url=MODEL_URL)
    agent = Agent(name=AGENT_NAME, model=model, instructions=INSTRUCTIONS, tools=[lookup_orders], telemetry=False)
    return agent.run(TASK).content


play(set_up_telemetry, run_agent)
