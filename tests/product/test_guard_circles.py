"""The guard tells a model that goes in circles, and ends the run only if it goes on."""

import itertools
import json
from types import SimpleNamespace

import agents as oa
import pytest
from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.conditions import MaxMessageTermination
from autogen_agentchat.teams import RoundRobinGroupChat, Swarm
from hypothesis import given
from hypothesis import strategies as st
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.graph import END, START, MessagesState, StateGraph

from loopwatch import Guard, RunStopped
from loopwatch.autogen import GuardTermination
from loopwatch.langgraph import GraphGuard
from tests.alerts.rules.test_agent_loop import prose
from tests.support.scenes import (
    assistant,
    comparable,
    graph,
    guarded,
    langchain_agent,
    parts,
    play,
    pydantic_agent,
    sdk_agent,
    task,
)
from tests.support.scripts import AutoGenModel, LangChainModel, OpenAIModel, Script
from tests.support.story import Story, fired

STOPPED, NOTICE = "Stopped by Loopwatch: ", "Notice from Loopwatch"
NOTHING = "No results."
WORDINGS = [" ".join(words) for words in itertools.permutations(["refund", "policy", "damaged", "goods"])]
REWORDED = [("search", {"query": words}) for words in WORDINGS]
THANKS = "Thank you so much, it was a pleasure to work with you."


class Steady(Script):
    """Takes its turns one after another, whatever the history holds, and notes in which it was shown a notice."""

    def __init__(self, calls):
        super().__init__(*([call] for call in calls))
        self.served, self.told = 0, []

    def calls(self, turn, history):
        self.served += 1
        self.told += [self.served] if NOTICE in repr(history) else []
        return super().calls(self.served - 1, history)


class ReadsInstructions(OpenAIModel):
    async def get_response(self, system_instructions, input, *args, **kwargs):
        shown = [*input, {"role": "system", "content": system_instructions}]
        return await super().get_response(system_instructions, shown, *args, **kwargs)


async def search(query: str) -> str:
    """Search."""
    return NOTHING


async def get_page(id: int) -> str:
    """Read a page."""
    return f"Page {id} is about lamps."


TOOLS, STEPS = [search, get_page], {"recursion_limit": 99}


async def in_autogen(guard, script, **options):
    agent = assistant(guard, script, TOOLS, max_tool_iterations=40, **options)
    return (await agent.run(task="Go")).messages[-1].to_text(), await agent.save_state()


async def in_langgraph(guard, script, build=langchain_agent):
    messages = (await build(guard, script, TOOLS).ainvoke(task(), STEPS))["messages"]
    return messages[-1].content, messages


async def in_pydantic_ai(guard, script):
    result = await pydantic_agent(guard, script, TOOLS).run("Go")
    return result.output, [message.parts for message in result.all_messages()]  # a notice does cost tokens


async def in_openai_agents(guard, script):
    agent = sdk_agent(script, TOOLS).clone(model=ReadsInstructions(script))
    result = await oa.Runner.run(guarded(guard, agent), "Go", max_turns=40)
    return result.final_output, result.to_input_list()


FRAMEWORKS = {
    "autogen": in_autogen,
    "autogen streaming": lambda *given: in_autogen(*given, model_client_stream=True),
    "langgraph": in_langgraph,
    "langgraph by hand": lambda *given: in_langgraph(*given, build=graph),
    "pydantic_ai": in_pydantic_ai,
    "openai_agents": in_openai_agents,
}
in_each_framework = pytest.mark.parametrize("run", FRAMEWORKS.values(), ids=FRAMEWORKS)


@in_each_framework
def test_reworded_calls_get_a_notice_and_then_end_the_run(run):
    answer, history = play(run(Guard(), script := Steady(REWORDED)))
    assert answer.startswith(f"{STOPPED}the model kept asking for the same thing")
    assert script.told[:3] == [7, 8, 9] and script.served <= 10
    assert NOTICE not in repr(history)


@in_each_framework
def test_a_model_that_heeds_the_notice_ends_as_with_no_guard(run):
    calls = [*REWORDED[:7], ("get_page", {"id": 1}), *REWORDED[7:10]]
    assert comparable(play(run(Guard(), script := Steady(calls)))) == comparable(play(run(None, Steady(calls))))
    assert script.told == [7, 8]


