"""Keeps each service's normal up to date. The engine judges by the stored ones, so a restart changes no limit."""

import math
import time
from collections import defaultdict
from collections.abc import Sequence
from operator import attrgetter

from loopwatch_alerts.engine.normals.learning import REFRESH, is_worth_storing, learn
from loopwatch_alerts.model.clock import Clock
from loopwatch_alerts.model.normals import WEEK, Normals, ServiceNormals
from loopwatch_alerts.store.stores import Stores
from loopwatch_collector.model.cost_profile import CostProfile
from loopwatch_collector.model.run import IDLE
from loopwatch_collector.store.cost_profiles import Place
from loopwatch_collector.store.errors import StoreError

MIN_PERIOD, MAX_PERIOD = 10, 45  # seconds
MAX_SHARE_OF_TIME = 1 / 25
SIDE_BY_SIDE = 600  # seconds between the last runs of two versions that both still run


class NormalLearner:
    def __init__(self, stores: Stores, clock: Clock) -> None:
        self._stores, self._clock = stores, clock
        self.normals = Normals()
        self._stages: Sequence[CostProfile] | StoreError = ()
        self._restarts: dict[Place, float] = {}
        self._learned_at, self._period = -math.inf, float(MIN_PERIOD)
        self.forget()

    @property
    def stages(self) -> Sequence[CostProfile]:
        """See `CostProfiles.by_stage`. Raises why they could not be read, which then shows as a broken rule."""
        if isinstance(self._stages, StoreError):
            raise self._stages.with_traceback(None)
        return self._stages

    def forget(self) -> None:
        """Reads the stored ones again, as is needed after an erasure."""
        self.normals, self._learned_at = self._stores.normals.all(), -math.inf

    def tick(self, last_write: float) -> None:
        """`last_write` is when runs were last stored, in steady time. They count as over once they have gone idle."""
        steady = self._clock.steady()
        if steady - self._learned_at < self._period:
            return
        restarts = self._stores.normals.restarts()
        has_news = last_write + IDLE >= self._learned_at or restarts != self._restarts
        if not (has_news or isinstance(self._stages, StoreError) or steady - self._learned_at >= REFRESH):
            return
        self._learned_at, self._restarts, began = steady, restarts, time.perf_counter()
        try:
            self._learn(restarts, self._clock.now())
        except StoreError as problem:
            self._stages = problem  # the other rules over time go on, and the stored limits hold
        self._period = min(max((time.perf_counter() - began) / MAX_SHARE_OF_TIME, MIN_PERIOD), MAX_PERIOD)

    def _learn(self, restarts: dict[Place, float], now: float) -> None:
        profiles = self._stores.cost_profiles
        stages = profiles.by_stage(now - WEEK, now, restarts)
        usual = {_key(each): each for each in profiles.usual(now - WEEK, now, restarts)} if stages else {}
        latest = _latest(stages)
        changed = []
        for place in latest.keys() | (restarts.keys() & self.normals.by_place.keys()):
            stored = self.normals.by_place.get(place) or ServiceNormals(*place)
            since = max(restarts.get(place, 0), now - 4 * WEEK)
            before = {agent: normal for agent, normal in stored.by_agent.items() if normal.learned_at > since}
            normals = {
                agent: learn(before.get(agent), usual.get((*place, agent)), stage, now)
                for agent, stage in latest[place].items()
            }
            if before != stored.by_agent or any(is_worth_storing(before.get(a), n) for a, n in normals.items()):
                changed.append(ServiceNormals(*place, before | normals))
        self._stores.normals.put(changed, now)
        self.normals, self._stages = Normals([*self.normals.by_place.values(), *changed]), stages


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
