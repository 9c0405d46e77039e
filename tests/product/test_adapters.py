"""The guard in each real framework."""

import asyncio
from functools import partial

import pytest
from agents import ModelBehaviorError
from autogen_agentchat.conditions import MaxMessageTermination
from autogen_agentchat.teams import RoundRobinGroupChat

from loopwatch import Guard
from loopwatch.autogen import GuardTermination
from tests.support import agents
from tests.support.agents import Shop, autogen_agent

AGENTS = {name: getattr(agents, name) for name in agents.FRAMEWORKS} | {
    "autogen streaming": partial(agents.autogen, stream=True, usage=False),
    "langgraph by hand": partial(agents.langgraph, own_graph=True),
}
STOPPED = "Stopped by Loopwatch: "


@pytest.fixture(params=AGENTS)
def run(request, model):
    def run(scenario, **options):
        url, shop = model.url(scenario), Shop()
        answer = asyncio.run(asyncio.wait_for(AGENTS[request.param](url, shop, Guard(**options)), 60))
        return len(shop.executed), model.calls_served(url), answer

    return run


def test_a_long_loop_executes_twice_and_ends_with_the_reason(run):
    executed, model_calls, answer = run("long_loop")
    assert (executed, model_calls) == (2, 4)
    assert answer.startswith(f"{STOPPED}the model kept calling lookup_orders")


def test_a_cycle_ends_too(run):
    assert run("pingpong")[:2] == (4, 6)


def test_a_repeated_id_executes_once(run):
    assert run("dup_id") == (1, 2, "Done.")


@pytest.mark.parametrize(
    ("scenario", "executed", "model_calls"), [("healthy", 4, 5), ("parallel", 3, 2), ("reused_id", 4, 5)]
)
def test_honest_runs_are_untouched(run, request, scenario, executed, model_calls):
    if (request.node.callspec.params["run"], scenario) == ("openai_agents", "reused_id"):
        with pytest.raises(ModelBehaviorError, match="reused a completed tool call ID"):  # as it does with no guard
            run(scenario)
    else:
        assert run(scenario) == (executed, model_calls, "Done.")


@pytest.mark.parametrize("budget", [{"max_model_calls": 2}, {"max_tokens": 2000}, {"max_usd": 0.0003}])
def test_a_budget_ends_the_run(run, budget):
    _, model_calls, answer = run("healthy", **budget)
    assert model_calls == 2
    assert answer.startswith(STOPPED) and "budget" in answer


def test_cached_tokens_count_at_their_own_price(run):
    """Of 1,000 tokens at a dollar each, 800 are cached and free."""
    prices = {agents.MODEL: {"input": 1e6, "output": 0, "cache_read": 0}}
    assert "it spent $200," in run("cached_tokens", max_usd=1, prices=prices)[2]


def test_observing_changes_nothing(run):
    assert run("loop", observe=True) == (5, 6, "Done.")


def test_an_autogen_agent_gets_a_fresh_count_for_each_task(model):
    async def two_tasks():
        agent = autogen_agent(model.url("long_loop"), shop, Guard())
        return [(await agent.run(task="The same words.")).messages[-1].to_text() for _ in range(2)]

    shop = Shop()
    assert all(answer.startswith(STOPPED) for answer in asyncio.run(two_tasks()))
    assert len(shop.executed) == 4


def test_a_team_is_stopped_although_its_members_speak_as_users(model):
    async def team_run():
        looper = autogen_agent(model.url("long_loop"), shop, Guard(), max_tool_iterations=1)
        talker = autogen_agent(model.url("cached_tokens"), Shop(), name="talker")
        ending = GuardTermination() | MaxMessageTermination(60)
        return await RoundRobinGroupChat([looper, talker], termination_condition=ending).run(task="Find it.")

    shop = Shop()
    assert asyncio.run(team_run()).stop_reason.startswith(STOPPED)
    assert len(shop.executed) == 2