@in_each_framework
def test_observing_a_circle_only_logs(run, caplog):
    answer, _ = play(run(Guard(observe=True), script := Steady(REWORDED[:11])))
    assert (script.served, script.told, STOPPED in answer) == (12, [], False)
    assert caplog.text.count("would tell the model") == caplog.text.count("would stop the run") == 1


def swarm(guard, planner, worker):
    members = [
        assistant(guard, planner, TOOLS, "planner", handoffs=["worker"], max_tool_iterations=5),
        assistant(guard, worker, TOOLS, "worker", handoffs=["planner"], max_tool_iterations=5),
    ]
    team = Swarm(members, termination_condition=GuardTermination() | MaxMessageTermination(18))
    return play(team.run(task="Go")).stop_reason


def hand_offs(guard, planner, worker):
    agents = [
        sdk_agent(script, TOOLS, name).clone(model=ReadsInstructions(script))
        for name, script in (("planner", planner), ("worker", worker))
    ]
    agents[0].handoffs, agents[1].handoffs = [agents[1]], [oa.handoff(agents[0])]
    return play(oa.Runner.run(guarded(guard, agents[0]), "Go", max_turns=40)).final_output


TO_WORKER, TO_PLANNER = ("transfer_to_worker", {}), ("transfer_to_planner", {})


@pytest.mark.parametrize("team", [swarm, hand_offs])
def test_a_hand_off_cycle_is_told_and_ended(team):
    planner, worker = Steady([TO_WORKER] * 20), Steady([TO_PLANNER] * 20)
    assert team(Guard(), planner, worker).startswith(f"{STOPPED}the agents kept handing")
    assert planner.told and worker.told and planner.served + worker.served <= 11


@pytest.mark.parametrize("team", [swarm, hand_offs])
def test_hand_offs_with_work_between_are_left_alone(team):
    jobs = [call for id in range(9) for call in (("get_page", {"id": id}), TO_PLANNER)]
    planner, worker = Steady([TO_WORKER] * 9), Steady(jobs)
    assert STOPPED not in team(Guard(), planner, worker)
    assert planner.told + worker.told == [] and worker.served >= 16


class Talker(AutoGenModel):
    def __init__(self, lines):
        super().__init__(Steady([]))
        self.lines = lines

    async def create(self, messages, **options):
        return (await super().create(messages)).model_copy(update={"content": next(self.lines)})


@pytest.mark.parametrize(
    ("lines", "is_stopped"), [(itertools.repeat(THANKS), True), (map("I offer ${}.".format, itertools.count()), False)]
)
def test_a_team_that_only_thanks_itself_is_ended_and_one_that_bargains_is_not(lines, is_stopped):
    models = {name: Talker(lines) for name in ("writer", "critic")}
    members = [AssistantAgent(name, **parts(Guard(), model, [])) for name, model in models.items()]
    team = RoundRobinGroupChat(members, termination_condition=GuardTermination() | MaxMessageTermination(24))

    async def twice():  # a new task starts afresh
        return [await team.run(task="Go") for _ in range(2)]

    for result in play(twice()):
        assert result.stop_reason.startswith(f"{STOPPED}the talk") == is_stopped
        assert len(result.messages) > 9 and NOTICE not in repr(result.messages)
    assert all(bool(model.script.told) == is_stopped for model in models.values())


@pytest.mark.parametrize("kind", [AIMessage, HumanMessage])
def test_two_nodes_that_talk_in_circles_and_hand_their_whole_history_back(kind):
    def talk(state):
        LangChainModel(script=script).invoke(state["messages"])
        return {"messages": [*state["messages"], AIMessage(THANKS), kind(THANKS)]}

    script, hooks, built = Steady([]), GraphGuard(), StateGraph(MessagesState)
    for name, other in ("ab", "ba"):
        built.add_node(name, hooks.model_node(talk))
        built.add_conditional_edges(name, lambda state, to=other: END if STOPPED in state["messages"][-1].text else to)
    messages = built.add_edge(START, "a").compile().invoke(task(), STEPS)["messages"]
    assert len(script.told) == 3 and STOPPED in messages[-1].text and NOTICE not in repr(messages)


def test_an_agent_that_hands_its_own_task_down_is_told_to_do_it_itself():
    class Delegates(Script):
        def calls(self, turn, history):
            return [] if turn else super().calls(0, history)

    async def delegate(task: str) -> str:
        started.append(task)
        return (await agent.run(task)).output

    started = []
    script = Delegates([("delegate", {"task": "research the history of lamps and write a summary"})])
    agent = pydantic_agent(Guard(), script, [delegate])
    assert "Do the work yourself" in play(agent.run("Go")).output
    assert len(started) == 3


