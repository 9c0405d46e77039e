"""The guard reads a large value in slices, off the event loop, and comes to the same facts as the server."""

import asyncio
import dataclasses
import json
import random
import threading

import pytest
from msgspec.structs import replace
from pydantic import BaseModel, Field

from loopwatch import Guard, SQLiteLedger
from loopwatch.guard.answers import quote_of
from loopwatch.guard.claims import MAX_STORED_BYTES
from loopwatch.guard.large import json_reader
from loopwatch.guard.large.facts import arguments_of, outcome_of
from loopwatch.guard.values import ValueConverter
from loopwatch_collector.extract.outcomes import read_outcome
from loopwatch_collector.identity.hashing import Hasher
from tests.support.guarded_agents import EVERYWHERE
from tests.support.scripts import Script

HASHER = Hasher("a key")
CALL_ID = "call_Jq3fA81xZk0pLm2nQr5sT7uV"
WORDS = [
    *("Lamp", "order", "größe", "注文番号", "😀", "\n", "\r\n", "\n\n", '"', "\\", "{", ",", "17", "3.50"),
    *("took 12 ms", "2027-01-01T10:00:00Z", "request_id: a1b2", "attempt 2 of 3", "pending"),
]


class Report(BaseModel):
    title: str
    rows: list
    hidden: list = Field(default=[], exclude=True)


@dataclasses.dataclass
class Page:
    number: int
    body: object


