"""Invented runs around a deploy that puts the time at the start of the system prompt, so that no cache can serve it."""

import json
import random
from dataclasses import dataclass
from typing import Any

from loopwatch.demo.history import InventedRun, Past
from loopwatch_alerts.store.stores import Stores
from loopwatch_collector.model.span import Span
from loopwatch_collector.runs.summary import rfc3339

SERVICE, MODEL = "returns-agent", "claude-sonnet-4-5"
GOOD, BAD = "1.0", "1.1"
BATCHES = ((GOOD, 1500), (GOOD, 1200), (GOOD, 900), (BAD, 600), (BAD, 330), (BAD, 60))  # so many seconds ago
RUNS_OF_BATCH = 8
POLICY = "\n".join(
    f"Rule {number}. An item of category {number} may come back within {14 + number % 3 * 8} days of its delivery, if "
    "it is unused and in its own packaging. Check the order first, and offer an exchange before you offer a refund."
    for number in range(1, 161)
)
POLICY_TOKENS, STEP_TOKENS = 9000, 330


@dataclass
class _CachedRun(InventedRun):
    calls: int = 0

    def _usage(self) -> dict[str, Any]:
        earlier = POLICY_TOKENS + self.calls * STEP_TOKENS
        self.calls += 1
        system = POLICY if self.version == GOOD else f"The time is {rfc3339(self.now)}.\n{POLICY}"
        return {
            "gen_ai.system_instructions": json.dumps([{"type": "text", "content": system}]),
            "gen_ai.usage.input_tokens": earlier + STEP_TOKENS,
            "gen_ai.usage.cache_read.input_tokens": earlier if self.version == GOOD else 0,
            "gen_ai.usage.output_tokens": self.rng.randrange(60, 110),
        }


def invent_deploy(stores: Stores, now: float) -> None:
    """Only the runs are judged here. The server finds the regression when it starts, and so tells its channels."""
    rng, past = random.Random(11), Past(stores, now - BATCHES[0][1])
    for version, age in BATCHES:
        past.receive([span for _ in range(RUNS_OF_BATCH) for span in _run(rng, version, now - age)], now - age)
    while past.alerting.runs.tick():
        pass


def _run(rng: random.Random, version: str, at: float) -> list[Span]:
    run, order = _CachedRun(rng, SERVICE, version, MODEL, int((at - rng.uniform(20, 60)) * 1e9)), rng.randrange(9999)
    run.call("get_order", {"order": order}, f"Order {order}: a lamp, delivered {rng.randrange(2, 14)} days ago.")
    run.call("check_stock", {"item": "lamp"}, f"{rng.randrange(2, 90)} in stock.")
    return run.end()
