from tests.support.servers import ROOT

TESTS = """
import asyncio
from tests.support.agents import Shop, autogen, openai_by_hand

def test_loops(loopwatch):
    asyncio.run(autogen({loop!r}, Shop()))

def test_loops_by_hand(loopwatch):
    asyncio.run(openai_by_hand({by_hand!r}, Shop()))

def test_healthy(loopwatch):
    asyncio.run(autogen({healthy!r}, Shop()))
    assert [len(trace.turns) for trace in loopwatch.report().traces if trace.turns] == [5]

def test_allowed(loopwatch):
    loopwatch.allow("duplicate_id")
    asyncio.run(autogen({dup_id!r}, Shop()))

def test_tuned(loopwatch):
    asyncio.run(autogen({pingpong!r}, Shop()))

def test_sees_nothing(loopwatch):
    pass

def test_without_the_fixture():
    asyncio.run(autogen({error_loop!r}, Shop()))
"""


def test_the_fixture_fails_a_test_whose_agent_loops(pytester, model, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    pytester.makepyfile(
        TESTS.format(
            by_hand=model.url("loop"),
            **{name: model.url(name) for name in ("loop", "healthy", "dup_id", "pingpong", "error_loop")},
        )
    )
    pytester.makefile(".yaml", loopwatch="rules: {tool_loop: {rounds: 4}}")
    result = pytester.runpytest_subprocess()
    result.assert_outcomes(passed=4, failed=3)
    result.stdout.fnmatch_lines(
        [
            "*_ test_loops _*",
            "tool_loop in *: lookup_orders was called 5 times in a row*",
            "  cause  no_progress*",
            "  fix *",
        ]
    )
    result.stdout.fnmatch_lines(["*_ test_loops_by_hand _*", "tool_loop in *", "*_ test_sees_nothing _*"])
    result.stdout.fnmatch_lines(["*_ test_sees_nothing _*", "*saw no model or tool call*"])
