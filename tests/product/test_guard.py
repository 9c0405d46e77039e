import asyncio
import json
import sqlite3
import subprocess
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import partial

import pytest
import redis
from hypothesis import given
from hypothesis import strategies as st

from loopwatch import Guard, RedisLedger, RunStopped, SQLiteLedger
from loopwatch_collector.extract.outcomes import read_outcome
from loopwatch_collector.identity.hashing import Hasher
from tests.support.redis_servers import RedisServer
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
        ([("get", {}, f"page {n}") for n in range(40)], {}, "+" * 40),
        ([("get", {}, f"page {n % 3}") for n in range(15)], {}, "+" * 13 + "--"),
        ([("get", {}, {"status": "pending"})] * 20, {}, "+" * 19 + "-"),
        ([A, ("sleep", {}, "ok")] * 6, {}, "+" * 12),
        ([A] * 6, {"polls": "get"}, "+" * 6),
        ([A] * 30, {"ignore": ["get"]}, "+" * 30),
        ([("send_email", {}, n) for n in range(3)], {"repeatable": ["send_email"]}, "++-"),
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
    with RedisServer(tmp_path_factory.mktemp("redis")) as server:
        yield server.url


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


def worker(ledger, tool, conversation=None):
    script = f"""
import os, sys, time
from loopwatch import *
guard = Guard(ledger={ledger}, conversation={conversation!r})
print("ready", flush=True)
sys.stdin.readline()
def tool():
    print("executed", flush=True)
    {tool}
print(guard.call("refund", {{"order": 1}}, tool, {CALL_ID!r}))
"""
    return subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def race(ledger, conversation):
    """The lines that each of three workers prints, those of the one that executed first."""
    workers = [worker(ledger, "time.sleep(0.3); return {'refund': os.getpid()}", conversation) for _ in range(3)]
    assert [each.stdout.readline() for each in workers] == ["ready\n"] * 3
    for each in workers:
        each.stdin.close()
    outputs = [each.stdout.read().splitlines() for each in workers]
    assert [each.wait() for each in workers] == [0, 0, 0]
    return sorted(outputs, key=len, reverse=True)


def test_processes_racing_on_one_call_id_execute_it_once(ledger):
    outputs = race(ledger, "job 7")
    result = str(guard_with(ledger, conversation="job 7").call("refund", {"order": 1.0}, list, CALL_ID))
    assert outputs == [["executed", result], [result], [result]]


@pytest.mark.slow
def test_workers_that_name_no_conversation_execute_it_once_and_share_no_result(ledger):
    first, *others = race(ledger, None)
    assert first[0] == "executed"
    assert [(len(lines), "already_executed" in lines[0], "refund" in lines[0]) for lines in others] == [
        (1, True, False)
    ] * 2


def refund(guard, user, *, asks_model=True):
    if asks_model:
        guard.before_model_call()
    return guard.call("refund", {"order": 1}, lambda: user, CALL_ID)


def test_a_call_id_that_a_cache_replays_runs_for_each_user(ledger):
    for guard in (Guard(), guard_with(ledger)):
        assert [refund(guard.fresh(), user) for user in "ab"] == ["a", "b"]
        assert [refund(guard.fresh(user), user) for user in "cd"] == ["c", "d"]
        assert refund(guard.fresh("c"), "c again") == "c"
        assert refund(guard.fresh("c").fresh(), "e") == "e"
    assert refund(guard_with(ledger), "f") == "f"


def test_runs_that_never_report_a_model_call_share_nothing_by_default():
    guard = Guard()
    assert [refund(guard.fresh(), user, asks_model=False) for user in "ab"] == ["a", "b"]


def test_an_entry_of_version_292280a_keeps_its_call_from_running_and_goes_to_nobody(ledger, tmp_path, request):
    key, entry = (
        "0d9281fb9f0810370dd8d671081558a7",
        json.dumps({"started": time.time(), "done": True, "result": {"iban": "DE11"}}),
    )
    if "Redis" in ledger:
        redis.Redis.from_url(request.getfixturevalue("redis_url")).set(f"loopwatch:call:{key}", entry, ex=86400)
    else:
        with closing(sqlite3.connect(tmp_path / "calls.db")) as database, database:
            database.execute("CREATE TABLE calls (key TEXT PRIMARY KEY, at REAL, entry TEXT)")
            database.execute("CREATE INDEX calls_by_age ON calls (at)")
            database.execute("INSERT INTO calls VALUES (?, ?, ?)", [key, time.time(), entry])
    for conversation in (None, "bob"):
        answer = refund(guard_with(ledger, conversation=conversation), "bob", asks_model=False)
        assert answer["loopwatch_guard"] == "already_executed" and "DE11" not in str(answer)
        assert refund(guard_with(ledger, conversation=conversation), "bob") == "bob"
    assert eval(ledger).get(key).result == {"iban": "DE11"}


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


