"""The time range, service and environment that a query is about."""

import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Self

from msgspec import Struct

from loopwatch_alerts.model.durations import parse_duration
from loopwatch_alerts.store.alerts import AlertFilter
from loopwatch_collector.store.browsing import TraceFilter
from loopwatch_dashboards.queries.errors import Invalid
from loopwatch_dashboards.site import Site

DEFAULT_RANGE = "24h"
BUCKET_SIZES = (10, 30, 60, 300, 600, 1800, 3600, 3 * 3600, 6 * 3600, 12 * 3600, 86_400)
MAX_BARS = 72
PAGE_SIZE = 50  # rows
RFC_3339 = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(\.\d{1,9})?(Z|[+-]\d\d:\d\d)")
LAST_YEAR = 2200
FOREVER = 2**40


def duration(text: str, name: str) -> float:
    try:
        return parse_duration(text)
    except ValueError as problem:
        raise Invalid(f"{name}: {problem}") from None


def last_page(rows: int) -> int:
    """The highest valid page number. Acting on the last page's rows can make that page disappear."""
    return max(1, -(-rows // PAGE_SIZE))


def parse_time(text: str, name: str) -> float:
    # A plus sign that was not escaped in a URL arrives as a space.
    normalized = re.sub(r" (?=\d\d:\d\d$)", "+", text.upper())
    with suppress(ValueError):
        if RFC_3339.fullmatch(normalized) and (time := datetime.fromisoformat(normalized)).year <= LAST_YEAR:
            return max(0, round(time.timestamp(), 3))
    raise Invalid(f"{name}: give an RFC 3339 time with its zone, up to {LAST_YEAR}, such as 2026-03-01T14:30:00Z")


@dataclass(frozen=True)
class QueryScope:
    """The time range, service and environment that a query covers. An empty name matches all."""

    service: str
    environment: str
    since: float
    end: float  # now, unless the range is pinned
    is_fixed: bool = False  # the range is pinned: it has an explicit end
    is_default: bool = False  # no time was asked for

    @classmethod
    def ending(
        cls, now: float, length: str = "", service: str = "", environment: str = "", start: str = "", end: str = ""
    ) -> Self:
        """From `start` up to but not including `end`. `end` defaults to now, and `start` to `length` before it."""
        last = parse_time(end, "to") if end else now
        seconds = duration(length or DEFAULT_RANGE, "range")
        since = parse_time(start, "from") if start else max(0, last - seconds)
        if (start or end) and since >= last:
            raise Invalid("from must be before to" if end else "from must be in the past, unless to is given")
        return cls(service, environment, since, last, is_fixed=bool(end), is_default=not (length or start or end))

    @property
    def until(self) -> float:
        """The last millisecond included. An unpinned range has no end, since another server's clock may be ahead."""
        return round(self.end - 0.001, 3) if self.is_fixed else FOREVER

    @property
    def step(self) -> int:
        """Seconds in one bar of a chart."""
        length = self.end - self.since
        return next((step for step in BUCKET_SIZES if length / step <= MAX_BARS), int(length // MAX_BARS))

    @property
    def buckets(self) -> list[int]:
        return list(range(int(self.since) // self.step * self.step, int(min(self.end, self.until)) + 1, self.step))

    @property
    def traces(self) -> TraceFilter:
        return TraceFilter(self.since, self.service, self.environment, until=self.until)

    @property
    def alerts(self) -> AlertFilter:
        return AlertFilter(self.service, self.environment, since=self.since, until=self.until)


class Choices(Struct, frozen=True):
    """The options in the pages' filter menus."""

    services: list[str]
    environments: list[str]
    rule_names: list[str]


def choices(site: Site) -> Choices:
    rows = site.stores.browse.services()
    return Choices(
        sorted({row["service"] for row in rows}),
        sorted({row["environment"] for row in rows} - {""}),
        list(site.alerting.setup.rules),
    )


def range_back_to(site: Site, received: float) -> str:
    """The shortest `range` of whole days that holds that time."""
    return f"{max(0, site.now - received) // 86_400 + 1:.0f}d"
