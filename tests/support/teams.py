"""Teams of real frameworks, each with a model that follows a list: a text, or a list of tools to call."""

import json
import uuid

import httpx

BACK_AND_FORTH = [["transfer_to_tech_desk"], ["transfer_to_billing"]] * 6


def client_of(script):
    replies = iter([*script, "Done."])

    def answer(_):
        reply, message = next(replies), {"role": "assistant"}
        if isinstance(reply, str):
            message["content"] = reply
        else:
            message["tool_calls"] = [
                {"id": f"call_{uuid.uuid4().hex}", "type": "function", "function": {"name": name, "arguments": "{}"}}
                for name in reply
            ]
        choices = [{"index": 0, "message": message, "finish_reason": "stop"}]
        usage = {"prompt_tokens": 1000, "completion_tokens": 50, "total_tokens": 1050}
        return httpx.Response(
            200, json={"id": uuid.uuid4().hex, "model": "gpt-4o-mini", "choices": choices, "usage": usage}
        )

    return httpx.AsyncClient(transport=httpx.MockTransport(answer))


async def desks(script, **back_to_billing):
    """OpenAI Agents. A run that waits for approval gets it, and is resumed."""
    from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool, handoff
    from openai import AsyncOpenAI

    model = OpenAIChatCompletionsModel("gpt-4o-mini", AsyncOpenAI(api_key="unused", http_client=client_of(script)))
    tools = [
        function_tool(lambda: "40 EUR, paid", name_override="get_invoice"),
        function_tool(lambda: "Refunded.", name_override="refund_order", needs_approval=True),
    ]
    billing = Agent("billing", model=model, tools=tools)
    billing.handoffs = [Agent("Tech Desk", model=model, tools=tools, handoffs=[handoff(billing, **back_to_billing)])]
    result = await Runner.run(billing, "Refund my router", max_turns=50)
    while result.interruptions:
        state = result.to_state()
        state.approve(result.interruptions[0])
        result = await Runner.run(billing, state)


async def supervised(script):
    """LangGraph. The supervisor names the worker in its answer, and the worker is a prebuilt agent."""
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI
    from langgraph.graph import END, START, MessagesState, StateGraph
    from langgraph.types import Command

    model = ChatOpenAI(model="gpt-4o-mini", api_key="unused", http_async_client=client_of(script))

    async def supervisor(state):
        said = (await model.ainvoke([("system", "Route."), *state["messages"]])).content
        return Command(goto=END if said == "Done." else json.loads(said)["next"])

    async def researcher(state):
        said = (await create_agent(model).ainvoke(state))["messages"][-1].content
        return Command(
            goto="supervisor", update={"messages": [{"role": "user", "content": said, "name": "researcher"}]}
        )

    graph = StateGraph(MessagesState).add_node(supervisor).add_node(researcher).add_edge(START, "supervisor")
    await graph.compile().ainvoke({"messages": [("user", "Find the policy")]}, {"recursion_limit": 99})
