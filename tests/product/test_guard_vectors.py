"""The test vectors that the Python guard shares with the TypeScript package, whose own tests run the same file."""

import json
from contextlib import suppress

import pytest

from loopwatch import Guard
from loopwatch.guard.ledgers import MemoryLedger
from loopwatch_collector.identity.call_ids import is_random
from loopwatch_collector.identity.hashing import KEY_VARIABLE, Hasher
from loopwatch_collector.identity.sealing import Seal
from loopwatch_collector.model.orders import key_of
from tests.support.servers import ROOT

VECTORS = json.loads((ROOT / "clients/typescript/test/vectors.json").read_text())


class WatchedLedger(MemoryLedger):
    def __init__(self, *, is_down=False):
        super().__init__()
        self.claimed, self.is_down = set(), is_down

    def claim(self, key):
        if self.is_down:
            raise ConnectionError
        self.claimed.add(key)
        return super().claim(key)


def error_of(described):
    error = (ValueError if described.get("declines") else Exception)(described["message"])
    error.status = described.get("status")
    error.__cause__ = error_of(described["cause"]) if "cause" in described else None
    return error


def outcome_of(guard, call):
    """The word "ran", or what the call was given instead."""
    ran = []

    def tool():
        ran.append(True)
        if "throws" in call:
            raise error_of(call["throws"])
        return call.get("returns", "done")

    answer = None
    with suppress(Exception):
        answer = guard.call(call.get("tool", "refund"), call["input"], tool, call.get("id"))
    return "ran" if ran else answer


@pytest.mark.parametrize("scenario", VECTORS["scenarios"], ids=lambda scenario: scenario["name"])
def test_a_scenario_has_the_shared_outcomes_and_ledger_keys(scenario, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, scenario.get("hash_key", ""))
    ledger = WatchedLedger(is_down=scenario.get("ledger") == "down")
    guard = Guard(once=scenario.get("once"), ledger=None if scenario.get("ledger") == "none" else ledger)
    for run in scenario["runs"]:
        guarded = guard.fresh(run.get("conversation"))
        if run.get("has_called_model"):
            guarded.before_model_call()
        if "releases" in run:
            guarded.release("refund", run["releases"])
        for call in run["calls"]:
            expected = call["outcome"]
            if "refused" in expected:
                expected = VECTORS["refusals"][expected["refused"]] | expected.get("with", {})
            assert outcome_of(guarded, call) == expected
    assert sorted(ledger.claimed) == scenario["keys"]


@pytest.mark.parametrize(("ending", "then"), VECTORS["endings"])
def test_how_a_once_write_ends_decides_whether_it_runs_again(ending, then):
    guard, call = Guard(once={"refund": ["order"]}), {"input": {"order": "A1"}}
    assert outcome_of(guard.fresh(), call | ending) == "ran"
    assert outcome_of(guard.fresh(), call) == VECTORS["refusals"].get(then, then)


def test_the_shared_call_ids_and_hashes():
    assert {call_id: is_random(call_id, "lookup2Orders") for call_id in VECTORS["random_ids"]} == VECTORS["random_ids"]
    for case in VECTORS["hashes"]:
        seal, key = Seal(case["token"]), key_of(case["attribute"], case["subject"])
        assert [key, seal.subject_key(key)] == case["order_keys"]
        assert seal.hash(Hasher(case["hash_key"]).arguments_hash(case["input"], whole=True)) == case["sealed_hash"]
