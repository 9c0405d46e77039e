"""Each scene runs in a real framework with no guard, and then with one. Both must end alike."""

import asyncio
import itertools
from dataclasses import replace

import agents as oa
import pydantic_ai as pa
import pytest
from autogen_agentchat.agents import AssistantAgent, BaseChatAgent, UserProxyAgent
from autogen_agentchat.base import Response
from autogen_agentchat.conditions import TextMentionTermination
from autogen_agentchat.messages import TextMessage
from autogen_agentchat.teams import RoundRobinGroupChat
from autogen_agentchat.tools import AgentTool
from autogen_core.model_context import BufferedChatCompletionContext
from autogen_ext.models.cache import ChatCompletionCache
from autogen_ext.models.openai import OpenAIChatCompletionClient
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.caches import InMemoryCache
from langchain_core.messages import HumanMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from langgraph.runtime import RunControl
from langgraph.types import Command, RetryPolicy, Send
from pydantic_ai.messages import ModelMessagesTypeAdapter

from loopwatch import Guard, SQLiteLedger
from tests.support.scenes import (
    ACCOUNT,
    ORDER,
    PAY,
    Answer,
    Orders,
    State,
    account,
    approve,
    ask,
    assistant,
    broken,
    chart,
    comparable,
    ending,
    get_order,
    graph,
    guarded,
    langchain_agent,
    parts,
    pay,
    picture,
    play,
    pydantic_agent,
    read_address,
    sdk_agent,
    set_address,
    task,
    thread,
    user,
)
from tests.support.scripts import AutoGenModel, Script

pytestmark = pytest.mark.slow

USERS = ["alice", "bob", "carol", "dan"]
QUESTIONS = ["What did it cost?", "Which carrier?", "Again?", "Again?", "Again?", "Again?"]


async def for_each_user(serve):
    """One after another, and then all at once."""

    async def signed_in(name):
        user.set(name)
        return await serve(name)

    first = [await asyncio.create_task(signed_in(name)) for name in USERS]
    return first + await asyncio.gather(*(signed_in(f"{name} 2") for name in USERS))


async def or_error(run):
    try:
        return await run
    except KeyError as error:
        return repr(error)


SCENES = []


def scene(function):
    SCENES.append(function)
    return function


@scene
async def langgraph_cache_and_many_users(guard):
    agent = langchain_agent(guard, Script([ACCOUNT]), [account], cache=InMemoryCache())

    async def serve(name):
        return [(await agent.ainvoke(task(), config))["messages"][-1].content for config in ({}, thread(name))]

    return await for_each_user(serve)


@scene
async def langgraph_one_message_object_for_all(guard):
    agent = langchain_agent(guard, Script([ACCOUNT], [PAY], cached=True), [account, pay])
    message, control = HumanMessage("Do it."), RunControl()

    async def serve(name):
        ways = ({}, {"config": thread(name)}, {"control": control})
        return [(await agent.ainvoke({"messages": [message]}, **way))["messages"][1:] for way in ways]

    return await for_each_user(serve)


@scene
async def langgraph_interrupted_sibling(guard):
    script = Script([("set_address", {"to": "NEW"}), ("chart", {}), ("ask", {"question": "OK?"})])
    app = graph(guard, script, [set_address, chart, ask], checkpointer=InMemorySaver())
    return app.invoke(task() | {"address": "OLD"}, thread()), app.invoke(Command(resume="yes"), thread())


@scene
async def langgraph_state_is_updated_during_a_pause(guard):
    script = Script([("read_address", {}), ("ask", {"question": "OK?"})])
    app = graph(guard, script, [read_address, ask], checkpointer=InMemorySaver(), interrupt_before=["tools"])
    app.invoke(task() | {"address": "OLD"}, thread())
    app.update_state(thread(), {"address": "NEW"})
    return app.invoke(None, thread()), app.invoke(Command(resume="yes"), thread())


@scene
async def langgraph_a_person_answers_through_a_tool(guard):
    script = Script(*[[ORDER], [("ask", {"question": "What else?"})]] * 22)
    agent = langchain_agent(guard, script, [get_order, ask], checkpointer=InMemorySaver())
    await agent.ainvoke(task(), thread())
    return [await agent.ainvoke(Command(resume=f"question {n}"), thread()) for n in range(22)][-1]


@scene
async def langgraph_approvals_with_an_edit(guard):
    approval = HumanInTheLoopMiddleware({"pay": True})
    agent = langchain_agent(
        guard, Script([PAY, ACCOUNT], cached=True), [pay, account], approval, checkpointer=InMemorySaver()
    )
    edit = {"type": "edit", "edited_action": {"name": "pay", "args": {"amount": 2}}}

    async def serve(name):
        await agent.ainvoke(task(), thread(name))
        return await agent.ainvoke(Command(resume={"decisions": [edit]}), thread(name))

    return await for_each_user(serve)


