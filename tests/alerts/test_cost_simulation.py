"""Seeded traffic against the real learner and its queries. Only the runs' totals are stored, for speed."""

import math
import os
import random
from collections import Counter

import pytest

from loopwatch_alerts.config.policy import Policy
from loopwatch_alerts.engine.normals.learner import NormalLearner
from loopwatch_alerts.model.clock import Clock
from loopwatch_alerts.model.normals import CALLS, USD
from loopwatch_alerts.rules import cost_regression
from loopwatch_alerts.rules.rule import PeriodicContext
from loopwatch_collector.model.totals import TaskCost, TotalsRow
from tests.support.story import NOON
from tests.support.timeline import empty

HOUR, DAY = 3600, 86_400
SEEDS = range(int(os.environ.get("LOOPWATCH_TEST_SEEDS", "1")))


class Traffic:
    def __init__(self, stores, seed=0):
        self.stores, self.now, self.chance = empty(stores), float(NOON), random.Random(seed)
        self.learner = NormalLearner(stores, Clock(lambda: self.now, lambda: self.now))
        self.judged, self.over, self.regressions = Counter(), Counter(), set()
        self._rows, self._open = [], {}

    def limit(self, service, measure=USD):
        return self.learner.normals.limit(measure, service, "", "")[0]

    def run(self, service, usd, version="", calls=5):
        limits = (self.limit(service), usd), (self.limit(service, CALLS), calls)
        is_over = any(limit.is_learned and amount > limit.value for limit, amount in limits)
        self.judged[service] += self.limit(service).is_learned
        self.over[service] += is_over
        at, trace_id = int(self.now * 1000) + len(self._rows), self.chance.randbytes(16).hex()
        task = TaskCost(at, calls, usd, True, input_tokens=1, is_finished=True, is_outlier=is_over)
        names = dict.fromkeys(("environment", "name", "conversation", "user"), "") | {"service": service}
        times = {"first_received_ms": at, "received_ms": at, "start_ns": 0, "end_ns": 0}
        self._rows.append(
            TotalsRow(trace_id=trace_id, run_id=trace_id, version=version, task=task, llm_calls=calls, **names, **times)
        )

    def wait(self, seconds):
        """The server learns and judges a minute after the runs."""
        self.stores.totals.write(self._rows, [])
        self.learner.due.note(self._rows, self.now)
        self._rows, self.now = [], self.now + 60
        self.learner.tick()
        found = list(cost_regression.judge(PeriodicContext(self.now, self, Policy(), self._open)))
        self.regressions |= {(each.service, each.version, self.now) for each in found if each.subject not in self._open}
        self._open = {each.subject: self._open.get(each.subject, self.now) for each in found}
        self.now += seconds - 60

    def cost_stages(self):
        return self.learner.stages()


def shapes(chance):
    """Each gives a run's size, which is about 1 for the typical run."""
    return {
        "narrow": lambda: chance.uniform(0.5, 2),
        "log-normal": lambda: chance.lognormvariate(0, 0.75),
        "wide log-normal": lambda: chance.lognormvariate(0, 1),
        "very wide log-normal": lambda: chance.lognormvariate(0, 1.3),
        "exponential": lambda: chance.expovariate(0.7),
        "two kinds": lambda: chance.lognormvariate(math.log(20) if chance.random() < 0.25 else 0, 0.5),
    }


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_long_tailed_healthy_traffic_and_unchanged_deploys_are_quiet(stores, seed):
    traffic = Traffic(stores, seed)
    sizes = shapes(traffic.chance)
    for step in range(30):
        for shape, size_of in sizes.items():
            for copy in range(12):
                version = f"1.{(step + copy) // (copy % 4 + 2)}" if copy % 6 else ""
                for _ in range(min(10 + 3 * step, 40)):
                    size = size_of()
                    traffic.run(f"{shape}/{copy}", 0.1 * size, version, math.ceil(8 * size**0.7))
        traffic.wait(HOUR if step < 10 else 9 * HOUR)
    judged, over = Counter(), Counter()
    for service, count in traffic.judged.items():
        judged[service.partition("/")[0]] += count
        over[service.partition("/")[0]] += traffic.over[service]
    assert min(judged.values()) > 10_000
    assert over.total() <= judged.total() / 1000
    assert traffic.regressions == set()


def test_a_deploy_that_triples_a_long_tailed_cost_is_one_regression(stores):
    traffic = Traffic(stores)
    for step in range(8):
        for service, version in (("versioned", "2.0" if step > 2 else "1.0"), ("unversioned", "")):
            for _ in range(60):
                traffic.run(service, traffic.chance.lognormvariate(0, 1) * (0.03 if step > 2 else 0.01), version)
        traffic.wait(2 * HOUR)
    found = sorted((service, version, (at - NOON) // HOUR) for service, version, at in traffic.regressions)
    assert found == [("unversioned", "", 6), ("versioned", "2.0", 6)]


def test_a_costly_batch_at_the_same_hour_each_day_is_told_of_once(stores):
    traffic = Traffic(stores)
    for step in range(12):
        for _ in range(30):
            traffic.run("shop", traffic.chance.uniform(1, 2) * (0.05 if step % 4 == 3 else 0.01))
        traffic.wait(DAY / 4)
    assert len(traffic.regressions) == 1


@pytest.mark.slow
def test_runaways_and_a_slow_climb_raise_a_limit_at_most_twofold_in_four_weeks(stores):
    traffic, limits = Traffic(stores), []
    for day in range(32):
        for number in range(40):
            usd = traffic.chance.uniform(0.1, 0.2)
            traffic.run("some runaways", usd * (40 if day > 2 and number % 3 == 0 else 1))
            traffic.run("only runaways", usd * (40 if day > 2 else 1))
            traffic.run("slow climb", usd * 1.08 ** max(day - 2, 0))
        traffic.wait(DAY)
        limits.append({service: traffic.limit(service) for service in traffic.judged})
    first, after_a_week, last = limits[2], limits[9], limits[29]
    assert all(limit.value == pytest.approx(0.6, rel=0.05) for limit in first.values())
    assert after_a_week["some runaways"].value <= 0.6 >= last["some runaways"].value
    assert traffic.over["some runaways"] == 14 * 29
    assert traffic.over["only runaways"] == 40 * 29
    for service in ("only runaways", "slow climb"):
        assert last[service].value <= 1.2
        assert last[service].is_held_back
    assert traffic.over["slow climb"] > 40
