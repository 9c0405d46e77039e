"""The time range, service and environment that every page takes from its URL."""

from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import Depends, HTTPException, Query

from loopwatch_alerts.model.durations import seconds_of
from loopwatch_alerts.store.alerts import AlertFilter
from loopwatch_collector.store.browsing import TraceFilter
from loopwatch_dashboards.site import CurrentSite

DEFAULT_RANGE = "24h"
STEPS = (10, 30, 60, 300, 600, 1800, 3600, 3 * 3600, 6 * 3600, 12 * 3600, 86_400)
MOST_BARS = 72
PAGE = 50

Page = Annotated[int, Query(ge=1, le=40, description="Of 50 rows. Narrow the filter to go further.")]


def duration(text: str, name: str) -> float:
    try:
        return seconds_of(text)
    except ValueError as problem:
        raise HTTPException(400, f"{name}: {problem}") from None


@dataclass(frozen=True)
class Scope:
    range: str  # empty when the URL gives none
    service: str
    environment: str
    since: float
    now: float

    @property
    def step(self) -> int:
        """Seconds in one bar of a chart."""
        length = self.now - self.since
        return next((step for step in STEPS if length / step <= MOST_BARS), int(length // MOST_BARS))

    @property
    def buckets(self) -> list[int]:
        return list(range(int(self.since) // self.step * self.step, int(self.now) + 1, self.step))

    def traces(self, **more: Any) -> TraceFilter:
        return TraceFilter(self.since, self.service, self.environment, **more)

    def alerts(self, **more: Any) -> AlertFilter:
        return AlertFilter(self.service, self.environment, since=more.pop("since", self.since), **more)


async def _scope(
    site: CurrentSite,
    length: Annotated[str, Query(alias="range", description="By the time received, such as 1h or 7d.")] = "",
    service: str = "",
    environment: str = "",
) -> Scope:
    now = site.now
    return Scope(length, service, environment, max(0, now - duration(length or DEFAULT_RANGE, "range")), now)


CurrentScope = Annotated[Scope, Depends(_scope)]
