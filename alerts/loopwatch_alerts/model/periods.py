"""A budget's period: a sliding window, or a calendar day or month."""

import math
from dataclasses import dataclass
from datetime import datetime, time, timedelta
from typing import Annotated, Literal
from zoneinfo import ZoneInfo

from pydantic import AfterValidator, PlainSerializer, PlainValidator

from loopwatch_alerts.model.durations import UNITS, format_duration, parse_duration

Length = float | Literal["day", "month"]
UTC = "UTC"


@dataclass(frozen=True)
class Period:
    """The time over which a budget adds up spend. `length` is in seconds for a sliding window."""

    length: Length
    timezone: str = UTC

    @property
    def slides(self) -> bool:
        return not isinstance(self.length, str)

    @property
    def words(self) -> str:
        return (
            f"a calendar {self.length} ({self.timezone})"
            if isinstance(self.length, str)
            else format_duration(self.length)
        )

    @property
    def days_to_keep(self) -> float:
        """The retention that this period needs.

        Retention drops whole UTC days, so 30 days is enough to keep the 1st of a UTC month until the 31st ends.
        """
        if isinstance(self.length, str):
            return 1 if self.length == "day" else 30 if self.timezone == UTC else 31
        return self.length / UNITS["d"]

    def start(self, now: float) -> float:
        """A sliding window advances in steps of 1/60 of its length, at most a minute, so that sums can be cached."""
        if isinstance(self.length, str):
            return self._first_midnight(now).timestamp()
        step = min(60, self.length / 60)
        return math.ceil((now - self.length) / step) * step

    def end(self, now: float) -> float:
        """A time by which all spend so far has left the period. It changes only once per period."""
        if not isinstance(self.length, str):
            return (now // self.length + 2) * self.length
        first = self._first_midnight(now)
        return (first + timedelta(1) if self.length == "day" else (first + timedelta(32)).replace(day=1)).timestamp()

    def _first_midnight(self, now: float) -> datetime:
        zone = ZoneInfo(self.timezone)
        today = datetime.fromtimestamp(now, zone).date()
        return datetime.combine(today if self.length == "day" else today.replace(day=1), time(), zone)


def _length(given: object) -> Length:
    if given in ("day", "month"):
        return "day" if given == "day" else "month"
    try:
        return parse_duration(given)
    except ValueError as problem:
        raise ValueError(f"{problem}, or else day or month") from None


def _timezone(name: str) -> str:
    try:
        ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise ValueError("give the name of a time zone, such as UTC or Europe/Berlin") from None
    return name


WindowLength = Annotated[
    Length,
    PlainValidator(_length, json_schema_input_type=str),
    PlainSerializer(lambda length: length if isinstance(length, str) else f"{length:.3f}s"),
]
Timezone = Annotated[str, AfterValidator(_timezone)]
