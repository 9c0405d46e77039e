"""The time range, service and environment that a query is about."""

from dataclasses import dataclass
from typing import Self

from msgspec import Struct

from loopwatch_alerts.model.durations import seconds_of
from loopwatch_alerts.store.alerts import AlertFilter
from loopwatch_collector.store.browsing import TraceFilter
from loopwatch_dashboards.queries.errors import Invalid
from loopwatch_dashboards.site import Site

DEFAULT_RANGE = "24h"
STEPS = (10, 30, 60, 300, 600, 1800, 3600, 3 * 3600, 6 * 3600, 12 * 3600, 86_400)
MOST_BARS = 72
PAGE = 50  # rows


def duration(text: str, name: str) -> float:
    try:
        return seconds_of(text)
    except ValueError as problem:
        raise Invalid(f"{name}: {problem}") from None


def last_page(rows: int) -> int:
    """Acting on the rows of a list's last page can leave it with one page fewer."""
    return max(1, -(-rows // PAGE))


@dataclass(frozen=True)
class Scope:
    range: str  # empty when none was given
    service: str
    environment: str
    since: float
    now: float

    @classmethod
    def ending(cls, now: float, length: str = "", service: str = "", environment: str = "") -> Self:
        return cls(length, service, environment, max(0, now - duration(length or DEFAULT_RANGE, "range")), now)

    @property
    def step(self) -> int:
        """Seconds in one bar of a chart."""
        length = self.now - self.since
        return next((step for step in STEPS if length / step <= MOST_BARS), int(length // MOST_BARS))

    @property
    def buckets(self) -> list[int]:
        return list(range(int(self.since) // self.step * self.step, int(self.now) + 1, self.step))

    @property
    def traces(self) -> TraceFilter:
        return TraceFilter(self.since, self.service, self.environment)

    @property
    def alerts(self) -> AlertFilter:
        return AlertFilter(self.service, self.environment, since=self.since)


class Choices(Struct, frozen=True):
    """What a scope or a filter can be narrowed to."""

    services: list[str]
    environments: list[str]
    rule_names: list[str]


def choices(site: Site) -> Choices:
    rows = site.stores.browse.services()
    return Choices(
        sorted({row["service"] for row in rows}),
        sorted({row["environment"] for row in rows} - {""}),
        list(site.alerting.rules),
    )
