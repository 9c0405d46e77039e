"""An OpenAI Agents SDK agent that loops. Start `loopwatch serve` first. It runs on a scripted model, with no API key.

pip install openai-agents openinference-instrumentation-openai-agents
"""

from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool, set_trace_processors
from openai import AsyncOpenAI

import loopwatch
from loopwatch.demo.scripted_model import LARGE, scripted_model

set_trace_processors([])  # the SDK's own processor uploads traces to OpenAI
loopwatch.instrument(service_name="openai-agents-example")


@function_tool
def lookup_orders(customer: str) -> str:
    """List a customer's orders."""
    return "[]"


with scripted_model() as url:
    model = OpenAIChatCompletionsModel(LARGE, AsyncOpenAI(base_url=f"{url}/loop", api_key="unused"))
    print(Runner.run_sync(Agent("support", model=model, tools=[lookup_orders]), "Find my last order.").final_output)
