import asyncio
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis
from hypothesis import given
from hypothesis import strategies as st

from loopwatch import Guard, RedisLedger, RunStopped, SQLiteLedger
from tests.support.programs import program
from tests.support.servers import free_port
from tests.support.story import Story, fired

CALL_ID = "call_Jq3fA81xZk0pLm2nQr5sTu7v"


def ran(guard, calls):
    """For each (tool, arguments, result): "+" if it ran, "-" if refused, "!" once the run has been stopped."""
    marks = ""
    for tool, arguments, result in calls:
        try:
            marks += "+" if guard.call(tool, arguments, lambda result=result: result) == result else "-"
        except RunStopped:
            marks += "!"
    return marks


A, B = ("get", {"n": 1}, "a"), ("get", {"n": 2}, "b")


@pytest.mark.parametrize(
    ("calls", "options", "marks"),
    [
        ([A] * 5, {}, "++--!"),
        ([A] * 5, {"repeats": 4}, "+++--"),
        ([A, A, A, B, B], {}, "++-++"),
        ([A, B] * 4, {}, "++++--!!"),
        ([("get", {}, f"page {n}") for n in range(21)], {}, "+" * 19 + "--"),
        ([("get", {}, {"status": "pending"})] * 20, {}, "+" * 19 + "-"),
        ([A, ("sleep", {}, "ok")] * 6, {}, "+" * 12),
        ([A] * 6, {"polls": "get"}, "+" * 6),
        ([A] * 30, {"ignore": ["get"]}, "+" * 30),
        ([("send_email", {}, n) for n in range(3)], {}, "++-"),
        ([("get", {"q": 1, "nonce": n}, "a") for n in range(3)], {"ignore_arguments": {"get": ["nonce"]}}, "++-"),
        ([each for n in range(9) for each in (("edit_file", {"n": n}, "ok"), A)], {}, "+" * 18),
        ([("get", {}, None)] * 3, {}, "++-"),
    ],
)
def test_what_is_refused(calls, options, marks):
    assert ran(Guard(**options), calls) == marks


@given(st.lists(st.sampled_from([A, B, ("get", {"n": 3}, "c"), ("edit_file", {}, "ok")]), max_size=25))
def test_what_the_guard_lets_through_is_never_a_tool_loop(calls):
    story = Story()
    for call, mark in zip(calls, ran(Guard(), calls), strict=True):
        if mark == "+":
            story.call(*call)
    assert fired(story.finish(), rules={"duplicate_write": False}) == []


def test_the_refusal_tells_the_model_what_to_do_and_a_fresh_guard_starts_over():
    guard = Guard()

    @guard.tool
    async def search(query, limit=3):
        return "nothing"

    answers = [asyncio.run(each) for each in (search("a"), search(query="a"), search("a"))]
    assert answers[:2] == ["nothing"] * 2
    assert answers[2].items() >= {"loopwatch_guard": "repeated_call", "executed": False, "retryable": False}.items()
    assert "try something different" in answers[2]["message"]
    assert ran(guard.fresh(), [("search", {"query": "a"}, "nothing")] * 2) == "++"


def test_refusals_in_one_response_are_not_persistence():
    guard = Guard()
    for calls, marks in (([A], "+"), ([A], "+"), ([A, A], "--"), ([A], "-")):
        guard.before_model_call()
        assert ran(guard, calls) == marks
    with pytest.raises(RunStopped, match="kept calling get"):
        guard.before_model_call()


def test_observing_stops_nothing_and_says_what_it_would(caplog):
    guard = Guard(observe=True, max_model_calls=1)
    assert ran(guard, [A] * 5) == "+++++"
    assert [guard.call("pay", {}, lambda n=n: n, CALL_ID) for n in range(2)] == [0, 1]
    guard.before_model_call()
    guard.before_model_call()
    assert all(
        text in caplog.text for text in ("would refuse get: repeated_call", "would stop the run", "pay: duplicate")
    )


@pytest.mark.parametrize(
    ("budget", "model", "reason"),
    [
        ({"max_model_calls": 3}, "gpt-4o", "3 model calls"),
        ({"max_tokens": 3000}, "gpt-4o", "3,150 tokens"),
        ({"max_usd": 0.007}, "gpt-4o", r"\$0.009"),
        ({"max_usd": 2.5, "prices": {"mine": {"input": 1000, "output": 0}}}, "mine", r"\$3,"),
    ],
)
def test_budgets(budget, model, reason):
    guard = Guard(**budget)
    for _ in range(3):
        guard.before_model_call()
        guard.record_usage(model, 1000, 50)
    with pytest.raises(RunStopped, match=reason):
        guard.before_model_call()


