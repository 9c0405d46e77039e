"""A LangGraph graph built by hand, with a node for the model and one for the tools."""

from installed_instrumentors import turn_on_installed_instrumentors
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from scenario import INSTRUCTIONS, MODEL, SCENARIO, TASK, TOOLS, play


async def run_agent() -> object:
    model = ChatOpenAI(model=MODEL, streaming="stream" in SCENARIO, stream_usage=False).bind_tools(TOOLS)
    graph = StateGraph(MessagesState)
    graph.add_node("agent", lambda state: {"messages": [model.invoke(state["messages"])]})
    graph.add_node("tools", ToolNode(TOOLS, handle_tool_errors=SCENARIO != "error_raise"))
    graph.add_edge(START, "agent")
    graph.add_conditional_edges("agent", tools_condition)
    graph.add_edge("tools", "agent")
    state = graph.compile().invoke({"messages": [("system", INSTRUCTIONS), ("user", TASK)]})
    return state["messages"][-1].content


play(turn_on_installed_instrumentors, run_agent)
