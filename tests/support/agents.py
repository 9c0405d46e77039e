"""Real agents of each framework, on the scripted model.

As a program: python -m tests.support.agents FRAMEWORK RUNS_AS_JSON [SET_UP ...]. It prints each run's trace id.
"""

import asyncio
import json
import logging
import sys
from dataclasses import dataclass, field

MODEL, TASK = "gpt-4o-mini", "A confidential question."
FRAMEWORKS = ["autogen", "langgraph", "pydantic_ai", "openai_agents"]


@dataclass
class Shop:
    executed: list = field(default_factory=list)

    def tools(self):
        async def lookup_orders(customer: str, limit: int) -> str:
            """List a customer's orders."""
            self.executed.append(customer)
            await asyncio.sleep(0.02)
            if customer.startswith("broken"):
                raise RuntimeError("a confidential failure")
            return f"no confidential orders for {customer}"

        async def check_stock(sku: str, warehouse: str) -> str:
            """Check stock."""
            self.executed.append(sku)
            return "none left"

        return [lookup_orders, check_stock]


def autogen_agent(url, shop, guard=None, name="support", stream=False, usage=True, **options):
    from autogen_agentchat.agents import AssistantAgent
    from autogen_ext.models.openai import OpenAIChatCompletionClient

    from loopwatch.autogen import guarded

    extra = {"stream_options": {"include_usage": True}} if stream and usage else {}
    client = OpenAIChatCompletionClient(model=MODEL, base_url=url, api_key="unused", **extra)
    parts = guarded(client, shop.tools(), guard) if guard else {"model_client": client, "tools": shop.tools()}
    return AssistantAgent(name, model_client_stream=stream, **{"max_tool_iterations": 50} | options, **parts)


async def autogen(url, shop, guard=None, **options):
    return (await autogen_agent(url, shop, guard, **options).run(task=TASK)).messages[-1].to_text()


async def langgraph(url, shop, guard=None, own_graph=False, stream=False):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.prebuilt import tools_condition

    from loopwatch.langgraph import GraphGuard

    streaming = {"streaming": True, "stream_usage": True} if stream else {}
    model, hooks = ChatOpenAI(model=MODEL, base_url=url, api_key="unused", **streaming), GraphGuard(guard)
    if own_graph:

        async def think(state):
            return {"messages": [await model.bind_tools(shop.tools()).ainvoke(state["messages"])]}

        graph = StateGraph(MessagesState).add_node("agent", hooks.model_node(think))
        graph.add_node("tools", hooks.tool_node(shop.tools())).add_edge(START, "agent").add_edge("tools", "agent")
        agent = graph.add_conditional_edges("agent", tools_condition).compile()
    else:
        agent = create_agent(model, shop.tools(), middleware=[hooks.middleware()] if guard else [])
    return (await agent.ainvoke({"messages": [("user", TASK)]}, {"recursion_limit": 200}))["messages"][-1].content


async def pydantic_ai(url, shop, guard=None):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    from loopwatch.pydantic_ai import GuardCapability

    model = OpenAIChatModel(MODEL, provider=OpenAIProvider(base_url=url, api_key="unused"))
    agent = Agent(model, name="support", tools=shop.tools(), capabilities=[GuardCapability(guard)] if guard else [])
    return (await agent.run(TASK)).output


async def openai_agents(url, shop, guard=None):
    from agents import Agent, OpenAIResponsesModel, Runner, function_tool
    from openai import AsyncOpenAI

    from loopwatch.openai_agents import guarded

    model = OpenAIResponsesModel(MODEL, AsyncOpenAI(base_url=url, api_key="unused"))
    agent = Agent("support", model=model, tools=list(map(function_tool, shop.tools())))
    return (await Runner.run(guarded(agent, guard) if guard else agent, TASK, max_turns=50)).final_output


async def openai_by_hand(url, shop, guard=None):
    """A loop with no framework, and so no tool span."""
    from openai import AsyncOpenAI

    client, messages = AsyncOpenAI(base_url=url, api_key="unused"), [{"role": "user", "content": TASK}]
    tools = {tool.__name__: tool for tool in shop.tools()}
    offered = [{"type": "function", "function": {"name": name}} for name in tools]
    while True:
        reply = (await client.chat.completions.create(model=MODEL, messages=messages, tools=offered)).choices[0].message
        if not reply.tool_calls:
            return reply.content
        messages.append(reply.model_dump(exclude_none=True))
        for call in reply.tool_calls:
            result = await tools[call.function.name](**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


def turn_on_tracing(framework, set_up):
    if "openai" in set_up or "openai-hidden" in set_up:
        from openinference.instrumentation import TraceConfig
        from openinference.instrumentation.openai import OpenAIInstrumentor

        hidden = "openai-hidden" in set_up
        OpenAIInstrumentor().instrument(config=TraceConfig(hide_inputs=hidden, hide_outputs=hidden))
    if framework == "langgraph":
        from openinference.instrumentation.langchain import LangChainInstrumentor

        LangChainInstrumentor().instrument()
    elif framework == "pydantic_ai":
        from pydantic_ai import Agent

        Agent.instrument_all()
    elif framework == "openai_agents":
        from agents import set_trace_processors, set_tracing_disabled
        from openinference.instrumentation.openai_agents import OpenAIAgentsInstrumentor

        set_trace_processors([])
        set_tracing_disabled(False)
        OpenAIAgentsInstrumentor().instrument()


def main(framework, runs, *set_up):
    from opentelemetry import trace

    import loopwatch
    from loopwatch_collector import internal_errors

    internal_errors.raise_errors = True
    logging.basicConfig(level=logging.WARNING)
    if "zero-code" not in set_up:
        loopwatch.instrument(content="no-content" not in set_up)
    turn_on_tracing(framework, set_up)

    async def run_all():
        for name, options in json.loads(runs).items():
            with trace.get_tracer("app").start_as_current_span("request") as span:
                guard = loopwatch.Guard(writes=options.pop("writes", ())) if options.pop("guard", False) else None
                await globals()[framework](shop=Shop(), guard=guard, **options)
                print(name, f"{span.get_span_context().trace_id:032x}")

    asyncio.run(run_all())


if __name__ == "__main__":
    main(*sys.argv[1:])