@pytest.mark.parametrize(("tool", "answer"), [("get_order", "ran"), ("send_email", "outcome_unknown")])
def test_after_a_timeout_a_read_runs_again_and_a_write_does_not(tool, answer):
    async def twice(guard):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(guard.acall(tool, {}, lambda: asyncio.sleep(9), CALL_ID), 0.01)
        return await guard.acall(tool, {}, lambda: asyncio.sleep(0, "ran"), CALL_ID)

    assert answer in str(asyncio.run(twice(Guard(wait=0))))


def searches(guard):
    @guard.tool
    def search(query):
        return "nothing"

    return lambda: "".join("+" if search("a") == "nothing" else "-" for _ in range(3))


def test_a_decorated_function_counts_for_the_run_in_hand():
    guard = Guard()
    three_searches = searches(guard)
    with ThreadPoolExecutor(1) as pool:
        for _ in range(4):
            guard.fresh()
            assert three_searches() == "++-"
            guard.fresh()
            assert pool.submit(three_searches).result() == "++-"


def test_a_run_that_a_tool_starts_ends_with_the_tool():
    guard = Guard()
    three_searches, run = searches(guard), guard.fresh()
    assert run.call("delegate", {}, lambda: guard.fresh() and three_searches()) == "++-"
    assert three_searches() == "++-"


def test_a_decorated_function_keeps_concurrent_runs_apart():
    guard, everyone = Guard(), threading.Barrier(4)
    three_searches = searches(guard)

    def in_thread(_):
        guard.fresh()
        everyone.wait()
        return three_searches()

    async def in_task(run):
        run.before_model_call()
        await asyncio.sleep(0)
        return three_searches()

    async def tasks():
        return await asyncio.gather(*[in_task(guard.fresh()) for _ in range(4)])

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(in_thread, range(4))) == ["++-"] * 4
        assert three_searches() == "+++"  # this thread belongs to none of the four
    assert asyncio.run(tasks()) == ["++-"] * 4


class Mail:
    def __init__(self, to):
        self.to, self.itself = to, self


class Slotted:
    __slots__ = ("to",)

    def __init__(self, to):
        self.to = to

    def __str__(self):
        return "a mail"


@pytest.mark.parametrize("build", [Mail, Slotted, lambda n: [Mail({(n, n): {n}})], lambda n: {(n, 1): 2}])
def test_plain_objects_are_compared_by_what_they_hold(build):
    guard = Guard()
    assert "".join(ran(guard, [("send_email", {"mail": build(n)}, "sent")]) for n in range(10)) == "+" * 10
    assert "".join(ran(guard, [("send_email", {"mail": build(99)}, "sent")]) for _ in range(3)) == "+--"


@pytest.mark.parametrize("build", [object, threading.Lock, lambda: lambda: None, lambda: (n for n in "ab")])
def test_objects_that_show_nothing_are_equal_only_to_themselves(build):
    guard, kept = Guard(), build()
    assert "".join(ran(guard, [("send_email", {"mail": build()}, "sent")]) for _ in range(10)) == "+" * 10
    assert ran(guard, [("send_email", {"mail": kept}, "sent")] * 3) == "+--"


def test_one_object_that_changes_and_results_that_are_objects_are_no_loop():
    guard, mail = Guard(), Mail(0)
    for mail.to in range(10):
        assert ran(guard, [("send_email", {"mail": mail}, "sent")]) == "+"
    assert [guard.call("next_mail", {}, lambda n=n: Mail(n)).to for n in range(10)] == list(range(10))


def test_a_method_that_counts_its_calls_can_still_loop():
    guard = Guard()

    class Shop:
        calls = 0

        @guard.tool
        def search(self):
            self.calls += 1

    shop = Shop()
    assert [shop.search() is None for _ in range(3)] == [True, True, False]