def test_a_walk_down_a_tree_is_no_recursion():
    guard = Guard()

    @guard.tool
    def delegate(task):
        guard.fresh().before_model_call()
        return "done" if task.count("/") > 8 else delegate(f"{task}/part")

    assert delegate("sum up the files that are in src") == "done"


def by_hand(guard, turns, *, shows_messages=True):
    """For each turn of (tool, arguments, result, page): "+" ran, "n" ran after a notice, "-" refused, "!" stopped."""
    messages, marks = [{"role": "user", "content": "Go"}], ""
    for tool, arguments, result, *page in turns:
        try:
            notice = guard.before_model_call(messages if shows_messages else None)
            answer = guard.call(tool, arguments, lambda result=result: result)
        except RunStopped:
            return f"{marks}!"
        marks += "-" if answer != result else "n" if notice else "+"
        call = {"id": "call_0", "function": {"name": tool, "arguments": json.dumps(arguments)}}
        messages += [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": str(answer)}]
        messages += [{"role": "user", "content": each} for each in page]
    return marks


SEARCHES = [(*call, NOTHING) for call in REWORDED]


def picture(n):
    return [{"type": "image_url", "image_url": {"url": f"data:image/png;base64,AAA{n}"}}]


@pytest.mark.parametrize(
    ("turns", "options", "marks"),
    [
        (SEARCHES, {}, "++++++nnn!"),
        (SEARCHES, {"circles": {"reworded": 3, "grace": 1}}, "++++n!"),
        (SEARCHES, {"circles": False}, "+" * 24),
        (SEARCHES, {"ignore": ["search"]}, "+" * 24),
        ([("search", {"q": "how to sleep 8 hours"}, NOTHING)] * 15, {}, "++--!"),
        ([("scroll", {}, "ok", f"Posts about {topic}") for topic in "abcdefgh"], {}, "+" * 8),
        ([("scroll", {}, "ok", picture(n)) for n in range(8)], {}, "+" * 8),
        ([("scroll", {}, "ok", "The end of the feed")] * 8, {}, "+++--!"),
    ],
)
def test_a_loop_of_your_own(turns, options, marks):
    assert by_hand(Guard(**options), turns) == marks


def test_a_loop_that_shows_no_messages_is_told_in_place_of_one_call():
    assert by_hand(Guard(), SEARCHES, shows_messages=False) == "++++++-nnn!"
    guard = Guard()
    answers = [guard.call(*call, lambda: NOTHING) for call in REWORDED[:7]]
    assert answers[:6] == [NOTHING] * 6 and NOTICE in answers[6]["message"]


def test_reading_the_same_after_each_compaction_is_told_and_ended():
    guard, notices = Guard(), []
    with pytest.raises(RunStopped, match="after each compaction"):
        for n in range(60):
            notices.append(guard.before_model_call([{"role": "assistant", "content": "…"}] * (1 + n % 6)))
            guard.call("read_file", {"path": f"{n % 6}.py"}, lambda n=n: f"the text of {n % 6}")
    assert sum("history was shortened" in (notice or "") for notice in notices) == 3


def look_again(guard, turns, messages):
    """Each command is new, and shows the same page. Returns the turns that had a notice."""
    told = []
    for n in range(turns):
        told += [n] if guard.before_model_call(messages) else []
        guard.call("click", {"index": n}, lambda: prose(0))
        messages += [{"role": "assistant", "content": "…"}]
    return told


def test_an_agent_that_learns_nothing_is_told_and_has_as_many_turns_again():
    guard, messages = Guard(), [{"role": "user", "content": "Go"}]
    assert look_again(guard, 21, messages) == list(range(11, 21))
    with pytest.raises(RunStopped, match="showed it nothing new"):
        guard.before_model_call(messages)


@pytest.mark.parametrize("news", ["results", "a message"])
def test_news_clears_the_notice_of_a_stall(news):
    guard, messages = Guard(), [{"role": "user", "content": "Go"}]
    assert look_again(guard, 18, messages)
    for n in range(5 * (news == "results")):
        guard.before_model_call(messages)
        guard.call("click", {"index": -n}, lambda n=n: prose(n + 1))
    messages += [{"role": "user", "content": "Now the other account"}] * (news == "a message")
    assert look_again(guard, 9, messages) == []


def test_results_that_differ_by_a_word_never_end_a_run():
    guard, messages = (
        Guard(),
        [{"role": "user", "content": "Go back to May 2020"}, {"role": "assistant", "content": "…"}],
    )
    for n in range(60):
        assert guard.before_model_call(messages) is None
        guard.call("click", {"index": n}, lambda n=n: f"{prose(0, 300)} month {n}")


@pytest.mark.parametrize("answer", ["Incorrect", "Error: no such user"])
def test_one_answer_about_many_things_never_ends_a_run(answer):
    guard, messages = Guard(), [{"role": "user", "content": "Mark these"}, {"role": "assistant", "content": "…"}]
    for n in range(60):
        assert guard.before_model_call(messages) is None
        assert guard.call("grade", {"id": n}, lambda: answer) == answer


def test_a_guard_that_sees_no_prompt_refuses_nothing_for_a_stall():
    guard = Guard()
    assert {guard.call("click", {"index": n}, lambda: prose(0)) for n in range(40)} == {prose(0)}


def test_the_guard_lets_a_passing_error_be_retried_and_a_call_block(monkeypatch):
    guard = Guard()
    answers = [guard.call("get_logs", {}, lambda: "Error: 503 Service Unavailable") for _ in range(6)]
    assert [isinstance(answer, str) for answer in answers] == [True] * 5 + [False]
    clock = itertools.count(step=6)
    monkeypatch.setattr("loopwatch.guard.gate.time", SimpleNamespace(monotonic=lambda: next(clock)))
    guard = Guard()
    assert {guard.call("read_terminal", {}, lambda: "No output.") for _ in range(10)} == {"No output."}


def test_apologies_between_circles_are_no_progress():
    guard, messages = Guard(), [{"role": "user", "content": "Go"}]
    excuses = iter(["Sorry, my mistake.", "Right, moving on now."])
    with pytest.raises(RunStopped, match="the talk"):
        for _ in range(40):
            text = next(excuses) if guard.before_model_call(messages) else THANKS
            guard.record_reply(text)
            messages.append({"role": "assistant", "content": text})
    assert next(excuses, None) is None


def test_failing_and_empty_model_calls_neither_end_a_run_nor_use_up_its_notice():
    guard = Guard()
    assert by_hand(guard, SEARCHES[:6]) == "+" * 6
    for _ in range(20):
        assert NOTICE in guard.before_model_call([])
        guard.record_reply("")


def test_copies_in_one_response_count_once_and_do_not_all_run():
    def ran(guard, copies):
        guard.before_model_call()
        return sum(guard.call(*REWORDED[0], lambda: NOTHING) == NOTHING for _ in range(copies))

    guard = Guard()
    assert [ran(Guard(), 9), *(ran(guard, 2) for _ in range(3))] == [2, 2, 2, 0]


@pytest.mark.parametrize("circles", [{"rewordings": 5}, {"chat": 1}, {"grace": 500}])
def test_limits_that_cannot_work_are_refused(circles):
    with pytest.raises(ValueError, match="circles"):
        Guard(circles=circles)


@given(st.lists(st.sampled_from("sssssspe"), max_size=20))
def test_the_guard_gives_its_first_notice_when_agent_loop_first_fires(kinds):
    turns = [
        {"s": SEARCHES[n], "p": ("get_page", {"id": n}, f"Page {n}"), "e": ("edit_file", {"n": n}, "ok")}[kind]
        for n, kind in enumerate(kinds)
    ]

    def fires(turns):
        story = Story()
        for turn in turns:
            story.call(*turn)
        return [cause for _, cause, _ in fired(story.finish())]

    told = by_hand(Guard(), [*turns, ("get_page", {"id": 99}, "The last")]).find("n")
    if told < 0:
        assert fires(turns) == []
    else:
        assert (fires(turns[: told - 1]), fires(turns[:told])) == ([], ["reworded_call"])


def test_a_notice_in_the_prompts_makes_no_second_alert():
    guard, story = Guard(), Story()
    with pytest.raises(RunStopped):
        for tool, arguments, result in SEARCHES:
            if notice := guard.before_model_call(story.prompt):
                story.user(notice)
            story.ask(tool, arguments)
            if notice:
                del story.prompt[-2]
            story.execute().tell(guard.call(tool, arguments, lambda result=result: result))
    assert [alert[:2] for alert in fired(story.end())] == [("agent_loop", "reworded_call")]
