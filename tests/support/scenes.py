"""Tools, and agents of each framework with or without a guard, on the models of `scripts`."""

import asyncio
import operator
import re
from contextvars import ContextVar
from typing import Annotated

import agents as oa
import pydantic_ai as pa
from agents.mcp import MCPServer
from autogen_agentchat.agents import AssistantAgent
from langchain.agents import create_agent
from langchain_core.messages import ToolMessage
from langchain_core.tools import InjectedToolCallId, tool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import InjectedState, ToolNode, tools_condition
from langgraph.types import Command, interrupt
from pydantic import BaseModel

from loopwatch import autogen, openai_agents
from loopwatch.langgraph import GraphGuard
from loopwatch.pydantic_ai import GuardCapability
from tests.support.scripts import AutoGenModel, LangChainModel, OpenAIModel, pydantic_model

ACCOUNT, ORDER, PAY = ("account", {}), ("get_order", {"id": 17}), ("pay", {"amount": 5})
user = ContextVar("user", default="nobody")
oa.set_tracing_disabled(True)


async def account() -> str:
    """The signed-in user's account."""
    await asyncio.sleep(0)
    return f"the account of {user.get()}"


async def get_order(id: int) -> str:
    """Look an order up."""
    return "two lamps"


async def pay(amount: int = 1) -> str:
    """Pay."""
    return f"{user.get()} paid {amount}"


async def broken() -> str:
    """Fail."""
    raise KeyError("gone")


class Answer(BaseModel):
    results: list


def comparable(ending):
    """Makes two runs' results comparable, by removing times and numbering the random ids in order."""
    text, numbers = re.sub(r"datetime\.datetime\([^)]*\)", "time", repr(ending)), {}
    random_id = r"call_[0-9a-f]{24}|[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|\b[0-9a-f]{32}\b"
    return re.sub(random_id, lambda found: f"id {numbers.setdefault(found[0], len(numbers))}", text).split(", ")


class State(MessagesState):
    address: str
    log: Annotated[list, operator.add]


@tool
def set_address(to: str, id: Annotated[str, InjectedToolCallId]):
    """Set the address."""
    return Command(update={"address": to, "log": [to], "messages": [ToolMessage("Changed.", tool_call_id=id)]})


@tool(response_format="content_and_artifact")
def chart():
    """Draw a chart."""
    return [{"type": "text", "text": "A chart."}], {"png": b"\x89PNG", "points": {1, 2}}


@tool
def ask(question: str):
    """Ask the user."""
    return interrupt(question)


@tool
def read_address(address: Annotated[str, InjectedState("address")]):
    """Read the address."""
    return address


def graph(guard, script, tools, *, retry=None, node_options=None, **options):
    def think(state):
        return {"messages": [LangChainModel(script=script).invoke(state["messages"])]}

    hooks, built = GraphGuard(guard), StateGraph(State)
    built.add_node("agent", hooks.model_node(think) if guard else think)
    built.add_node("tools", (hooks.tool_node if guard else ToolNode)(tools, **node_options or {}), retry_policy=retry)
    built.add_edge(START, "agent").add_conditional_edges("agent", tools_condition).add_edge("tools", "agent")
    return built.compile(**options)


def langchain_agent(guard, script, tools, *middleware, cache=None, **options):
    own = [GraphGuard(guard).middleware()] if guard else []
    return create_agent(LangChainModel(script=script, cache=cache), tools, middleware=[*own, *middleware], **options)


def thread(name="1"):
    return {"configurable": {"thread_id": name}}


def task(text="Do it."):
    return {"messages": [("user", text)]}


def parts(guard, client, tools):
    return autogen.guarded(client, tools, guard) if guard else {"model_client": client, "tools": tools}


def assistant(guard, script, tools, name="support", **options):
    return AssistantAgent(name, **parts(guard, AutoGenModel(script), tools), **options)


def pydantic_agent(guard, script, tools, **options):
    capabilities = [GuardCapability(guard)] if guard else []
    return pa.Agent(pydantic_model(script), tools=tools, capabilities=capabilities, **options)


def picture():
    """Take a picture."""
    image = pa.BinaryImage(b"\x89PNG", media_type="image/png")
    return pa.ToolReturn({"size": 4}, content=["Here:", image], metadata={"camera": 1})


def sdk_agent(script, tools=(), name="support", **options):
    listed = [given if isinstance(given, oa.FunctionTool) else oa.function_tool(given) for given in tools]
    return oa.Agent(name, model=OpenAIModel(script), tools=listed, **options)


def guarded(guard, agent):
    return openai_agents.guarded(agent, guard) if guard else agent


def ending(result):
    return result.final_output, result.to_input_list(), result.last_agent.name, len(result.interruptions)


async def approve(agent, paused, *, saved=True, **options):
    state = await oa.RunState.from_string(agent, paused.to_state().to_string()) if saved else paused.to_state()
    for interruption in state.get_interruptions():
        state.approve(interruption)
    return await oa.Runner.run(agent, state, **options)


class Orders(MCPServer):
    name = "orders"

    async def connect(self): ...

    async def cleanup(self): ...

    async def list_prompts(self): ...

    async def get_prompt(self, name, arguments=None): ...

    async def list_tools(self, *args, **kwargs):
        from mcp.types import Tool

        return [Tool(name="get_order", inputSchema={"type": "object", "properties": {"id": {"type": "integer"}}})]

    async def call_tool(self, tool_name, arguments, meta=None):
        from mcp.types import CallToolResult, TextContent

        return CallToolResult(content=[TextContent(type="text", text="two lamps")])


def play(scene):
    return asyncio.run(asyncio.wait_for(scene, 30))
