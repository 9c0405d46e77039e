"""The OpenAI Agents SDK under OpenInference."""

from agents import Agent, Runner, function_tool, set_default_openai_api, set_trace_processors
from openinference.instrumentation.openai_agents import OpenAIAgentsInstrumentor
from plain_otlp import set_global_otlp_tracer_provider
from scenario import AGENT_NAME, INSTRUCTIONS, MODEL, SCENARIO, STEP_LIMIT, TASK, TOOLS, play


def set_up_telemetry() -> None:
    set_trace_processors([])  # The default processor uploads traces to OpenAI.
    set_global_otlp_tracer_provider()
    OpenAIAgentsInstrumentor().instrument()


async def run_agent() -> object:
    set_default_openai_api("chat_completions" if SCENARIO == "loop_chat" else "responses")
    agent = Agent(name=AGENT_NAME, model=MODEL, instructions=INSTRUCTIONS, tools=list(map(function_tool, TOOLS)))
    result = await Runner.run(agent, TASK, max_turns=STEP_LIMIT)
    return result.final_output


play(set_up_telemetry, run_agent)