@scene
async def langgraph_human_turns(guard):
    agent = langchain_agent(guard, Script([ORDER]), [get_order], checkpointer=InMemorySaver())
    return [await agent.ainvoke(task(question), thread()) for question in QUESTIONS]


@scene
async def langgraph_errors_and_retries(guard):
    tries = itertools.count()

    def flaky() -> str:
        """Fail at first."""
        if next(tries) < 4:
            raise ConnectionError
        return "up"

    retry = RetryPolicy(initial_interval=0, jitter=False, max_attempts=5)
    script = Script([("flaky", {}), ("set_address", {"to": "NEW"})], [("missing", {}), ("get_order", {"id": "x"})])
    retried = await graph(guard, script, [flaky, set_address, get_order], retry=retry).ainvoke(task())
    return retried, await or_error(graph(guard, Script([("broken", {})]), [broken]).ainvoke(task()))


@scene
async def langgraph_chosen_errors_are_handled(guard):
    def only_values(error: ValueError):
        return "A bad value."

    choices = [True, False, "Sorry.", KeyError, (ValueError,), only_values]
    apps = [
        graph(guard, Script([("broken", {})]), [broken], node_options={"handle_tool_errors": each}) for each in choices
    ]
    return [await or_error(app.ainvoke(task())) for app in apps]


@scene
async def langgraph_parallel_subgraphs(guard):
    worker = graph(guard, Script([("read_address", {}), ORDER], cached=True), [read_address, get_order])

    async def branch(state):
        return {"log": [(await worker.ainvoke(state))["messages"][-1].content]}

    outer = StateGraph(State).add_node("branch", branch)
    outer.add_conditional_edges(START, lambda state: [Send("branch", state | {"address": name}) for name in USERS])
    return [await outer.compile().ainvoke(task(), config) for config in ({}, thread())]


@scene
async def langgraph_streams(guard):
    agent = langchain_agent(guard, Script([ORDER]), [get_order])
    return [update async for update in agent.astream(task(), stream_mode="updates")]


class Customer(BaseChatAgent):
    produced_message_types = (TextMessage,)

    def __init__(self, lines):
        super().__init__("customer", "A person on a web page.")
        self.lines = iter(lines)

    async def on_messages(self, messages, cancellation_token):
        return Response(chat_message=TextMessage(content=next(self.lines), source=self.name))

    async def on_reset(self, cancellation_token):
        pass


@scene
async def autogen_cache_and_an_agent_for_each_user(guard):
    client = ChatCompletionCache(AutoGenModel(Script([ACCOUNT])))

    async def serve(name):
        return (await AssistantAgent("support", **parts(guard, client, [account])).run(task="Show it")).messages[-1]

    return await for_each_user(serve)


@scene
async def autogen_agents_that_share_their_parts(guard):
    shared = parts(guard, AutoGenModel(Script([ACCOUNT], [ORDER], [PAY], cached=True)), [account, get_order, pay])
    return await for_each_user(lambda name: AssistantAgent("support", **shared, max_tool_iterations=5).run(task="Go"))


@scene
async def autogen_one_agent_is_reset_for_each_user(guard):
    agent, endings = assistant(guard, Script([ACCOUNT], cached=True), [account]), []
    for name in USERS:
        user.set(name)
        endings.append(await agent.run(task=TextMessage(content="Show it", source=name)))
        await agent.on_reset(None)
    return endings


@scene
async def autogen_people_in_a_team(guard):
    lines, endings = iter([*QUESTIONS, "BYE"]), []
    people = UserProxyAgent("reviewer", input_func=lambda _: next(lines)), Customer([*USERS, *QUESTIONS[:3], "BYE"])
    for person in people:
        members = [assistant(guard, Script([ORDER]), [get_order]), person]
        team = RoundRobinGroupChat(members, termination_condition=TextMentionTermination("BYE"))
        endings.append(await team.run(task="What is in order 17?"))
    return endings


@scene
async def autogen_saved_state_and_a_short_context(guard):
    def build():
        return assistant(guard, Script([ORDER]), [get_order], model_context=BufferedChatCompletionContext(2))

    agent, endings = build(), []
    for question in QUESTIONS:
        endings.append(await agent.run(task=question))
        await agent.load_state(state := await agent.save_state())
    await (other := build()).load_state(state)
    return endings, state, await other.run(task="Again?")


