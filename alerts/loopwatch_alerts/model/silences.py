"""Silences."""

from typing import Literal, get_args

from msgspec import Struct

from loopwatch_alerts.model.alert import Alert
from loopwatch_alerts.model.matchers import matches
from loopwatch_collector.runs.blind_spots import BlindSpot

Label = Literal["service", "environment", "rule", "tool", "severity", "cause"]
LABELS: tuple[Label, ...] = get_args(Label)
# A problem's id tells it from its siblings, which labels can't: an absent label and `*` both match anything.
Matcher = Literal[Label, "problem_id"]
BLIND_SPOT_LABELS = {"rule": "blind_spot", "severity": "warning"}  # the labels that routes give a blind spot


class Silence(Struct, frozen=True):
    """Holds matching alerts back from every channel until it expires. They are still stored and shown."""

    id: str
    matchers: dict[Matcher, str]
    reason: str
    created: float
    expires: float
    by: str = ""
    unmatched: tuple[Label, ...] = ()  # the matchers that matched nothing known when it was added

    @property
    def labels(self) -> dict[Matcher, str]:
        """The matchers that a person can read."""
        return {name: pattern for name, pattern in self.matchers.items() if name != "problem_id"}

    def is_in_force(self, now: float) -> bool:
        """If the clock steps back, the silence lasts at most twice as long as was asked."""
        return self.created - (self.expires - self.created) <= now < self.expires

    def covers(self, about: Alert | BlindSpot, now: float) -> bool:
        default_labels = BLIND_SPOT_LABELS if isinstance(about, BlindSpot) else {}
        return self.is_in_force(now) and all(
            matches((pattern,), getattr(about, name, default_labels.get(name)))
            for name, pattern in self.matchers.items()
        )