def test_reading_a_result_leaves_the_warning_filters_alone():
    seen = []

    def watch(frame, event, argument):
        seen.append(warnings.filters)

    with warnings.catch_warnings(record=True, action="always") as raised:
        filters = warnings.filters
        sys.setprofile(watch)  # sees what another thread would, at any moment
        outcomes = [read_outcome(Hasher(), text) for text in ("{'ok': False}", r"{'a': '\d'}", "[1if 1else 2]")]
        sys.setprofile(None)
    assert all(each is filters for each in seen)
    assert ([each.failed for each in outcomes], raised) == ([True, False, False], [])


@given(st.dictionaries(st.text(), st.none() | st.booleans() | st.integers() | st.floats(-1e30, 1e30) | st.text()))
def test_a_printed_dict_reads_as_the_dict(value):
    assert read_outcome(Hasher(), str(value)) == read_outcome(Hasher(), value)


async def promised(value):
    return value


async def streamed(value):
    yield value


async def first_of(stream):
    return await anext(stream)


DEFERRED = {
    "a coroutine": (promised, asyncio.run),
    "a generator": (lambda value: (each for each in [value]), lambda items: list(items).pop()),
    "a generator that is left": (lambda value: (each for each in [value, object()]), next),
    "an async generator": (streamed, lambda stream: asyncio.run(first_of(stream))),
}


@pytest.mark.parametrize(("make", "read"), DEFERRED.values(), ids=DEFERRED)
@pytest.mark.parametrize(("results", "refused"), [("aaa", True), ("abc", False)])
def test_a_result_that_comes_later_is_judged_by_what_comes(make, read, results, refused):
    coming = iter(results)

    @Guard().tool
    def search(query):
        return make(next(coming))

    *first, last = [read(search("order")) for _ in results]
    assert first == list(results[:2])
    assert last["executed"] is False if refused else last == "c"


def test_a_guarded_generator_is_sent_and_thrown_what_its_caller_gives():
    @Guard().tool
    def talk():
        try:
            yield (yield "ready")
        except KeyError:
            return "caught"

    talking = talk()
    assert (next(talking), talking.send("echo")) == ("ready", "echo")
    with pytest.raises(StopIteration, match="caught"):
        talking.throw(KeyError())


def test_partials_and_callable_objects_are_told_apart_by_what_they_are_bound_to():
    def search(shop, query):
        return "none"

    class Search:
        def __call__(self, query):
            return "none"

    for tools in ([partial(search, shop) for shop in "abc"], [Search() for _ in "abc"]):
        guarded = list(map(Guard().tool, tools))
        assert [tool("order") == "none" for tool in [*guarded, guarded[2], guarded[2]]] == [True] * 4 + [False]


def test_changing_a_result_does_not_change_its_replay():
    @dataclass
    class Page:
        rows: list
        lock: object

    guard, lock = Guard(), threading.Lock()
    for _ in range(3):
        result = guard.call("get", {}, lambda: {"page": Page([1], lock)}, CALL_ID)
        assert result == {"page": Page([1], lock)}
        result["page"].rows.pop()


ONCE = {"refund": ["order_id"]}


def refund_once(guard, result="receipt", **arguments):
    """In a run of its own. The result, the one that a refusal quotes, or why it was refused."""

    def run():
        if isinstance(result, Exception):
            raise result
        return result

    answer = guard.fresh(guard.identity.conversation).call("refund", arguments, run)
    return answer.get("first_result", answer["loopwatch_guard"]) if isinstance(answer, dict) else answer


def once_worker(ledger, order_id, tool):
    script = f"""
import os, sys, time
from loopwatch import *
guard = Guard(ledger={ledger}, once={ONCE})
@guard.tool
def refund(order_id, **details):
    print("executed", flush=True)
    {tool}
print("ready", flush=True)
sys.stdin.readline()
print(refund({order_id!r}, amount=os.getpid()))
"""
    return subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


