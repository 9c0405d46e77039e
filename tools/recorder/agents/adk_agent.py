"""Google ADK, through LiteLLM, with its built-in tracing."""

from google.adk.agents import LlmAgent, RunConfig
from google.adk.models.lite_llm import LiteLlm
from google.adk.runners import InMemoryRunner
from google.adk.telemetry.setup import maybe_set_otel_providers
from scenario import AGENT_NAME, INSTRUCTIONS, MODEL, SCENARIO, STEP_LIMIT, TASK, lookup_orders, play


def set_up_telemetry() -> None:
    maybe_set_otel_providers()


def tell_the_model(error: Exception, **_: object) -> dict[str, str]:
    return {"error": str(error)}


async def run_agent() -> object:
    agent = LlmAgent(
        name=AGENT_NAME,
        model=LiteLlm(model=f"openai/{MODEL}"),
        instruction=INSTRUCTIONS,
        tools=[lookup_orders],
        # Without a callback, the first tool error ends the run.
        on_tool_error_callback=None if SCENARIO == "error_unhandled" else tell_the_model,
    )
    runner = InMemoryRunner(agent=agent, app_name="shop")
    events = await runner.run_debug(TASK, run_config=RunConfig(max_llm_calls=STEP_LIMIT), quiet=True)
    return events[-1].content.parts[0].text


play(set_up_telemetry, run_agent)
