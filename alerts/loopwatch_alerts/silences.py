"""Silences and acknowledgements."""

from typing import Literal, get_args

from msgspec import Struct

from loopwatch_alerts.alert import Alert
from loopwatch_alerts.matchers import matches
from loopwatch_collector.blind_spots import BlindSpot

Label = Literal["service", "environment", "rule", "tool", "severity", "cause"]
LABELS: tuple[Label, ...] = get_args(Label)


class Silence(Struct, frozen=True):
    """Keeps matching alerts from every channel until it expires. They are still stored and shown."""

    id: str
    matchers: dict[Label, str]
    reason: str
    created: float
    expires: float

    def covers(self, about: Alert | BlindSpot, now: float) -> bool:
        wanted = self.matchers.items()
        return now < self.expires and all(matches((pattern,), getattr(about, name, "")) for name, pattern in wanted)


class Acknowledgement(Struct, frozen=True):
    """Someone is on it, so the alert is not reported again as its cost grows."""

    at: float
    note: str = ""