@pytest.mark.slow
def test_two_processes_that_race_on_one_once_key_run_it_once(ledger):
    workers = [once_worker(ledger, order_id, "time.sleep(0.3); return 'receipt'") for order_id in (17, "17")]
    assert [each.stdout.readline() for each in workers] == ["ready\n"] * 2
    for each in workers:
        each.stdin.close()
    first, second = sorted(each.stdout.read() for each in workers)
    assert [each.wait() for each in workers] == [0, 0]
    assert (first, "already_executed" in second, "receipt" in second) == ("executed\nreceipt\n", True, False)


def test_a_once_write_whose_worker_died_runs_again_only_when_released(ledger):
    assert once_worker(ledger, 17, "os._exit(1)").communicate("")[0] == "ready\nexecuted\n"
    guard = guard_with(ledger, once=ONCE, wait=0.1)
    assert refund_once(guard, order_id=17) == "outcome_unknown"
    guard.release("refund", {"order_id": "17"})
    assert refund_once(guard, order_id=17) == "receipt"


@pytest.mark.parametrize(("error", "then"), [(OSError("402 declined"), "receipt"), (TimeoutError(), "outcome_unknown")])
def test_a_once_write_runs_again_only_after_a_clear_failure(ledger, error, then):
    for guard in (Guard(once=ONCE), guard_with(ledger, once=ONCE)):
        with pytest.raises(OSError):
            refund_once(guard, error, order_id=17)
        assert refund_once(guard, order_id=17) == then


def test_a_once_result_answers_only_the_same_call_of_the_same_conversation(ledger):
    ada, bob = (guard_with(ledger, once=ONCE, conversation=name) for name in ("ada", "bob"))
    assert refund_once(ada, "first", order_id=17, amount=5) == "first"
    assert refund_once(ada, order_id=17, amount=5) == "first"
    assert refund_once(ada, order_id=17.0, amount=6) == "already_executed"
    assert refund_once(bob, order_id=17, amount=5) == "already_executed"
    assert refund_once(bob, order_id=18, amount=5) == "receipt"


def test_tenants_have_their_own_order_17():
    guard, answers = Guard(once={"refund": ["order.id", lambda: tenant]}), []
    for tenant in ("acme", "zenith", "acme"):
        answers.append(refund_once(guard, tenant, order={"id": 17}))
    assert answers == ["acme", "zenith", "already_executed"]


def test_calls_that_lack_a_once_field_are_not_taken_for_one(caplog):
    guard = Guard(once={"refund": ["odrer_id"]})
    calls = [{"order_id": 1}, {"order_id": 2}, *[{"odrer_id": None}, {"odrer_id": " "}] * 2]
    assert [refund_once(guard, **arguments) for arguments in calls] == ["receipt"] * 6
    assert "no value for 'odrer_id' in a call of refund" in caplog.text


@pytest.mark.parametrize("field", ["odrer", "order.di"])
def test_with_a_misspelt_once_field_the_same_call_still_runs_once(field):
    guard = Guard(once={"refund": [field]})
    assert [refund_once(guard, order={"id": n}) for n in (1, 2, "1")] == ["receipt", "receipt", "already_executed"]


@pytest.mark.parametrize("options", [{"once": {"refund": []}}, {"once": ONCE, "ignore": ["refund"]}])
def test_a_once_that_could_not_work_is_refused(options):
    with pytest.raises(ValueError, match="once"):
        Guard(**options)


def test_a_once_write_is_refused_while_its_ledger_is_down(tmp_path):
    guard = Guard(once=ONCE, ledger=SQLiteLedger(tmp_path / "calls.db"))
    (tmp_path / "calls.db").write_text("no database" * 99)
    assert refund_once(guard, order_id=17) == "ledger_unavailable"


def test_once_is_remembered_for_30_days(tmp_path, monkeypatch, redis_url):
    guards, now = (Guard(once=ONCE), Guard(once=ONCE, ledger=SQLiteLedger(tmp_path / "calls.db"))), time.time()
    refund_once(Guard(once=ONCE, ledger=RedisLedger(redis_url, "kept:")), order_id=17)
    with redis.Redis.from_url(redis_url) as client:
        assert [round(client.ttl(key) / 86400) for key in client.keys("kept:*")] == [30]
    for day, answer in [(0, "receipt"), (29, "already_executed"), (31, "receipt")]:
        monkeypatch.setattr(time, "time", lambda day=day: now + day * 86400)
        assert [refund_once(guard, order_id=17) for guard in guards] == [answer] * 2
