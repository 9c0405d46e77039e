"""A rule's thresholds: its numeric settings, each of which makes it fire less as it rises."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from loopwatch_alerts.model.durations import MAX_DURATION
from loopwatch_alerts.rules.limits import LimitSettings
from loopwatch_alerts.rules.tuning import RuleSettings

MIN_AMOUNT = 1e-6
MAX_AMOUNT = 1e12


@dataclass(frozen=True)
class Threshold:
    """One numeric setting and its current value."""

    key: str
    value: float
    kind: Literal["count", "amount", "time"]
    maximum: float = MAX_AMOUNT

    def raised(self, steps: int) -> float | str:
        """The value, raised by some steps to a round number.

        A step is 1 for a count, a minute or a second for a time, and 1 in the second significant digit for an amount.
        """
        if self.kind == "count":
            return int(min(self.value + steps, self.maximum))
        if self.kind == "time":
            unit = 60 if self.value >= 60 else 1
            return f"{int(min(self.value // unit + steps, MAX_DURATION / unit))}{'m' if unit == 60 else 's'}"
        digits, exponent = f"{max(self.value, MIN_AMOUNT):.9e}".split("e")
        decades, place = divmod(math.floor(float(digits) * 10 + 1e-9) - 10 + steps, 90)
        return min(float(f"{place + 10}e{min(int(exponent) + decades - 1, 99)}"), self.maximum)


def thresholds_of(settings: RuleSettings, learned: float | None = None) -> Iterator[Threshold]:
    """`learned` is what `auto` stood for."""
    written = settings.model_dump()
    for key, field in type(settings).model_fields.items():
        if isinstance(settings, LimitSettings) and key == settings.measure.key:
            yield Threshold(
                key, settings.fixed or learned or settings.measure.default, "amount" if key == "usd" else "count"
            )
        elif field.annotation in (int, float):
            maximum = min(
                (constraint.le for constraint in field.metadata if hasattr(constraint, "le")), default=MAX_AMOUNT
            )
            if isinstance(written[key], str):
                yield Threshold(key, getattr(settings, key), "time")
            else:
                yield Threshold(key, written[key], "count" if field.annotation is int else "amount", maximum)


def switches_of(settings: RuleSettings) -> list[str]:
    """The boolean settings that are specific to this rule, such as `across_runs`."""
    own = (key for key in type(settings).model_fields if key not in RuleSettings.model_fields)
    return [key for key in own if isinstance(getattr(settings, key), bool)]
