"""AutoGen with its built-in spans, and OpenInference on the OpenAI client."""

from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.teams import RoundRobinGroupChat
from autogen_ext.models.openai import OpenAIChatCompletionClient
from openinference.instrumentation.openai import OpenAIInstrumentor
from plain_otlp import set_global_otlp_tracer_provider
from scenario import AGENT_NAME, INSTRUCTIONS, MODEL, SCENARIO, STEP_LIMIT, TASK, lookup_orders, play


def set_up_telemetry() -> None:
    set_global_otlp_tracer_provider()
    OpenAIInstrumentor().instrument()


async def run_agent() -> object:
    in_team = SCENARIO == "step_limit_team"
    agent = AssistantAgent(
        AGENT_NAME,
        OpenAIChatCompletionClient(model=MODEL),
        system_message=INSTRUCTIONS,
        tools=[lookup_orders],
        max_tool_iterations=1 if in_team else STEP_LIMIT,
    )
    runner = RoundRobinGroupChat([agent], max_turns=STEP_LIMIT) if in_team else agent
    result = await runner.run(task=TASK)
    return result.stop_reason or type(result.messages[-1]).__name__


play(set_up_telemetry, run_agent)