def test_an_unpriced_model_is_not_free():
    guard = Guard(max_usd=1)
    guard.record_usage("acme-7b", 1000, 50)
    with pytest.raises(RunStopped, match="acme-7b has no list price"):
        guard.before_model_call()


def test_ids_that_providers_reuse_are_not_taken_for_duplicates():
    guard = Guard()
    assert [guard.call("next_page", {}, lambda n=n: n, "call_0") for n in range(4)] == [0, 1, 2, 3]
    assert [guard.call("get", {"n": n % 2}, lambda n=n: n, CALL_ID) for n in range(4)] == [0, 1, 2, 3]


@pytest.fixture(scope="module")
def redis_url(tmp_path_factory):
    port = free_port()
    command = [program("redis-server"), "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with subprocess.Popen(command, cwd=tmp_path_factory.mktemp("redis"), stdout=subprocess.PIPE, text=True) as process:
        assert any("Ready to accept" in line for line in process.stdout)
        yield f"redis://127.0.0.1:{port}"
        process.kill()


@pytest.fixture(params=["sqlite", "redis"])
def ledger(request, tmp_path):
    """Python that builds it, for this process and for others."""
    if request.param == "sqlite":
        return f"SQLiteLedger({str(tmp_path / 'calls.db')!r})"
    url = request.getfixturevalue("redis_url")
    redis.Redis.from_url(url).flushall()
    return f"RedisLedger({url!r})"


def guard_with(ledger, **options):
    return Guard(ledger=eval(ledger, {"SQLiteLedger": SQLiteLedger, "RedisLedger": RedisLedger}), **options)


def worker(ledger, tool):
    script = f"""
import os, sys, time
from loopwatch import *
guard = Guard(ledger={ledger})
print("ready", flush=True)
sys.stdin.readline()
def tool():
    print("executed", flush=True)
    {tool}
print(guard.call("refund", {{"order": 1}}, tool, {CALL_ID!r}))
"""
    return subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def test_processes_racing_on_one_call_id_execute_it_once(ledger):
    workers = [worker(ledger, "time.sleep(0.3); return {'refund': os.getpid()}") for _ in range(3)]
    assert [each.stdout.readline() for each in workers] == ["ready\n"] * 3
    for each in workers:
        each.stdin.close()
    outputs = [each.stdout.read().splitlines() for each in workers]
    assert sum("executed" in lines for lines in outputs) == 1
    assert {lines[-1] for lines in outputs} == {str(guard_with(ledger).call("refund", {"order": 1.0}, list, CALL_ID))}
    assert [each.wait() for each in workers] == [0, 0, 0]


def test_after_a_crash_in_the_middle_the_call_is_not_run_again(ledger):
    assert worker(ledger, "os._exit(1)").communicate("")[0] == "ready\nexecuted\n"
    answer = guard_with(ledger, wait=0.1).call("refund", {"order": 1}, lambda: "ran", CALL_ID)
    assert answer["loopwatch_guard"] == "outcome_unknown"


def test_a_call_that_failed_may_be_tried_again(ledger):
    guard = guard_with(ledger)
    for _ in range(4):
        with pytest.raises(ZeroDivisionError):
            guard.call("refund", {}, lambda: 1 / 0, CALL_ID)
    assert guard.call("refund", {}, lambda: {"error": "503"}, CALL_ID) == {"error": "503"}
    assert [guard.call("refund", {}, lambda n=n: n, CALL_ID) for n in range(2)] == [0, 0]


def test_the_agent_goes_on_when_its_ledger_is_down(caplog):
    assert (
        Guard(ledger=RedisLedger(f"redis://127.0.0.1:{free_port()}")).call("refund", {}, lambda: "ran", CALL_ID)
        == "ran"
    )
    assert "ledger failed" in caplog.text


def test_the_sqlite_file_is_private(tmp_path):
    SQLiteLedger(tmp_path / "calls.db")
    assert (tmp_path / "calls.db").stat().st_mode & 0o777 == 0o600


def test_threads_with_one_call_id_share_one_execution():
    guard, executions, start = Guard(), [], threading.Barrier(8)

    def refund():
        executions.append(1)
        time.sleep(0.05)
        return "refunded"

    def call(_):
        start.wait()
        return guard.call("refund", {}, refund, CALL_ID)

    with ThreadPoolExecutor(8) as pool:
        assert (set(pool.map(call, range(8))), len(executions)) == ({"refunded"}, 1)