def some_text(draw, size):
    words = draw.sample(WORDS, draw.randint(2, len(WORDS)))
    return ", ".join(" ".join([*draw.choices(words, k=3), str(draw.random())]) for _ in range(size // 40 + 1))


def some_json(draw, size):
    if size < 30:
        return draw.choice([None, True, 3.0, 1e-7, draw.random(), 10**20, some_text(draw, 0), [], {}])
    kind, count = (
        draw.choice(["text", "list", "list", "dict", "dict", "inner"]),
        min(draw.choice([2, 9, 300]), size // 9),
    )
    if kind == "text":
        return some_text(draw, size)
    if kind == "inner":
        return json.dumps(some_json(draw, size // 2))
    items = [some_json(draw, size // count) for _ in range(count)]
    names = ["timestamp", "a", "a b", "status", "é", *(f"field{draw.random()}" for _ in items)]
    return items if kind == "list" else dict(zip(draw.sample(names, count), items, strict=True))


FORMS = [
    lambda value: value,
    json.dumps,
    lambda value: json.dumps(value, indent=1, ensure_ascii=False),
    lambda value: {"result": value},
    lambda value: [{"type": "text", "text": json.dumps(value), "id": "lc_1"}],
    lambda value: {"content": [{"type": "text", "text": f"Error: 404 {value}"}], "isError": True},
    lambda value: {"data": value, "status": "running"},
    lambda value: {"data": value, "error": "The request timed out"},
    lambda value: Report(title="Q1", rows=[value], hidden=[value]),
    lambda value: Page(1, (value,)),
]


@pytest.mark.parametrize("seed", range(40))
def test_a_result_has_the_outcome_and_quote_that_it_would_have_if_read_whole(seed, monkeypatch):
    monkeypatch.setattr(json_reader, "MAX_PARSED_AT_ONCE", 0 if seed % 3 else 2**20)
    result, convert = FORMS[seed % len(FORMS)](some_json(random.Random(seed), 25_000)), ValueConverter().of_result
    whole = convert(result)
    expected, found = read_outcome(HASHER, whole), outcome_of(HASHER, result, convert, failed=False)
    assert replace(found, hash=None) == replace(expected, hash=None)
    text = whole if isinstance(whole, str) else json.dumps(whole, ensure_ascii=False)
    assert quote_of(result).removesuffix("… (cut)") == text[:2000]


@pytest.mark.parametrize("seed", range(12))
def test_large_arguments_have_the_hashes_that_the_server_and_stored_ledgers_have(seed):
    draw, convert = random.Random(seed), ValueConverter().of_arguments
    extras = [b"\x00\xff" * 9000, "x; sleep 30", "[redacted]", "\ud83d", {1: "a", 10: "b" * 5000}, Page(1, "c" * 5000)]
    given = {"padding": "z " * 140_000, "data": some_json(draw, 30_000), "extra": extras[seed % len(extras)]}
    given = json.dumps(convert(given)) if seed >= len(extras) else given
    assert arguments_of(HASHER, given, convert) == HASHER.arguments(convert(given), whole=True)


def table(middle="Lamp", time="10:00:00", step=1):
    rows = [{"id": n, "name": middle if n == 1500 else "Lamp", "note": f"{'x' * 80} at {time}"} for n in range(3000)]
    return rows[::step]


HUGE = {
    "rows": table,
    "JSON text": lambda **changes: json.dumps({"rows": table(**changes)}),
    "lines": lambda **changes: "\n".join(" ".join(map(str, row.values())) for row in table(**changes)),
    "one line": lambda step=1, **changes: "Rows: " + repr(table(**changes)),
    "a text in JSON text": lambda **changes: json.dumps({"log": HUGE["lines"](**changes)}),
}


@pytest.mark.parametrize("shape", HUGE)
def test_huge_results_are_equal_exactly_when_they_are_on_the_server(shape):
    results = [HUGE[shape](), HUGE[shape](time="11:30:59", step=-1), HUGE[shape](middle="Lamb")]
    for read in (
        read_outcome,
        lambda hasher, result: outcome_of(hasher, result, ValueConverter().of_result, failed=False),
    ):
        first, same, other = (read(HASHER, result) for result in results)
        assert first.stable_hash == same.stable_hash != other.stable_hash
        assert first.kilobytes == same.kilobytes == pytest.approx(read_outcome(HASHER, results[0]).kilobytes, rel=0.02)
        assert first.kilobytes > 250


@pytest.mark.parametrize("run", EVERYWHERE)
@pytest.mark.parametrize(("changes", "executions"), [(False, 2), (True, 4)])
def test_a_loop_on_a_large_result_is_refused_unless_its_middle_changes(run, changes, executions):
    calls = []

    async def read_log() -> str:
        """Read the log."""
        calls.append(1)
        middle = f"state {'abcd'[len(calls) * changes - 1]}, took {len(calls)} ms"
        return "\n".join([*["a line"] * 3000, middle, *["more"] * 3000])

    asyncio.run(run(Guard(), Script(*[[("read_log", {})]] * 4), [read_log]))
    assert len(calls) == executions


@pytest.mark.parametrize("size", [1, 10_000])
def test_only_large_values_are_read_on_another_thread_however_a_tool_returns_them(size):
    threads = []

    class Probe:
        def model_dump(self, mode):
            threads.append(threading.current_thread())
            return {"probe": True}

    value = {"probe": Probe(), "text": "x" * size}

    async def plain(given):
        return value

    async def streamed():
        yield value

    async def main():
        guard = Guard()
        await guard.tool(plain)(value)
        await guard.tool(lambda: plain(None))()
        assert [item async for item in guard.tool(streamed)()] == [value]

    asyncio.run(main())
    assert len(threads) >= 4
    assert {thread is threading.main_thread() for thread in threads} == {size == 1}


@pytest.mark.parametrize("has_ledger", [False, True])
def test_a_duplicate_gets_the_whole_large_result_as_it_was_returned(has_ledger, tmp_path):
    guard = Guard(ledger=SQLiteLedger(tmp_path / "calls.db") if has_ledger else None, conversation="1")
    expected = {"z": 3.0, "rows": table()[:200], "text": "é😀\n" * 9000}

    async def fetch():
        return json.loads(json.dumps(expected))

    async def main():
        (await guard.acall("fetch", {}, fetch, CALL_ID))["rows"].clear()
        return await guard.fresh("1").acall("fetch", {}, None, CALL_ID)

    assert repr(asyncio.run(main())) == repr(expected)


@pytest.mark.parametrize("once", [{}, {"export": ["order"]}])
def test_a_ledger_leaves_out_a_huge_result_and_the_call_still_runs_once(once, tmp_path):
    path, huge, runs = tmp_path / "calls.db", "x" * MAX_STORED_BYTES, []

    def export(call_id):
        guard = Guard(ledger=SQLiteLedger(path), once=once, conversation="1")
        return guard.call("export", {"order": 1}, lambda: runs.append(1) or huge, call_id)

    assert export(CALL_ID) is huge
    answers = [export(call_id) for call_id in [CALL_ID, *[CALL_ID.lower()] * len(once)]]
    assert {answer["loopwatch_guard"] for answer in answers} == {"already_executed"}
    assert runs == [1] and path.stat().st_size < 100_000


def test_a_huge_result_that_a_ledger_holds_already_is_still_given(tmp_path, monkeypatch):
    guard, huge = Guard(ledger=SQLiteLedger(tmp_path / "calls.db"), conversation="1"), "x" * MAX_STORED_BYTES
    with monkeypatch.context() as unlimited:
        unlimited.setattr("loopwatch.guard.claims.MAX_STORED_BYTES", 2 * MAX_STORED_BYTES)
        guard.call("export", {}, lambda: huge, CALL_ID)
    assert guard.fresh("1").call("export", {}, None, CALL_ID) == huge


def test_once_goes_by_its_fields_beside_a_large_argument():
    guard, sent = Guard(once={"send_file": ["order.id"]}), []
    for order, data in ((1, "a"), (1, "b"), (2, "a")):
        guard.fresh().call("send_file", {"order": {"id": order}, "data": data * 10_000}, lambda n=order: sent.append(n))
    assert sent == [1, 2]


@pytest.mark.parametrize("odd", ["holds itself", "tuple key", "very deep"])
def test_a_large_value_that_cannot_be_sliced_is_still_judged(odd):
    value = {"text": "x" * 10_000}
    value.update({"holds itself": {"self": value}, "tuple key": {(1, 2): 3}}.get(odd, {}))
    for _ in range(600 * (odd == "very deep")):
        value = [value]
    guard = Guard()
    answers = [guard.call("read", {"value": value}, lambda: value) for _ in range(3)]
    assert answers[1] is value and answers[2]["loopwatch_guard"] == "repeated_call"


def test_a_result_that_comes_back_in_a_user_message_is_not_read_again(monkeypatch):
    read = []
    monkeypatch.setattr("loopwatch_collector.extract.prompts.read_outcome", lambda _, value, **__: read.append(value))
    result = {"type": "tool_result", "tool_use_id": CALL_ID, "content": "x" * 10_000}
    Guard().before_model_call([{"role": "user", "content": "Go"}, {"role": "user", "content": [result]}])
    assert read == [None]
