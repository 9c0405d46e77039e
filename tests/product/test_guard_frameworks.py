"""What the guard still stops, and still runs once, in the settings where it must otherwise change nothing."""

import agents as oa
import pydantic_ai as pa
import pytest
from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.conditions import MaxMessageTermination
from autogen_agentchat.messages import MultiModalMessage
from autogen_agentchat.teams import RoundRobinGroupChat
from autogen_core.model_context import BufferedChatCompletionContext
from langchain_core.caches import InMemoryCache
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

from loopwatch import Guard, RunStopped, SQLiteLedger
from loopwatch.autogen import GuardTermination
from tests.support.scenes import (
    ORDER,
    PAY,
    Answer,
    Orders,
    approve,
    ask,
    assistant,
    chart,
    comparable,
    ending,
    get_order,
    graph,
    guarded,
    langchain_agent,
    picture,
    play,
    pydantic_agent,
    sdk_agent,
    set_address,
    task,
    thread,
)
from tests.support.scripts import AutoGenModel, OpenAIModel, Script

STOPPED = "Stopped by Loopwatch: "
LOOP = Script(*[[ORDER]] * 9)


class Endless(Script):
    def calls(self, turn, history):
        return super().calls(0, history)


@pytest.fixture
def worker(tmp_path):
    """Guards that share nothing but a ledger's file."""
    return lambda **options: Guard(ledger=SQLiteLedger(tmp_path / "calls.db"), **options)


@pytest.fixture
def pay():
    def pay(amount: int):
        """Pay."""
        pay.times += 1
        return pay.returns

    pay.times, pay.returns = 0, "paid"
    return pay


def test_a_graph_that_another_worker_resumes_gets_whole_results_and_pays_once(worker, pay):
    def run(new_guard):
        script = Script([PAY, ("set_address", {"to": "NEW"}), ("chart", {}), ("ask", {"question": "OK?"})])
        tools, saver = [pay, set_address, chart, ask], InMemorySaver()
        graph(new_guard(), script, tools, checkpointer=saver).invoke(task(), thread())
        return comparable(graph(new_guard(), script, tools, checkpointer=saver).invoke(Command(resume="yes"), thread()))

    resumed = run(worker)
    assert pay.times == 1
    assert resumed == run(lambda: None)


def test_a_resumed_graph_pays_once_with_no_ledger(pay):
    app = graph(Guard(), Script([PAY, ("ask", {"question": "OK?"})]), [pay, ask], checkpointer=InMemorySaver())
    app.invoke(task(), thread())
    assert (app.invoke(Command(resume="yes"), thread())["messages"][-1].content, pay.times) == ("['paid', 'yes']", 1)


class OneId(Script):
    def calls(self, turn, history):
        return [("call_Jq3fA81xZk0pLm2nQr5sTu7v", *call[1:]) for call in super().calls(turn, history)]


@pytest.mark.parametrize("call", [PAY, ("chart", {})])
def test_each_use_of_one_call_id_gets_a_whole_answer_of_its_own(worker, pay, call):
    def run(guard):
        return comparable(graph(guard, OneId([call, call], [call]), [pay, chart]).invoke(task()))

    with_guards = [run(Guard()), run(worker(conversation="chat")), run(worker(conversation="chat"))]
    assert pay.times == (2 if call is PAY else 0)
    assert with_guards == [run(None)] * 3


def test_a_command_that_ran_once_changes_the_state_once():
    call, question = ("set_address", {"to": "NEW"}), ("ask", {"question": "OK?"})

    class Repeats(Script):
        def calls(self, turn, history):
            calls = super().calls(turn, history)
            return [("call_Jq3fA81xZk0pLm2nQr5sTu7v", *call) if each[1:] == call else each for each in calls]

    for first_turn in ([call, call], [call, call, question]):
        app = graph(Guard(), Repeats(first_turn, [call]), [set_address, ask], checkpointer=InMemorySaver())
        state = app.invoke(task(), thread())
        if question in first_turn:
            state = app.invoke(Command(resume="yes"), thread())
        assert (state["log"], state["messages"][-1].content.count("Changed.")) == (["NEW"], 3)


def test_users_under_one_thread_id_share_nothing_by_default(pay):
    agent = langchain_agent(Guard(), Script([PAY], cached=True), [pay])
    for _ in range(4):
        agent.invoke(task(), thread("default"))
    assert pay.times == 4


def test_a_loop_is_followed_across_interrupts():
    app = graph(Guard(), LOOP, [get_order], checkpointer=InMemorySaver(), interrupt_before=["tools"])
    states = [play(app.ainvoke(given, thread())) for given in (task(), *[None] * 4)]
    assert states[-1]["messages"][-1].content.startswith(STOPPED)


def test_an_answer_from_langchains_cache_costs_nothing():
    cache = InMemoryCache()
    langchain_agent(None, Script([("chart", {})]), [chart], cache=cache).invoke(task())
    agent = langchain_agent(Guard(max_tokens=50), Script([("chart", {})]), [chart], cache=cache)
    assert "A chart." in agent.invoke(task())["messages"][-1].content


def test_a_job_that_is_delivered_twice_pays_once_in_each_framework(worker, pay):
    script = Script([PAY], cached=True)
    jobs = [
        lambda id: langchain_agent(worker(), script, [pay]).ainvoke(task(), thread(id)),
        lambda id: assistant(worker(conversation=id), script, [pay]).run(task="Go"),
        lambda id: pydantic_agent(worker(), script, [pay]).run("Go", conversation_id=id),
        lambda id: oa.Runner.run(
            guarded(worker(), sdk_agent(script, [pay])), "Go", run_config=oa.RunConfig(group_id=id)
        ),
    ]
    for n, job in enumerate(jobs):
        pay.times = 0
        for id in (f"job {n}", f"job {n}", f"another job {n}"):
            play(job(id))
        assert (n, pay.times) == (n, 2)


