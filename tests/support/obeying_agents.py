"""A process of guarded agents that a test steers: python -m tests.support.obeying_agents SERVICE [SET_UP ...]

Each line of its input is a JSON command, and is answered by one line.
"""

import asyncio
import json
import sys
from contextlib import nullcontext

from opentelemetry import trace

import loopwatch
from loopwatch.sdk.integrations.outlets import current_outlet
from loopwatch_collector import internal_errors
from tests.support import agents
from tests.support.bare_loops import BareLoop

HELD_AT = 4  # the call in which a held run waits for "release"
PATIENT = {"repeats": 20, "circles": False}  # so that only the server stops a loop
tracer = trace.get_tracer("app")


class HeldShop(agents.Shop):
    def __init__(self, released):
        super().__init__()
        self.released, self.is_held = released, asyncio.Event()

    def tools(self):
        async def lookup_orders(customer: str, limit: int) -> str:
            """List a customer's orders."""
            self.executed.append(customer)
            if len(self.executed) == HELD_AT:
                self.is_held.set()
                await self.released.wait()
            return f"no orders for {customer}"

        return [lookup_orders]


async def by_hand(url, shop, guard, messages=None, turns=50, per_turn=nullcontext):
    """A loop with no framework. After `turns` it returns its messages, so that another worker can continue."""
    from openai import AsyncOpenAI

    client, guard, [tool] = AsyncOpenAI(base_url=url, api_key="unused"), guard.fresh(), shop.tools()
    messages = messages or [{"role": "user", "content": agents.TASK}]
    try:
        for _ in range(turns):
            with per_turn():
                guard.before_model_call(messages)
                reply = (await client.chat.completions.create(model=agents.MODEL, messages=messages)).choices[0].message
                if not reply.tool_calls:
                    return reply.content
                [call] = reply.tool_calls
                given = json.loads(call.function.arguments)
                result = await guard.acall(tool.__name__, given, lambda given=given: tool(**given), call.id)
            messages += [
                reply.model_dump(exclude_none=True),
                {"role": "tool", "tool_call_id": call.id, "content": result},
            ]
    except loopwatch.RunStopped as reason:
        return str(reason)
    return messages


async def bare(url, shop, guard, way=()):
    """With no guard of its own. The scripted model has no stream for the Responses API."""
    return await BareLoop(url.removesuffix("/v1"), *way, is_async=True, tool=shop.tools()[0]).run(agents.TASK)


async def trace_per_turn(url, shop, guard):
    return await by_hand(url, shop, guard, per_turn=lambda: tracer.start_as_current_span("turn"))


async def openai_streamed(url, shop, guard):
    """With a typed output, and a model that the run's config names."""
    from agents import Agent, OpenAIChatCompletionsModel, RunConfig, Runner
    from openai import AsyncOpenAI

    from loopwatch.openai_agents import guarded

    model = OpenAIChatCompletionsModel(agents.MODEL, AsyncOpenAI(base_url=url, api_key="unused"))
    result = Runner.run_streamed(guarded(Agent("a", output_type=int), guard), "Hi", run_config=RunConfig(model=model))
    async for _ in result.stream_events():
        pass
    return result.final_output


