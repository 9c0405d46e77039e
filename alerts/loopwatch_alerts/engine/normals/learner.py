"""Keeps each service's normal up to date. The engine judges by the stored ones, so a restart changes no limit."""

import math
import threading
from collections import defaultdict
from collections.abc import Sequence
from operator import attrgetter

from loopwatch_alerts.engine.normals.due import DueServices
from loopwatch_alerts.engine.normals.learning import REFRESH, is_worth_storing, learn
from loopwatch_alerts.model.clock import Clock
from loopwatch_alerts.model.normals import WEEK, Normals, ServiceNormals
from loopwatch_alerts.rules import cost_regression
from loopwatch_alerts.store.stores import Stores
from loopwatch_collector.model.cost_profile import CostProfile
from loopwatch_collector.model.run import IDLE
from loopwatch_collector.store.cost_profiles import Place
from loopwatch_collector.store.errors import StoreError

MIN_PERIOD, MAX_PERIOD = 10, 45  # seconds
MAX_SHARE_OF_TIME, MAX_SHARE_WHEN_BEHIND = 1 / 25, 1 / 5
KEPT_WITHOUT_RUNS = 30 * 86_400  # seconds; the normal of an agent that is gone
SERVICES_AT_ONCE = 1000
SIDE_BY_SIDE = 600  # seconds between the last runs of two versions that both still run


class NormalLearner:
    """Reads only the services that have new runs, so that thousands of quiet ones cost nothing."""

    def __init__(self, stores: Stores, clock: Clock) -> None:
        self._stores, self._clock = stores, clock
        self.normals, self.due = stores.normals.all(), DueServices()
        self._stages: dict[str, list[CostProfile]] = {}  # by service
        self._restarts: dict[Place, float] = {}
        self._next_tick = self._listed_at = -math.inf
        self._has_read = False
        self._lock = threading.Lock()

    def stages(self) -> list[CostProfile]:
        """Of the services that ran lately or have a regression. Without them, its alert would end."""
        if not self._has_read:
            self._read_due()
        return [stage for stages in self._stages.values() for stage in stages]

    def forget(self) -> None:
        """Drops what an erasure has taken from the store."""
        stored = self._stores.normals.places()
        services = {service for service, _ in stored}
        self.normals = Normals(each for place, each in self.normals.by_place.items() if place in stored)
        self._stages = {service: stages for service, stages in self._stages.items() if service in services}

    def tick(self) -> None:
        if self._clock.steady() >= self._next_tick:
            self._read_due()

    def _read_due(self) -> None:
        with self._lock:
            steady = self._clock.steady()
            self._next_tick = steady + MIN_PERIOD
            services = self._take_due(steady)
            try:
                if services:
                    self._learn(services, self._clock.now())
            except StoreError:
                self.due.add(services)
                raise
            self._has_read, took = True, self._clock.steady() - steady
            # Only a full batch leaves services behind, and the next follows sooner.
            is_behind = len(services) >= SERVICES_AT_ONCE
            rest = took / MAX_SHARE_WHEN_BEHIND if is_behind else max(took / MAX_SHARE_OF_TIME, MIN_PERIOD)
            self._next_tick = steady + min(rest, MAX_PERIOD)

    def _take_due(self, steady: float) -> list[str]:
        restarts, regressed = self._stores.normals.restarts(), set()
        self.due.add(service for (service, _), _ in restarts.items() - self._restarts.items())
        self._restarts = restarts
        if not self._has_read or steady - self._listed_at >= REFRESH:
            alerts = self._stores.alerts.open_without_spans()
            regressed = {alert.service for alert in alerts if alert.rule == cost_regression.RULE.name}
            active = self._stores.cost_profiles.active_services(self._clock.now() - REFRESH)
            if not self._has_read:  # an earlier leader may not have learned from their last runs
                self.due.add(active)
                self.due.add_once_idle(self._stores.cost_profiles.active_services(self._clock.now() - IDLE), steady)
            kept = {*regressed, *active}
            self._stages = {service: stages for service, stages in self._stages.items() if service in kept}
            self._listed_at = steady
        return list({*regressed, *self.due.take(steady, SERVICES_AT_ONCE)})

    def _learn(self, services: Sequence[str], now: float) -> None:
        profiles, restarts = self._stores.cost_profiles, self._restarts
        stages = profiles.by_stage(now - WEEK, now, restarts, services)
        usual = {_key(each): each for each in profiles.usual(now - WEEK, now, restarts, services)} if stages else {}
        latest, changed = _latest(stages), []
        for place in latest.keys() | {place for place in restarts if place[0] in services}:
            stored = self.normals.by_place.get(place) or ServiceNormals(*place)
            before = {
                agent: normal
                for agent, normal in stored.by_agent.items()
                if normal.learned_at > restarts.get(place, 0)
                and (agent in latest[place] or now - normal.learned_at < KEPT_WITHOUT_RUNS)
            }
            normals = {
                agent: learn(before.get(agent), usual.get((*place, agent)), stage, now)
                for agent, stage in latest[place].items()
            }
            if before != stored.by_agent or any(is_worth_storing(before.get(a), n) for a, n in normals.items()):
                changed.append(ServiceNormals(*place, before | normals))
        self._stores.normals.put(changed, now)
        self.normals = Normals([*self.normals.by_place.values(), *changed])
        by_service: dict[str, list[CostProfile]] = {service: [] for service in services}
        for stage in stages:
            by_service[stage.service].append(stage)
        self._stages = self._stages | by_service  # a new dict, as another thread reads it


def _latest(stages: Sequence[CostProfile]) -> dict[Place, dict[str, CostProfile]]:
    """For each agent, the newest version of those that are still running."""
    last_runs = {_key(stage): stage.last for stage in sorted(stages, key=attrgetter("last"))}
    latest: dict[Place, dict[str, CostProfile]] = defaultdict(dict)
    for stage in sorted(stages, key=attrgetter("first")):
        if stage.last >= last_runs[_key(stage)] - SIDE_BY_SIDE:
            latest[stage.service, stage.environment][stage.agent] = stage
    return latest


def _key(profile: CostProfile) -> tuple[str, str, str]:
    return profile.service, profile.environment, profile.agent
