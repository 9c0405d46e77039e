"""A LangGraph agent under OpenInference."""

from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from openinference.instrumentation.langchain import LangChainInstrumentor
from plain_otlp import set_global_otlp_tracer_provider
from scenario import AGENT_NAME, INSTRUCTIONS, MODEL, STEP_LIMIT, TASK, lookup_orders, play

GRAPH_STEPS_PER_TURN = 2  # the model's node, then the tools' node


def set_up_telemetry() -> None:
    set_global_otlp_tracer_provider()
    LangChainInstrumentor().instrument()


async def run_agent() -> object:
    agent = create_agent(ChatOpenAI(model=MODEL), [lookup_orders], system_prompt=INSTRUCTIONS, name=AGENT_NAME)
    state = agent.invoke({"messages": [("user", TASK)]}, {"recursion_limit": STEP_LIMIT * GRAPH_STEPS_PER_TURN})
    return state["messages"][-1].content


play(set_up_telemetry, run_agent)
