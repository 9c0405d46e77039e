"""One task of a guarded agent in each framework. Each returns the final answer, which lists what the model was told."""

import asyncio
import inspect

import agents as oa
from langchain_core.messages import ToolMessage

from tests.support.scenes import assistant, graph, guarded, langchain_agent, pydantic_agent, sdk_agent, task


async def in_autogen(guard, script, tools):
    return (await assistant(guard, script, tools, max_tool_iterations=20).run(task="Go")).messages[-1].to_text()


async def in_langchain(guard, script, tools):
    messages = (await langchain_agent(guard, script, tools).ainvoke(task()))["messages"]
    asked = [call["id"] for message in messages for call in getattr(message, "tool_calls", ())]
    assert [message.tool_call_id for message in messages if isinstance(message, ToolMessage)] == asked
    return messages[-1].content


async def in_a_graph(guard, script, tools):
    app = graph(guard, script, tools, node_options={"handle_tool_errors": "That didn't work."})
    is_async = any(map(inspect.iscoroutinefunction, tools))
    return (await (app.ainvoke(task()) if is_async else asyncio.to_thread(app.invoke, task())))["messages"][-1].content


async def in_pydantic_ai(guard, script, tools):
    return (await pydantic_agent(guard, script, tools).run("Go")).output


async def in_openai_agents(guard, script, tools):
    return (await oa.Runner.run(guarded(guard, sdk_agent(script, tools)), "Go")).final_output


async def in_own_loop(guard, script, tools):
    run, told = guard.fresh(guard.identity.conversation), []
    by_name = {tool.__name__: run.tool(tool) for tool in tools}
    for turn in script.turns:
        run.before_model_call()
        for name, arguments in turn:
            tool = by_name[name]
            is_async = inspect.iscoroutinefunction(tool)
            told.append(await (tool(**arguments) if is_async else asyncio.to_thread(tool, **arguments)))
    return str(told)


FRAMEWORKS = [in_autogen, in_langchain, in_a_graph, in_pydantic_ai, in_openai_agents]
EVERYWHERE = [*FRAMEWORKS, in_own_loop]