async def taken_over(url, shop, guard, framework, call_id):
    """A framework goes on from the history of another worker, which has made that call."""
    from openai import AsyncOpenAI

    client, name, ask = AsyncOpenAI(base_url=url, api_key="unused"), "lookup_orders", {"role": "user", "content": "Hi"}
    if framework == "langgraph":
        from langchain.agents import create_agent
        from langchain_core.messages import AIMessage, ToolMessage
        from langchain_openai import ChatOpenAI

        from loopwatch.langgraph import GraphGuard

        model = ChatOpenAI(model=agents.MODEL, base_url=url, api_key="unused")
        asked = AIMessage("", tool_calls=[{"name": name, "args": {}, "id": call_id}])
        agent = create_agent(model, shop.tools(), middleware=[GraphGuard(guard).middleware()])
        state = await agent.ainvoke({"messages": [ask, asked, ToolMessage("none", tool_call_id=call_id)]})
        return state["messages"][-1].content
    if framework == "pydantic_ai":
        from pydantic_ai import Agent, ModelRequest, ModelResponse, ToolCallPart
        from pydantic_ai.models.openai import OpenAIChatModel
        from pydantic_ai.providers.openai import OpenAIProvider

        from loopwatch.pydantic_ai import GuardCapability

        model = OpenAIChatModel(agents.MODEL, provider=OpenAIProvider(openai_client=client))
        left_open = ToolCallPart(name, {"customer": "ada", "limit": 3}, call_id)
        history = [ModelRequest.user_text_prompt("Hi"), ModelResponse([left_open])]
        agent = Agent(model, tools=shop.tools(), capabilities=[GuardCapability(guard)])
        return (await agent.run(message_history=history)).output
    if framework == "autogen":
        from autogen_core import FunctionCall, models
        from autogen_core.model_context import UnboundedChatCompletionContext

        result = models.FunctionExecutionResult(content="none", name=name, call_id=call_id)
        history = [
            models.UserMessage(content="Hi", source="user"),
            models.AssistantMessage(content=[FunctionCall(call_id, "{}", name)], source="support"),
            models.FunctionExecutionResultMessage(content=[result]),
        ]
        agent = agents.autogen_agent(url, shop, guard, model_context=UnboundedChatCompletionContext(history))
        return (await agent.run()).messages[-1].to_text()
    from agents import Agent, OpenAIResponsesModel, Runner, function_tool

    from loopwatch.openai_agents import guarded

    agent = Agent("a", model=OpenAIResponsesModel(agents.MODEL, client), tools=list(map(function_tool, shop.tools())))
    asked = {"type": "function_call", "name": name, "arguments": "{}", "call_id": call_id}
    answered = {"type": "function_call_output", "call_id": call_id, "output": "none"}
    return (await Runner.run(guarded(agent, guard), [ask, asked, answered])).final_output


class Process:
    """The commands that a test can send: each public method is one."""

    def __init__(self):
        self.released, self.runs = asyncio.Event(), {}

    async def start(self, runs, root=None):
        """With `root`, they share a request's span, which gets those attributes after it has started."""
        with tracer.start_as_current_span("request", end_on_exit=False) if root else nullcontext() as span:
            if root:
                span.set_attributes(root)
            for name, options in runs.items():
                agent = globals().get(kind := options.pop("agent")) or getattr(agents, kind)
                settings, shop = options.pop("guard", {}), HeldShop(self.released)
                guard = None if settings is None else loopwatch.Guard(**PATIENT, **settings)
                with loopwatch.identify(**options.pop("identity", {})):
                    task = asyncio.create_task(agent(shop=shop, guard=guard, **options))
                self.runs[name] = task, shop, span
                held = asyncio.create_task(shop.is_held.wait())
                await asyncio.wait([task, held], return_when=asyncio.FIRST_COMPLETED)
                held.cancel()

    async def release(self):
        """Each run's answer, and how many tools it ran."""
        self.released.set()
        runs, self.runs = self.runs, {}
        ended = {name: [await task, len(shop.executed)] for name, (task, shop, _) in runs.items()}
        for span in {span for _, _, span in runs.values() if span}:
            span.end()
        self.released = asyncio.Event()
        return ended

    async def heard(self):
        return sorted(current_outlet().listen().orders.by_id)


async def main(service, *set_up):
    internal_errors.raise_errors = True
    if "frameworks" in set_up:
        from agents import set_trace_processors

        set_trace_processors([])
    loopwatch.instrument(
        service, content="no-content" not in set_up, guard="clients" in set_up and loopwatch.Guard(**PATIENT)
    )
    process = Process()
    while line := await asyncio.to_thread(sys.stdin.readline):
        command, options = json.loads(line)
        print(json.dumps(await getattr(process, command)(**options)), flush=True)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