@scene
async def autogen_errors_streams_and_structured_output(guard):
    script = Script([("broken", {}), ("missing", {}), ("get_order", [17]), ("get_order", "17"), ORDER])
    agent = assistant(guard, script, [broken, get_order], model_client_stream=True, output_content_type=Answer)
    return [event async for event in agent.run_stream(task="Go")]


@scene
async def autogen_agent_as_a_tool_and_a_handoff(guard):
    helper = AgentTool(assistant(guard, Script([ORDER]), [get_order], name="helper"))
    script = Script(*([("helper", {"task": name})] for name in USERS), [("transfer_to_billing", {})])
    result = await assistant(guard, script, [helper], handoffs=["billing"], max_tool_iterations=9).run(task="Go")
    return result.messages


@scene
async def autogen_component(guard):
    client = OpenAIChatCompletionClient(model="gpt-4o-mini", api_key="unused")
    return AssistantAgent("support", **parts(guard, client, [get_order])).dump_component()


@scene
async def pydantic_cache_and_one_history_for_all(guard):
    agent = pydantic_agent(guard, Script([ACCOUNT], cached=True), [account])
    example = (await agent.run("An example")).all_messages()

    async def serve(name):
        return [(await agent.run("Show it", message_history=history)).all_messages() for history in (None, example)]

    return await for_each_user(serve)


@scene
async def pydantic_approvals_and_deferred_tools(guard):
    def confirm(context: pa.RunContext):
        if not context.tool_call_approved:
            raise pa.ApprovalRequired
        return f"{user.get()} confirmed"

    def outside():
        raise pa.CallDeferred

    script = Script([PAY, ("confirm", {}), ("outside", {}), ACCOUNT], cached=True)
    tools = [pa.Tool(pay, requires_approval=True), confirm, outside, account]
    agent = pydantic_agent(guard, script, tools, output_type=[str, pa.DeferredToolRequests])
    example = (await pydantic_agent(guard, Script(), []).run("An example")).all_messages()

    async def serve(name):
        paused = await agent.run("Go", message_history=example)
        answers = pa.DeferredToolResults(
            approvals={call.tool_call_id: True for call in paused.output.approvals},
            calls={call.tool_call_id: name for call in paused.output.calls},
        )
        history = ModelMessagesTypeAdapter.validate_json(paused.all_messages_json())
        return (await agent.run(message_history=history, deferred_tool_results=answers)).all_messages()

    return await for_each_user(serve)


@scene
async def pydantic_human_turns(guard):
    agent, history = pydantic_agent(guard, Script([ORDER]), [get_order]), None
    for question in QUESTIONS:
        history = (await agent.run(question, message_history=history)).all_messages()
    return history


@scene
async def pydantic_rich_results_errors_and_streams(guard):
    def fussy():
        raise pa.ModelRetry("Not like that.")

    script = Script([("picture", {}), ("fussy", {})], [ORDER])
    agent = pydantic_agent(guard, script, [picture, fussy, get_order], output_type=pa.PromptedOutput(Answer))
    async with agent.run_stream("Go") as stream:
        streamed = await stream.get_output(), stream.all_messages()
    return streamed, await or_error(pydantic_agent(guard, Script([("broken", {})]), [broken]).run("Go"))


@scene
async def openai_cache_and_many_users(guard):
    agent = guarded(guard, sdk_agent(Script([ACCOUNT], [PAY], cached=True), [account, pay]))

    async def serve(name):
        return ending(await oa.Runner.run(agent, "Show it"))

    return await for_each_user(serve)


@scene
async def openai_approvals(guard):
    async def is_large(context, arguments, call_id):
        return arguments.get("amount", 0) > 3

    endings = []
    # With a default filled in, the SDK asks for approval whatever the function says.
    for call, saved in itertools.product([PAY, ("pay", {})], [False, True]):
        tools = [oa.function_tool(pay, needs_approval=is_large, strict_mode=False), account]
        agent = guarded(guard, sdk_agent(Script([call, ACCOUNT]), tools))
        paused = await oa.Runner.run(agent, "Go")
        endings += [ending(paused), ending(await approve(agent, paused, saved=saved))]
    return endings


@scene
async def openai_input_and_a_session_during_a_pause(guard):
    check = oa.output_guardrail(lambda *_: oa.GuardrailFunctionOutput(None, tripwire_triggered=False))
    tools = [oa.function_tool(pay, needs_approval=True)]
    agent, session = guarded(guard, sdk_agent(Script([PAY]), tools, output_guardrails=[check])), oa.SQLiteSession("1")
    state = (await oa.Runner.run(agent, "Go", session=session)).to_state()
    during = await session.get_items()
    state.add_input("And hurry.")
    state.approve(state.get_interruptions()[0])
    endings = during, ending(await oa.Runner.run(agent, state, session=session)), await session.get_items()
    session.close()
    return endings


