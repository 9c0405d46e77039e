"""What the guard holds is bounded in bytes, and goes when its run is over."""

import gc
import itertools
import tracemalloc

import agents as oa
import pytest
from langgraph.checkpoint.memory import InMemorySaver

from loopwatch import Guard
from loopwatch.guard import kept_results
from loopwatch.guard.adapters import langgraph_runs
from tests.support.scenes import assistant, guarded, langchain_agent, play, pydantic_agent, sdk_agent, task, thread
from tests.support.scripts import Script

MEGABYTE = 2**20
SCRIPT = Script([("create_report", {})])
numbers = itertools.count()


def create_report() -> str:
    """Make a report."""
    return str(next(numbers)).ljust(MEGABYTE // 2)


def megabytes_held_by(work):
    tracemalloc.start()
    try:
        work()
        gc.collect()
        return tracemalloc.get_traced_memory()[0] / MEGABYTE
    finally:
        tracemalloc.stop()


def call_id(n):
    return f"call_Jq3fA81xZk0pLm2nQr5s{n:04}"


def serve_autogen(guard):
    agent = assistant(guard, SCRIPT, [create_report], max_tool_iterations=3)
    return lambda: (play(agent.run(task="Go")), play(agent.on_reset(None)))


def serve_langgraph(guard):
    agent = langchain_agent(guard, SCRIPT, [create_report])
    return lambda: agent.invoke(task())


def serve_pydantic_ai(guard):
    agent = pydantic_agent(guard, SCRIPT, [create_report])
    return lambda: play(agent.run("Go"))


def serve_openai_agents(guard):
    agent = guarded(guard, sdk_agent(SCRIPT, [create_report]))
    return lambda: play(oa.Runner.run(agent, "Go"))


def serve_own_loop(guard):
    return lambda: guard.fresh().call("create_report", {}, create_report, call_id(0))


@pytest.mark.parametrize(
    "serve", [serve_autogen, serve_langgraph, serve_pydantic_ai, serve_openai_agents, serve_own_loop]
)
def test_the_results_of_finished_runs_are_freed(serve):
    run = serve(Guard())
    run()

    def twelve_runs():
        for _ in range(12):
            run()

    assert megabytes_held_by(twelve_runs) < 3  # of 6; the last may stay until the next begins


class Page:
    def __init__(self):
        self.text = create_report()


@pytest.mark.parametrize("make", [create_report, lambda: {"rows": [(create_report().encode(),)]}, Page])
def test_a_long_conversation_keeps_its_latest_results_and_never_runs_an_older_call_again(make, monkeypatch):
    monkeypatch.setattr(kept_results, "MAX_BYTES", 2 * MEGABYTE)
    guard = Guard(conversation="ada")

    def ask(n, run):
        return guard.fresh("ada").call("get", {"n": n}, run, call_id(n))

    assert megabytes_held_by(lambda: all(ask(n, make) for n in range(12))) < 3
    assert "Not run" not in str(ask(11, pytest.fail))
    assert ask(0, pytest.fail)["loopwatch_guard"] == "already_executed"


def test_a_once_write_stays_done_when_its_result_is_too_large_to_keep(monkeypatch):
    monkeypatch.setattr(kept_results, "MAX_BYTES", MEGABYTE // 4)
    guard = Guard(once={"refund": ["order_id"]})
    _, second = (guard.fresh("ada").call("refund", {"order_id": 1}, create_report) for _ in "12")
    assert second["loopwatch_guard"] == "already_executed"


def test_a_long_stream_is_not_held():
    @Guard().tool
    def export():
        yield from (create_report() for _ in range(20))

    stream = export()
    assert megabytes_held_by(lambda: all(itertools.islice(stream, 19))) < 3


@pytest.mark.slow
def test_threads_that_wait_to_be_resumed_are_bounded(monkeypatch):
    def runs_held():
        gc.collect()
        return sum(type(each) is langgraph_runs.GraphRun for each in gc.get_objects())

    monkeypatch.setattr(langgraph_runs, "MAX_IDLE_NODES", 4)
    before, agent = runs_held(), langchain_agent(Guard(), Script(), [create_report], checkpointer=InMemorySaver())
    for n in range(12):
        agent.invoke(task(), thread(n))
    gc.collect()
    agent.invoke(task(), thread("last"))
    assert runs_held() - before == 5
