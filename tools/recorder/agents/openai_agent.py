"""The OpenAI Agents SDK under OpenInference."""

from agents import Agent, Runner, function_tool, set_trace_processors
from openinference.instrumentation.openai_agents import OpenAIAgentsInstrumentor
from plain_otlp import set_global_otlp_tracer_provider
from scenario import AGENT_NAME, INSTRUCTIONS, MODEL, STEP_LIMIT, TASK, lookup_orders, play


def set_up_telemetry() -> None:
    set_trace_processors([])  # The default processor uploads traces to OpenAI.
    set_global_otlp_tracer_provider()
    OpenAIAgentsInstrumentor().instrument()


async def run_agent() -> object:
    agent = Agent(name=AGENT_NAME, model=MODEL, instructions=INSTRUCTIONS, tools=[function_tool(lookup_orders)])
    result = await Runner.run(agent, TASK, max_turns=STEP_LIMIT)
    return result.final_output


play(set_up_telemetry, run_agent)
