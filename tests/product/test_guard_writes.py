"""A write runs once in a task."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import agents as oa
import pytest
from autogen_agentchat.agents import UserProxyAgent
from autogen_agentchat.conditions import MaxMessageTermination
from autogen_agentchat.teams import RoundRobinGroupChat
from autogen_core import CancellationToken
from hypothesis import given
from hypothesis import strategies as st
from langchain_core.messages import HumanMessage, ToolMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command

from loopwatch import Guard, RunStopped, SQLiteLedger
from loopwatch.langgraph import GraphGuard
from loopwatch_collector.extract.dialects.common import ARGS_HASH, PREVENTED
from loopwatch_collector.identity.hashing import Hasher
from tests.support import scenes
from tests.support.scenes import assistant, graph, guarded, langchain_agent, play, pydantic_agent, sdk_agent, task
from tests.support.scripts import LangChainModel, Script
from tests.support.story import Story, fired

STOPPED = "Stopped by Loopwatch: "
REFUND, MAIL, LOOK = ("refund", {"order_id": 17}), ("send_email", {"to": "ada"}), ("get_order", {"order_id": 17})
SET_A, SET_B = ("set_mode", {"to": "a"}), ("set_mode", {"to": "b"})
CREATE, DELETE = ("create_user", {"name": "ada"}), ("delete_user", {"name": "ada"})
PUSH, SHELL = ("push_branch", {"branch": "main"}), ("bash", {"command": "make"})
TIMEOUT, DECLINED = TimeoutError("timed out"), ValueError("402 card declined")


def executed(guard, calls):
    """For each (tool, arguments[, error]): "+" if it ran, "=" for an earlier result, "-" if refused, "!" if stopped."""
    marks = ""
    for n, (tool, arguments, *error) in enumerate(calls):

        def run(n=n, error=error):
            if error:
                raise error[0]
            return f"receipt {n}"

        try:
            answer = guard.call(tool, arguments, run)
            marks += "-" if isinstance(answer, dict) else "+" if answer == f"receipt {n}" else "="
        except RunStopped:
            marks += "!"
        except (TimeoutError, ValueError):
            marks += "+"
    return marks


@pytest.mark.parametrize(
    ("calls", "options", "marks"),
    [
        ([REFUND] * 5, {}, "+=--!"),
        ([REFUND, MAIL, LOOK, REFUND], {}, "+++="),
        ([REFUND, ("refund", {"order_id": 18})], {}, "++"),
        ([SET_A, LOOK, SET_A], {}, "++="),
        ([SET_A, SET_B, SET_A], {}, "+++"),
        ([SET_A, SHELL, SET_A], {}, "+++"),
        ([CREATE, DELETE, CREATE, DELETE], {}, "++++"),
        ([CREATE, (*DELETE, DECLINED), CREATE], {}, "++="),
        ([DELETE, ("delete_user", {"name": "bob"}), DELETE], {}, "++="),
        ([PUSH, PUSH, SHELL, PUSH], {}, "+=++"),
        ([("toggle_light", {"room": 1})] * 2, {}, "++"),
        ([("transfer_to_billing", {})] * 2, {}, "++"),
        ([("create_image", {"of": "a cat"})] * 2, {}, "++"),
        ([(*REFUND, DECLINED), REFUND], {}, "++"),
        ([(*REFUND, TIMEOUT), REFUND, LOOK, REFUND], {}, "+-++"),
        ([(*REFUND, TIMEOUT), ("get_weather", {"in": "Oslo"}), REFUND], {}, "++-"),
        ([(*REFUND, TIMEOUT), *[REFUND] * 4], {}, "+---!"),
        ([(*SET_A, TIMEOUT), SET_A], {}, "++"),
        ([("pay", {"idempotency_key": "k"}, TIMEOUT), ("pay", {"idempotency_key": "k"})], {}, "++"),
        ([REFUND] * 2, {"repeatable": ["refund"]}, "++"),
        ([REFUND] * 2, {"observe": True}, "++"),
        ([("checkout", {"cart": 1})] * 2, {"writes": ["checkout"]}, "+="),
        ([("pay", {"to": 1, "at": n}) for n in range(2)], {"ignore_arguments": {"pay": ["at"]}}, "+="),
    ],
)
def test_which_writes_run(calls, options, marks):
    assert executed(Guard(**options), calls) == marks


@given(st.lists(st.sampled_from([REFUND, MAIL, LOOK, SET_A, SET_B]), max_size=8))
def test_the_guard_holds_back_a_write_exactly_where_the_rule_would_fire(calls):
    def alerts(calls):
        story = Story()
        for n, (tool, arguments) in enumerate(calls):
            story.call(tool, arguments, f"receipt {n}")
        return [rule for rule, *_ in fired(story.finish()) if rule == "duplicate_write"]

    ran = []
    for call, mark in zip(calls, executed(Guard(repeats=20, circles=False), calls), strict=True):
        assert bool(alerts([*ran, call])) == (mark == "=")
        ran += [call] * (mark == "+")


@pytest.fixture
def refund():
    def refund(order_id: int) -> str:
        """Refund an order."""
        refund.times += 1
        time.sleep(0.03)
        return f"receipt {refund.times}"

    refund.times = 0
    return refund


def test_a_new_user_message_asks_anew_and_a_retried_prompt_or_a_sub_agents_task_does_not(refund):
    guard, again, ok = Guard(), {"role": "user", "content": "Once more."}, {"role": "assistant", "content": "Done."}
    tool, times = guard.tool(refund), []
    for messages, agent in [
        ([again], "lead"),
        ([again], "lead"),
        ([{"role": "user", "content": "Refund order 17."}], "helper"),
        ([again, ok, again], "lead"),
    ]:
        guard.before_model_call(messages, agent)
        tool(17)
        guard.judge.forget_repeats()  # so that none is refused as a loop
        times.append(refund.times)
    assert times == [1, 1, 1, 2]


def test_copies_in_threads_run_once_and_another_run_has_its_own(refund):
    guard = Guard(repeats=9)
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(guard.tool(refund), [17] * 4)) == ["receipt 1"] * 4
    assert guard.fresh().tool(refund)(17) == "receipt 2"


def test_a_cancelled_write_is_not_made_again():
    async def scene():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(guard.acall(*REFUND, asyncio.Event().wait), 0.01)
        return await guard.acall(*REFUND, asyncio.Event().wait)

    guard = Guard()
    assert play(scene())["loopwatch_guard"] == "outcome_unknown"


def test_a_stream_is_given_again_and_one_left_open_lends_nothing_to_the_next_run():
    @(guard := Guard()).tool
    def send_report(to):
        yield from ("sending", f"sent {next(count)}")

    count = iter(range(9))
    assert [list(send_report("ada")) for _ in "12"] == [["sending", "sent 0"]] * 2
    left_open = send_report("bob")
    assert next(left_open) == "sending"
    assert [each["loopwatch_guard"] for each in send_report("bob")] == ["outcome_unknown"]
    guard.fresh()
    assert list(send_report("ada")) == ["sending", "sent 2"]
    left_open.close()


async def in_autogen(guard, script, tools):
    return (await assistant(guard, script, tools, max_tool_iterations=20).run(task="Go")).messages[-1].to_text()


async def in_langchain(guard, script, tools):
    messages = (await langchain_agent(guard, script, tools).ainvoke(task()))["messages"]
    asked = [call["id"] for each in messages for call in getattr(each, "tool_calls", ())]
    assert [each.tool_call_id for each in messages if isinstance(each, ToolMessage)] == asked
    return messages[-1].content


async def in_a_graph(guard, script, tools):
    return graph(guard, script, tools).invoke(task())["messages"][-1].content


async def in_pydantic_ai(guard, script, tools):
    return (await pydantic_agent(guard, script, tools).run("Go")).output


async def in_openai_agents(guard, script, tools):
    return (await oa.Runner.run(guarded(guard, sdk_agent(script, tools)), "Go")).final_output


@pytest.fixture(params=[in_autogen, in_langchain, in_a_graph, in_pydantic_ai, in_openai_agents])
def agent(request):
    return request.param


@pytest.mark.parametrize("turns", [[[REFUND], [REFUND]], [[REFUND, REFUND]]])
def test_the_second_refund_gets_the_first_result_and_the_next_task_its_own(agent, refund, turns):
    guard = Guard()
    for n in (1, 2):
        assert (play(agent(guard, Script(*turns), [refund])).count(f"receipt {n}"), refund.times) == (2, n)


def test_a_model_that_keeps_asking_is_stopped(agent, refund):
    assert play(agent(Guard(), Script(*[[REFUND]] * 8), [refund])).startswith(STOPPED)
    assert refund.times == 1


def test_a_sub_agent_with_its_own_guard_shares_the_task(agent, refund):
    async def ask_billing() -> str:
        """Ask a colleague."""
        return await agent(Guard(), Script([REFUND]), [refund])

    if agent is in_a_graph:
        agent = in_langchain  # an async tool needs `ainvoke`
    answer = play(agent(Guard(), Script([REFUND], [("ask_billing", {})]), [refund, ask_billing]))
    assert (answer.count("receipt 1"), refund.times) == (2, 1)


def test_a_tool_that_is_guarded_twice_runs():
    @(guard := Guard(once={"refund": ["order_id"]}, wait=0)).tool
    async def refund(order_id: int) -> str:
        """Refund an order."""
        return "receipt"

    assert "receipt" in play(in_pydantic_ai(guard, Script([REFUND]), [refund]))


def test_once_holds_across_workers_and_gives_the_result_only_to_its_conversation(agent, refund, tmp_path):
    def job(conversation):
        guard = Guard(once={"refund": ["order_id"]}, ledger=SQLiteLedger(tmp_path / "db"), conversation=conversation)
        return play(agent(guard, Script([REFUND]), [refund]))

    answers = [job(conversation) for conversation in ("ada", "ada", "bob", None)]
    assert ["receipt 1" in each for each in answers] == [True, True, False, False]
    assert ("already_executed" in answers[2], refund.times) == (True, 1)


def test_an_autogen_team_refunds_once_for_each_message_from_outside(refund):
    def team(*others, messages):
        first, second = (assistant(Guard(), Script([REFUND]), [refund], name) for name in ("first", "second"))
        return RoundRobinGroupChat([first, *others, second], termination_condition=MaxMessageTermination(messages))

    async def scene():
        pair, token, times = team(messages=3), CancellationToken(), []
        for each in (pair, pair, team(UserProxyAgent("ada", input_func=lambda _: "Again."), messages=4)):
            await each.run(task="Go", cancellation_token=token)
            times.append(refund.times)
        return times

    assert play(scene()) == [1, 2, 4]


@pytest.mark.parametrize(("speaker", "times"), [("reviewer", 1), (None, 2)])
def test_a_teammates_words_in_a_graph_ask_for_nothing_anew(refund, speaker, times):
    def think(state):
        return {"messages": [LangChainModel(script=Script([REFUND])).invoke(state["messages"])]}

    hooks = GraphGuard()
    steps = [
        ("think", hooks.model_node(think)),
        ("act", hooks.tool_node([refund])),
        ("review", lambda state: {"messages": [HumanMessage("Not sure that worked.", name=speaker)]}),
        ("think_again", hooks.model_node(think)),
        ("act_again", hooks.tool_node([refund])),
    ]
    StateGraph(MessagesState).add_sequence(steps).add_edge(START, "think").compile().invoke(task())
    assert refund.times == times


def test_a_copy_stays_held_back_when_another_worker_resumes_the_graph(refund, tmp_path):
    script, saver = Script([REFUND, REFUND, ("ask", {"question": "OK?"})]), InMemorySaver()
    for given_input in (task(), Command(resume="yes")):
        app = graph(Guard(ledger=SQLiteLedger(tmp_path / "db")), script, [refund, scenes.ask], checkpointer=saver)
        state = app.invoke(given_input, scenes.thread())
    assert (state["messages"][-1].content, refund.times) == ("['receipt 1', 'receipt 1', 'yes']", 1)


def test_a_command_that_is_asked_for_again_changes_the_state_once():
    call = ("set_address", {"to": "NEW"})
    state = graph(Guard(), Script([call], [call]), [scenes.set_address]).invoke(task())
    assert (state["log"], state["messages"][-1].content.count("Changed.")) == (["NEW"], 2)


@pytest.mark.parametrize("first_has_span", [True, False])
def test_a_mark_with_no_call_id_raises_no_alert(first_has_span):
    """As a decorated function leaves it. The model is shown two refunds that succeeded."""
    story = Story()
    story.ask(*REFUND)
    if first_has_span:
        story.execute()
    story.tell("receipt")
    story.ask(*REFUND)
    mark = {ARGS_HASH: Hasher().arguments_hash(REFUND[1], whole=True), PREVENTED: "duplicate_write"}
    story.span("execute_tool refund", {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "refund"} | mark)
    story.tell("receipt")
    assert fired(story.finish()) == []


@pytest.mark.parametrize(
    ("named", "called", "warns"),
    [
        ("refnud", ["refund"], True),
        ("refund", ["refund_order"], True),
        ("sendEmail", ["send_email"], True),
        ("charge", ["get_charge", "cancel_order"], False),
        ("send_fax", ["send_fax", "send_faxes"], False),
    ],
)
def test_a_name_in_once_that_nearly_matches_a_tool_is_pointed_out(caplog, named, called, warns):
    guard = Guard(once={named: ["order_id"]})
    for tool in called:
        guard.fresh().call(tool, {"order_id": 17}, lambda: "Done.")
    assert caplog.text.count(f"`once` names {named!r}") == warns
