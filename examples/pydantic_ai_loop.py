"""A Pydantic AI agent that loops. Start `loopwatch serve` first. It runs on a scripted model, with no API key.

pip install 'pydantic-ai-slim[openai]'
"""

from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

import loopwatch
from loopwatch.demo.scripted_model import LARGE, scripted_model

loopwatch.instrument(service_name="pydantic-ai-example")


def lookup_orders(customer: str) -> str:
    """List a customer's orders."""
    return "[]"


with scripted_model() as url:
    model = OpenAIChatModel(LARGE, provider=OpenAIProvider(base_url=f"{url}/loop", api_key="unused"))
    print(Agent(model, name="support", tools=[lookup_orders]).run_sync("Find my last order.").output)
