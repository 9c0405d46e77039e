"""A LangGraph agent that loops. Start `loopwatch serve` first. It runs on a scripted model, with no API key.

pip install langchain langchain-openai openinference-instrumentation-langchain
"""

from langchain.agents import create_agent
from langchain_openai import ChatOpenAI

import loopwatch
from loopwatch.demo.scripted_model import LARGE, scripted_model

loopwatch.instrument(service_name="langgraph-example")


def lookup_orders(customer: str) -> str:
    """List a customer's orders."""
    return "[]"


with scripted_model() as url:
    agent = create_agent(ChatOpenAI(model=LARGE, base_url=f"{url}/loop", api_key="unused"), [lookup_orders])
    print(agent.invoke({"messages": [("user", "Find my last order.")]})["messages"][-1].content)
