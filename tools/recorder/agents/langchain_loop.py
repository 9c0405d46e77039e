"""LangChain's stock agent, which runs on LangGraph."""

from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from scenario import AGENT_NAME, INSTRUCTIONS, MODEL, STEP_LIMIT, TASK, lookup_orders

GRAPH_STEPS_PER_TURN = 2  # the model's node, then the tools' node


async def run_agent() -> object:
    agent = create_agent(ChatOpenAI(model=MODEL), [lookup_orders], system_prompt=INSTRUCTIONS, name=AGENT_NAME)
    state = agent.invoke({"messages": [("user", TASK)]}, {"recursion_limit": STEP_LIMIT * GRAPH_STEPS_PER_TURN})
    return state["messages"][-1].content