@pytest.mark.parametrize("returns", [picture(), pa.BinaryImage(b"GIF", media_type="image/gif"), {"paid": 5}, None])
def test_an_approval_that_two_workers_resume_runs_once_in_pydantic_ai(worker, pay, returns):
    def agent():
        tools = [pa.Tool(pay, requires_approval=True)]
        return pydantic_agent(worker(), Script([PAY]), tools, output_type=[str, pa.DeferredToolRequests])

    pay.returns, paused = returns, play(agent().run("Go"))
    answers = pa.DeferredToolResults(approvals={paused.output.approvals[0].tool_call_id: True})
    results = [play(agent().run(message_history=paused.all_messages(), deferred_tool_results=answers)) for _ in "12"]
    assert pay.times == 1
    first, second = (result.new_messages()[0].parts for result in results)
    assert [part.content for part in first] == [part.content for part in second]
    assert first[0].metadata == second[0].metadata


@pytest.mark.parametrize("returns", [oa.ToolOutputImage(image_url="data:,"), {"paid": (5,)}, Answer(results=[]), None])
def test_an_approval_that_two_workers_resume_runs_once_in_openai_agents(worker, pay, returns):
    def agent():
        return guarded(worker(), sdk_agent(Script([PAY]), [oa.function_tool(pay, needs_approval=True)]))

    pay.returns, config = returns, oa.RunConfig(group_id="chat")
    paused = play(oa.Runner.run(agent(), "Go", run_config=config))
    first, second = (ending(play(approve(agent(), paused, run_config=config))) for _ in "12")
    assert (first, pay.times) == (second, 1)


def test_an_unnamed_openai_run_that_is_resumed_twice_runs_once_too(worker, pay):
    agent = guarded(worker(), sdk_agent(Script([PAY]), [oa.function_tool(pay, needs_approval=True)]))
    paused = play(oa.Runner.run(agent, "Go"))
    first, second = (play(approve(agent, paused)).final_output for _ in "12")
    assert ("paid" in first, "already_executed" in second, pay.times) == (True, True, 1)


@pytest.mark.parametrize("way", [lambda agent: agent, oa.handoff])
def test_an_agent_that_is_handed_off_to_is_guarded_also_after_a_saved_pause(way, pay):
    script = Script([("transfer_to_billing", {})], [PAY], *LOOP.turns)
    billing = sdk_agent(script, [oa.function_tool(pay, needs_approval=True), get_order], "billing")
    agent = guarded(Guard(), sdk_agent(script, handoffs=[way(billing)]))
    assert play(approve(agent, play(oa.Runner.run(agent, "Go")))).final_output.startswith(STOPPED)
    assert billing.tool_use_behavior == "run_llm_again" and billing.hooks is None


def test_mcp_tools_and_the_tools_of_a_clone_are_guarded():
    agent = guarded(Guard(), sdk_agent(LOOP))
    for each in (agent.clone(mcp_servers=[Orders()]), agent.clone(tools=[oa.function_tool(get_order)])):
        assert play(oa.Runner.run(each, "Go")).final_output.startswith(STOPPED)


@pytest.mark.parametrize(("options", "reason"), [({}, "kept calling"), ({"max_model_calls": 2}, "2 model calls")])
def test_a_streamed_openai_run_is_stopped_and_its_neighbour_goes_on(options, reason):
    async def both():
        agent = guarded(Guard(**options), sdk_agent(LOOP, [get_order]))
        honest = agent.clone(model=OpenAIModel(Script([ORDER])))
        runs = [oa.Runner.run_streamed(each, "Go") for each in (agent, honest)]
        for run in runs:
            async for _ in run.stream_events():
                pass
        return [run.final_output for run in runs]

    stopped, answered = play(both())
    assert reason in stopped and answered == '{"results": ["two lamps"]}'


def test_the_model_of_a_runs_config_sets_the_price():
    guard = Guard(max_usd=1, prices={"dear": {"input": 2000, "output": 0}})
    agent = sdk_agent(Script([ORDER]), [get_order])
    agent.model, model = "gpt-4o-mini", agent.model
    model.model = "dear"
    result = play(oa.Runner.run(guarded(guard, agent), "Go", run_config=oa.RunConfig(model=model)))
    assert "it spent $2," in result.final_output


def test_an_autogen_agent_with_structured_output_raises_the_reason():
    with pytest.raises(RunStopped, match="kept calling get_order"):
        play(assistant(Guard(), LOOP, [get_order], max_tool_iterations=9, output_content_type=Answer).run(task="Go"))


@pytest.mark.parametrize("size", [2, 99])
def test_an_autogen_loop_is_caught_when_messages_are_dropped_or_copied(size):
    context = BufferedChatCompletionContext(size)
    agent = assistant(Guard(), Endless([ORDER]), [get_order], max_tool_iterations=9, model_context=context)
    result = play(agent.run(task=MultiModalMessage(content=["Go"], source="user")))
    assert result.messages[-1].content.startswith(STOPPED)


def test_a_teammate_with_ever_new_words_is_no_person():
    class Talker(AutoGenModel):
        async def create(self, messages, **options):
            return (await super().create(messages)).model_copy(update={"content": f"Remark {len(messages)}"})

    members = [assistant(Guard(), LOOP, [get_order]), AssistantAgent("talker", Talker(Script()))]
    team = RoundRobinGroupChat(members, termination_condition=GuardTermination() | MaxMessageTermination(30))
    assert play(team.run(task="Go")).stop_reason.startswith(STOPPED)
