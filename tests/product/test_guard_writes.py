"""A write runs once in a task."""

import asyncio
import re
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
from langchain_core.messages import HumanMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command
from pydantic import BaseModel

from loopwatch import Guard, RunStopped, SQLiteLedger
from loopwatch.langgraph import GraphGuard
from loopwatch_collector.extract.dialects.common import ARGS_HASH, PREVENTED
from loopwatch_collector.identity.hashing import Hasher
from tests.support import scenes
from tests.support.guarded_agents import EVERYWHERE, FRAMEWORKS, in_openai_agents, in_pydantic_ai
from tests.support.scenes import assistant, graph, play, task
from tests.support.scripts import LangChainModel, Script
from tests.support.story import Story, fired, report

STOPPED = "Stopped by Loopwatch: "
REFUND, MAIL, LOOK = ("refund", {"order_id": 17}), ("send_email", {"to": "ada"}), ("get_order", {"order_id": 17})
SET_A, SET_B = ("set_mode", {"to": "a"}), ("set_mode", {"to": "b"})
CREATE, DELETE = ("create_user", {"name": "ada"}), ("delete_user", {"name": "ada"})
PUSH, SHELL = ("push_branch", {"branch": "main"}), ("bash", {"command": "make"})
TIMEOUT, DECLINED = TimeoutError("timed out"), ValueError("402 card declined")


def executed(guard, calls):
    """For each (tool, arguments[, error]): "+" if it ran, "=" if it was held back with the first result quoted, "?" if
    it was told that asking again runs it, "-" if it was refused in another way, and "!" if the run was stopped."""
    marks = ""
    for n, (tool, arguments, *error) in enumerate(calls):

        def run(n=n, tool=tool, error=error):
            if error:
                raise error[0]
            return "open" if tool == LOOK[0] else f"receipt {n}"

        try:
            answer = guard.call(tool, arguments, run)
            if isinstance(answer, str):
                assert answer in ("open", f"receipt {n}")
                marks += "+"
            else:
                assert answer["executed"] is False and answer["message"].startswith("Not run")
                marks += "?" if answer["retryable"] else "=" if "first_result" in answer else "-"
        except RunStopped:
            marks += "!"
        except (TimeoutError, ValueError):
            marks += "+"
    return marks


