"""A problem is all alerts with one service, environment, rule, tool and cause. Its state follows from its history."""

from collections.abc import Iterable
from typing import Literal, Self

from msgspec import Struct

from loopwatch_alerts.model.alert import Alert

ProblemState = Literal["open", "acknowledged", "resolved"]
Action = Literal[
    "acknowledged", "unacknowledged", "resolved", "reopened", "noted", "regressed", "regression_withdrawn", "cleared"
]
ESCALATION_FACTOR = 10


class ProblemSize(Struct, frozen=True):
    """How large a problem is. Retracted alerts don't count."""

    alert_count: int = 0
    cost_usd: float | None = None
    wasted_usd: float | None = None
    critical: bool = False
    without_imported: "ProblemSize | None" = None  # where some of its alerts were imported

    @property
    def live(self) -> "ProblemSize":
        """What decides whether a channel is told, so that an import neither causes a message nor holds one back."""
        return self.without_imported or self

    def has_outgrown(self, earlier: "ProblemSize") -> bool:
        """Whether alerts, cost or waste have grown tenfold, or the problem has become critical."""
        if earlier.without_imported and not earlier.live.alert_count:  # all were imported, and stand for one alert
            earlier = ProblemSize(1, critical=earlier.critical)
        pairs = zip(self.live._amounts(), earlier.live._amounts(), strict=True)
        return self.live.critical > earlier.live.critical or any(
            now >= ESCALATION_FACTOR * then for now, then in pairs if now and then
        )

    def _amounts(self) -> tuple[float | None, ...]:
        return self.alert_count, self.cost_usd, self.wasted_usd


class HistoryEvent(Struct, frozen=True, omit_defaults=True):
    """One line in the history of a problem or an alert."""

    at: float
    action: Action = "acknowledged"
    by: str = ""  # empty for Loopwatch's own events, and for old acknowledgements stored without a name
    note: str = ""
    size: ProblemSize = ProblemSize()  # of a problem when it was acknowledged
    alert_id: str = ""  # the alert that caused a regression, or whose acknowledgement became its problem's
    version: str = ""  # of that alert's service


class ProblemStatus(Struct, frozen=True):
    """A problem's current state, computed from its history."""

    state: ProblemState = "open"
    acknowledgement: HistoryEvent | None = None  # while it is acknowledged
    resolution: HistoryEvent | None = None  # the latest, also after it was reopened or came back
    regression: HistoryEvent | None = None  # from when it came back until it is resolved again
    history: tuple[HistoryEvent, ...] = ()  # oldest first

    @classmethod
    def after(cls, events: Iterable[HistoryEvent]) -> Self:
        history = tuple(events)
        state: ProblemState = "open"
        acknowledgement = resolution = regression = None
        for event in history:
            match event.action:
                case "acknowledged":
                    state, acknowledgement = "acknowledged", event
                case "resolved" | "cleared":
                    state, acknowledgement, resolution, regression = "resolved", None, event, None
                case "regressed":
                    state, acknowledgement, regression = "open", None, event
                case "regression_withdrawn":
                    state, acknowledgement, regression = "resolved", None, None
                case "reopened":
                    state, acknowledgement = "open", None
        return cls(state, acknowledgement, resolution, regression, history)

    @property
    def clearing(self) -> HistoryEvent | None:
        """The latest resolution, if a change of settings made it and not a person."""
        return self.resolution if self.resolution and self.resolution.action == "cleared" else None

    def comes_back_with(self, alert: Alert) -> bool:
        """Whether the alert is a regression. A run that began before the fix says nothing about the fix."""
        is_resolved = self.resolution is not None and self.state == "resolved"
        return is_resolved and self.began_after_resolution(alert)

    def began_after_resolution(self, alert: Alert) -> bool:
        return self.resolution is not None and (alert.began or alert.created) > self.resolution.at

    def needs_someone(self, size: ProblemSize) -> bool:
        return size.has_outgrown(self.acknowledgement.size) if self.acknowledgement else self.state == "open"
