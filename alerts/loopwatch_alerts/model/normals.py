"""A service's normal: what its runs usually cost, and the limits that are learned from that."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from msgspec import Struct

from loopwatch_collector.model.cost_profile import CostProfile, Spread
from loopwatch_collector.model.totals import Counts

DAY = 86_400
WEEK = 7 * DAY


@dataclass(frozen=True)
class Measure:
    """Something that a run has a limit on. Its key is the same in a profile and in its rule's settings."""

    key: Literal["usd", "calls"]
    rule: str
    default: float  # until one is learned
    floor: float
    ceiling: float
    always_told: float  # a run above this is told of, however often its service passes the limit

    def spread(self, profile: CostProfile) -> Spread:
        return profile.usd if self.key == "usd" else profile.calls

    def amount(self, counts: Counts) -> float:
        """Indexing is no step of an agent, so embeddings cost money but don't count as calls."""
        return counts.cost_usd or 0 if self.key == "usd" else counts.llm_calls - counts.embedding_calls

    def is_passed(self, counts: Counts, limit: float) -> bool:
        return self.amount(counts) > limit if self.key == "usd" else self.amount(counts) >= limit


USD = Measure("usd", "cost_per_trace", default=1.0, floor=0.25, ceiling=25.0, always_told=25.0)
CALLS = Measure("calls", "llm_calls_per_trace", default=100, floor=30, ceiling=100_000, always_told=1000)
MEASURES = USD, CALLS


class Limit(Struct, frozen=True, omit_defaults=True):
    value: float
    is_learned: bool = False
    told_once_below: float = 0.0  # most runs pass the limit, so those below this are told of once a week
    is_held_back: bool = False  # the runs call for a higher one, but it may not rise that fast
    lows: tuple[tuple[int, float], ...] = ()  # its lowest value on each of the last days, by the day since 1970


class Normal(Struct, frozen=True):
    """Of one service and environment, or of one of its root agents."""

    usual: CostProfile  # what the limits were learned from
    limits: dict[str, Limit]  # by the measure's key
    learned_at: float = 0.0

    @property
    def is_known(self) -> bool:
        return any(limit.is_learned for limit in self.limits.values())


class ServiceNormals(Struct, frozen=True):
    """What is stored for one service and environment."""

    service: str
    environment: str
    by_agent: dict[str, Normal] = {}  # "" stands for all its agents together


class Normals:
    """Those of every service. A new object replaces it, so any thread may read one."""

    def __init__(self, stored: Iterable[ServiceNormals] = ()) -> None:
        self.by_place = {(each.service, each.environment): each for each in stored}

    def limit(self, measure: Measure, service: str, environment: str, agent: str) -> tuple[Limit, Normal | None]:
        """A run whose agent is not known yet gets the highest limit that it could have."""
        stored = self.by_place.get((service, environment))
        by_agent = stored.by_agent if stored else {}
        learned = {name: normal for name, normal in by_agent.items() if normal.limits[measure.key].is_learned}
        if agent in learned and agent:
            normal: Normal | None = learned[agent]
        elif agent and any(normal.usual.total.agent not in ("", agent) for normal in learned.values()):
            normal = by_agent.get(agent)  # what is usual for other agents says nothing of this one
        else:
            normal = max(learned.values(), key=lambda each: each.limits[measure.key].value, default=by_agent.get(""))
        if normal is None:
            return Limit(measure.default, told_once_below=measure.always_told), None
        return normal.limits[measure.key], normal if normal.is_known else None