@pytest.mark.parametrize(
    ("calls", "options", "marks"),
    [
        ([REFUND] * 5, {}, "+=--!"),
        ([REFUND, MAIL, LOOK, REFUND], {}, "+++?"),
        ([REFUND, LOOK, REFUND, REFUND, REFUND], {}, "++?+="),
        ([LOOK, REFUND, LOOK, REFUND], {}, "+++="),
        ([REFUND, REFUND, REFUND, MAIL, REFUND, REFUND], {}, "+=-+?+"),
        ([REFUND, ("refund", {"order_id": 18})], {}, "++"),
        ([SET_A, SET_B, SET_A, SET_A, SET_B], {}, "++?++"),
        ([SET_A, SHELL, SET_A, SET_A], {}, "++?+"),
        ([SET_A, SHELL, SET_A, SET_A], {"ignore": ["bash"]}, "++?+"),
        ([CREATE, DELETE, CREATE, CREATE, DELETE, DELETE], {}, "++?+?+"),
        ([CREATE, (*DELETE, DECLINED), CREATE], {}, "++="),
        ([PUSH, PUSH, SHELL, PUSH, PUSH, ("bash", {"command": "fix"}), PUSH], {}, "+=+?+++"),
        ([REFUND, MAIL, REFUND, REFUND], {"once": {"refund": ["order_id"]}}, "++=="),
        ([(*CREATE, TIMEOUT), SHELL, CREATE, CREATE], {}, "++?+"),
        ([(*REFUND, TIMEOUT), SHELL, REFUND, REFUND], {}, "++--"),
        ([("send_keys", {"keys": "ArrowDown"})] * 4, {}, "++++"),
        ([("send_request", {"method": "GET", "url": "/"})] * 4, {}, "++++"),
        ([("send_request", {"method": "POST", "url": "/"})] * 2, {}, "+="),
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


@given(st.lists(st.sampled_from([REFUND, MAIL, LOOK, SET_A, SET_B, CREATE, DELETE, PUSH, SHELL]), max_size=8))
def test_the_guard_and_the_rule_agree(calls):
    """A write that the guard holds back for good would alert. One that alerts runs only if the model has meant it."""

    def duplicates(calls):
        story = Story()
        for n, (tool, arguments) in enumerate(calls):
            story.call(tool, arguments, "open" if tool == LOOK[0] else f"receipt {n}")
        return sum(len(each.evidence.spans) for each in report(story.finish()).alerts if each.rule == "duplicate_write")

    ran, asked = [], set()
    for call, mark in zip(calls, executed(Guard(repeats=20, circles=False), calls), strict=True):
        alerts = duplicates([*ran, call]) > duplicates(ran)
        assert alerts if mark == "=" else not alerts or mark == "?" or call[0] in asked
        ran += [call] * (mark == "+")
        asked |= {call[0]} if mark == "?" else set()


@pytest.mark.parametrize("agent", EVERYWHERE)
def test_a_payment_that_was_declined_in_plain_words_runs_after_a_top_up(agent):
    funds = []

    def pay(amount: int) -> str:
        """Pay."""
        return f"Paid {funds.pop()}" if funds else "Not enough funds"

    def top_up(amount: int) -> str:
        """Add funds."""
        funds.append(amount)
        return "OK"

    paying = [("pay", {"amount": 5})]
    told = play(agent(Guard(), Script(paying, [("top_up", {"amount": 5})], paying, paying), [pay, top_up]))
    assert re.search("Not enough funds.*OK.*Not run.*it will run.*Not enough funds.*Paid 5", told)


@pytest.mark.parametrize("agent", EVERYWHERE)
def test_a_copy_in_the_same_response_has_not_asked_again(agent, refund):
    def send_email(to: str) -> str:
        """Send an email."""
        return "Sent."

    told = play(agent(Guard(), Script([REFUND], [MAIL], [REFUND, REFUND]), [refund, send_email]))
    assert (told.count("it will run"), refund.times) == (2, 1)


def test_what_one_agent_was_told_lets_no_other_repeat_the_write(refund):
    guard = Guard()
    for agent, call in [("lead", REFUND), ("lead", MAIL), ("lead", REFUND), ("helper", REFUND)]:
        guard.before_model_call(agent=agent)
        answer = guard.call(*call, lambda: "Done.")
    assert answer["retryable"] is True


def test_a_guard_that_is_kept_for_many_messages_runs_each_write_that_is_meant(refund):
    guard = Guard()
    tool = guard.tool(refund)
    for message in range(1, 7):
        guard.before_model_call()
        if isinstance(answer := tool(17), dict):
            assert (message, answer["retryable"], answer["first_result"]) == (2, True, "receipt 1")
            guard.before_model_call()
            answer = tool(17)
        assert answer == f"receipt {message}"
        guard.before_model_call()  # the model answers the user


def test_a_guard_that_hears_of_no_model_call_takes_a_pause_for_a_new_message(monkeypatch):
    guard, now, marks = Guard(), time.monotonic(), []
    for minutes in (0, 2, 4, 6):
        monkeypatch.setattr(time, "monotonic", lambda minutes=minutes: now + 60 * minutes)
        marks.append(executed(guard, [REFUND] * 2))
    assert marks == ["+=", "?+", "+=", "+="]


def test_a_tool_with_a_typed_result_is_refused_without_failing_the_run():
    class Receipt(BaseModel):
        number: int

    def refund(order_id: int) -> Receipt:
        """Refund an order."""
        return Receipt(number=41)

    for agent, tool in [(in_openai_agents, oa.function_tool(refund, output_type=Receipt)), (in_pydantic_ai, refund)]:
        assert re.search(
            "41.*Not run.*first_result.*41.*Not run", play(agent(Guard(), Script(*[[REFUND]] * 3), [tool]))
        )


def test_an_object_that_is_awaited_gives_its_refusal_in_the_same_way():
    class Refund:
        async def __call__(self, order_id):
            return "receipt"

    guard = Guard(once={"Refund": ["order_id"]})
    first, second = (play(guard.fresh().tool(Refund())(17)) for _ in "12")
    assert (first, second["loopwatch_guard"]) == ("receipt", "already_executed")


def test_a_long_first_result_is_cut():
    guard = Guard()
    _, answer = (guard.call(*MAIL, lambda: "x" * 10**6) for _ in "12")
    assert len(str(answer)) < 3000 and answer["first_result"].endswith("x… (cut)")


def test_a_generator_that_has_never_run_here_yields_its_refusal():
    def send_report(to):
        yield "sent"

    async def stream_report(to):
        yield "sent"

    async def read(stream):
        return [each async for each in stream]

    guard = Guard(once={"send_report": ["to"], "stream_report": ["to"]})
    for function, items_of in [(send_report, list), (stream_report, lambda stream: play(read(stream)))]:
        first, [second] = (items_of(guard.fresh().tool(function)("ada")) for _ in "12")
        assert (first, second["loopwatch_guard"]) == (["sent"], "already_executed")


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
        guard.detector.forget_repeats()  # so that none is refused as a loop
        times.append(refund.times)
    assert times == [1, 1, 1, 2]


def test_copies_in_threads_run_once_and_another_run_has_its_own(refund):
    guard = Guard(repeats=9)
    with ThreadPoolExecutor() as pool:
        result, *copies = sorted(pool.map(guard.tool(refund), [17] * 4), key=lambda each: isinstance(each, dict))
    assert [result, *(each["first_result"] for each in copies)] == ["receipt 1"] * 4
    assert guard.fresh().tool(refund)(17) == "receipt 2"


def test_a_cancelled_write_is_not_made_again():
    async def scene():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(guard.acall(*REFUND, asyncio.Event().wait), 0.01)
        return await guard.acall(*REFUND, asyncio.Event().wait)

    guard = Guard()
    assert play(scene())["loopwatch_guard"] == "outcome_unknown"


def test_a_stream_is_quoted_and_one_left_open_lends_nothing_to_the_next_run():
    @(guard := Guard()).tool
    def send_report(to):
        yield from ("sending", f"sent {next(count)}")

    count = iter(range(9))
    assert list(send_report("ada")) == ["sending", "sent 0"]
    assert [each["first_result"] for each in send_report("ada")] == ['["sending", "sent 0"]']
    left_open = send_report("bob")
    assert next(left_open) == "sending"
    assert [each["loopwatch_guard"] for each in send_report("bob")] == ["outcome_unknown"]
    guard.fresh()
    assert list(send_report("ada")) == ["sending", "sent 2"]
    left_open.close()


@pytest.fixture(params=FRAMEWORKS)
def agent(request):
    return request.param


@pytest.mark.parametrize("turns", [[[REFUND], [REFUND]], [[REFUND, REFUND]]])
def test_the_second_refund_is_told_as_not_run_and_the_next_task_has_its_own(agent, refund, turns):
    guard = Guard()
    for n in (1, 2):
        told = play(agent(guard, Script(*turns), [refund]))
        assert (told.count(f"receipt {n}"), told.count("Not run"), refund.times) == (2, 1, n)


def test_a_model_that_keeps_asking_is_stopped(agent, refund):
    assert play(agent(Guard(), Script(*[[REFUND]] * 8), [refund])).startswith(STOPPED)
    assert refund.times == 1


def test_a_sub_agent_with_its_own_guard_shares_the_task(agent, refund):
    async def ask_billing() -> str:
        """Ask a colleague."""
        return await agent(Guard(), Script([REFUND]), [refund])

    answer = play(agent(Guard(), Script([REFUND], [("ask_billing", {})]), [refund, ask_billing]))
    assert (answer.count("receipt 1"), "it will run" in answer, refund.times) == (2, False, 1)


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
    assert ["Not run" in each for each in answers] == [False, True, True, True]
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
    told = state["messages"][-1].content
    assert (told.count("receipt 1"), told.count("Not run"), told.endswith("'yes']"), refund.times) == (2, 1, True, 1)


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
