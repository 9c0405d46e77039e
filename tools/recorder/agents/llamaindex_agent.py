"""A LlamaIndex FunctionAgent under OpenInference."""

from llama_index.core.agent.workflow import FunctionAgent
from llama_index.llms.openai import OpenAI
from openinference.instrumentation.llama_index import LlamaIndexInstrumentor
from plain_otlp import set_global_otlp_tracer_provider
from scenario import AGENT_NAME, INSTRUCTIONS, MODEL, MODEL_URL, SCENARIO, STEP_LIMIT, TASK, lookup_orders, play


def set_up_telemetry() -> None:
    set_global_otlp_tracer_provider()
    LlamaIndexInstrumentor().instrument()


async def run_agent() -> object:
    agent = FunctionAgent(
        name=AGENT_NAME,
        llm=OpenAI(model=MODEL, api_base=MODEL_URL),
        system_prompt=INSTRUCTIONS,
        tools=[lookup_orders],
        # It streams by default, and doesn't ask for the stream's usage.
        streaming="stream" in SCENARIO,
    )
    return await agent.run(TASK, max_iterations=STEP_LIMIT)


play(set_up_telemetry, run_agent)
