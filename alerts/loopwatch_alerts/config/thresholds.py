"""The numbers that make a rule fire less as they rise. They follow from the rule's settings."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from loopwatch_alerts.model.durations import MAX_DURATION
from loopwatch_alerts.rules.tuning import RuleSettings

MIN_AMOUNT = 1e-6
MAX_AMOUNT = 1e12


@dataclass(frozen=True)
class Threshold:
    key: str
    value: float
    kind: Literal["count", "amount", "time"]
    most: float = MAX_AMOUNT

    def raised(self, steps: int) -> float | str:
        """As a person would write it. A step is one, a minute, or one in the second digit of an amount."""
        if self.kind == "count":
            return int(min(self.value + steps, self.most))
        if self.kind == "time":
            unit = 60 if self.value >= 60 else 1
            return f"{int(min(self.value // unit + steps, MAX_DURATION / unit))}{'m' if unit == 60 else 's'}"
        digits, exponent = f"{max(self.value, MIN_AMOUNT):.9e}".split("e")
        decades, place = divmod(math.floor(float(digits) * 10 + 1e-9) - 10 + steps, 90)
        return min(float(f"{place + 10}e{min(int(exponent) + decades - 1, 99)}"), self.most)


def thresholds_of(settings: RuleSettings) -> Iterator[Threshold]:
    written = settings.model_dump()
    for key, field in type(settings).model_fields.items():
        if field.annotation in (int, float):
            most = min((each.le for each in field.metadata if hasattr(each, "le")), default=MAX_AMOUNT)
            if isinstance(written[key], str):
                yield Threshold(key, getattr(settings, key), "time")
            else:
                yield Threshold(key, written[key], "count" if field.annotation is int else "amount", most)


def switches_of(settings: RuleSettings) -> list[str]:
    """The rule's own, such as `across_runs`."""
    own = (key for key in type(settings).model_fields if key not in RuleSettings.model_fields)
    return [key for key in own if isinstance(getattr(settings, key), bool)]