@scene
async def openai_agent_as_a_tool(guard):
    helper = guarded(guard, sdk_agent(Script([ORDER]), [get_order], "helper")).as_tool("helper", "Help.")
    payer = sdk_agent(Script([PAY]), [oa.function_tool(pay, needs_approval=True)], "payer").as_tool("payer", "Pay.")
    script = Script(*([("helper", {"input": name})] for name in USERS), [("payer", {"input": "Go"})])
    agent = guarded(guard, sdk_agent(script, [helper, payer]))
    return [ending(await approve(agent, await oa.Runner.run(agent, "Go"), saved=saved)) for saved in (False, True)]


@scene
async def openai_handoffs_that_are_wired_late(guard):
    script, endings = Script([("transfer_to_billing", {})], [PAY], [("transfer_to_support", {})]), []
    for way in (lambda agent: agent, oa.handoff):
        billing = sdk_agent(script, name="billing")
        agent = guarded(guard, sdk_agent(script))
        agent.handoffs.append(way(billing))
        billing.handoffs.append(way(agent))
        billing.tools = [oa.function_tool(pay, needs_approval=True)]
        paused = await oa.Runner.run(agent, "Go")
        endings += [paused.last_agent == billing, ending(await approve(agent, paused))]
    return endings


@scene
async def openai_clones_hooks_and_other_endings(guard):
    heard = []

    class Hooks(oa.AgentHooks):
        async def on_tool_end(self, context, agent, tool, result):
            heard.append((agent.name, tool.name, result))

        async def on_llm_end(self, context, agent, response):
            heard.append(len(response.output))

    agent = guarded(guard, sdk_agent(Script([ORDER, ACCOUNT]), [get_order, account], hooks=Hooks()))
    variants = [
        agent.clone(name="copy"),
        replace(agent, output_type=Answer),
        agent.clone(tool_use_behavior="stop_on_first_tool"),
        agent.clone(tool_use_behavior={"stop_at_tool_names": ["account"]}),
    ]
    return [ending(await oa.Runner.run(each, "Go")) for each in variants], sorted(heard, key=str)


@scene
async def openai_rich_results_errors_and_streams(guard):
    def photo():
        return [oa.ToolOutputText(text="Here:"), oa.ToolOutputImage(image_url="data:image/png;base64,AA==")]

    async def narrow(context: oa.RunContextWrapper, arguments: str):
        return type(context).__name__

    tools = [photo, broken, oa.FunctionTool("narrow", "", {"type": "object", "properties": {}}, narrow)]
    script = Script([("photo", {}), ("broken", {}), ("narrow", {}), ORDER])
    result = oa.Runner.run_streamed(guarded(guard, sdk_agent(script, tools, mcp_servers=[Orders()])), "Go")
    return [event.type async for event in result.stream_events()], ending(result)


@scene
async def openai_human_turns_with_one_context(guard):
    agent, history = guarded(guard, sdk_agent(Script([ORDER]), [get_order])), []
    context = oa.RunContextWrapper(None)
    for question in QUESTIONS:
        result = await oa.Runner.run(agent, [*history, {"role": "user", "content": question}], context=context)
        history = result.to_input_list()
    return history


@scene
async def honest_repeats_in_each_framework(guard):
    lines = itertools.count()

    async def debugger_next() -> str:
        """Step."""
        return f"stopped in {'x' * next(lines)}"

    async def shell(command: str) -> str:
        """Run."""
        return "unhealthy" if command == "./health" else ""

    fixes = [[("shell", {"command": command})] for n in range(6) for command in (f"chmod +x bin/{n}.sh", "./health")]
    script, tools = Script(*[[("debugger_next", {})]] * 21, *fixes), [debugger_next, shell]
    return [
        (await assistant(guard, script, tools, max_tool_iterations=40).run(task="Go")).messages[-1].content,
        (await graph(guard, script, tools).ainvoke(task(), {"recursion_limit": 99}))["messages"][-1].content,
        (await pydantic_agent(guard, script, tools).run("Go")).output,
        (await oa.Runner.run(guarded(guard, sdk_agent(script, tools)), "Go", max_turns=40)).final_output,
    ]


@pytest.mark.parametrize("scene", SCENES)
def test_a_run_that_is_not_stopped_ends_as_with_no_guard(scene, tmp_path):
    expected = comparable(play(scene(None)))
    assert comparable(play(scene(Guard()))) == expected
    assert comparable(play(scene(Guard(ledger=SQLiteLedger(tmp_path / "calls.db"))))) == expected
