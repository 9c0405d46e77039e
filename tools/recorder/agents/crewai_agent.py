"""A CrewAI crew under OpenInference. CrewAI's instrumentor leaves model calls to the client's."""

from crewai import LLM, Agent, Crew, Task
from crewai.tools import tool
from openinference.instrumentation.crewai import CrewAIInstrumentor
from openinference.instrumentation.openai import OpenAIInstrumentor
from plain_otlp import set_global_otlp_tracer_provider
from scenario import AGENT_NAME, INSTRUCTIONS, MODEL, STEP_LIMIT, TASK, lookup_orders, play


def set_up_telemetry() -> None:
    set_global_otlp_tracer_provider()
    CrewAIInstrumentor().instrument()
    OpenAIInstrumentor().instrument()


async def run_agent() -> object:
    agent = Agent(
        role=AGENT_NAME,
        goal=INSTRUCTIONS,
        backstory="You work in a shop.",
        llm=LLM(model=MODEL),
        tools=[tool(lookup_orders)],
        max_iter=STEP_LIMIT,
    )
    crew = Crew(agents=[agent], tasks=[Task(description=TASK, expected_output="An answer.", agent=agent)])
    return await crew.kickoff_async()


play(set_up_telemetry, run_agent)
