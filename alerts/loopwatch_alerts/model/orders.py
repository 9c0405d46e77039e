"""An order as the server keeps it. Guards are sent only the part that `for_guards` gives."""

from typing import Literal

from msgspec import Struct

from loopwatch_alerts.model.matchers import matches
from loopwatch_collector.model.orders import Order

UNTIL_WITHDRAWN = float(2**40)
# A guard that sees only tool calls raises inside a tool, and the framework may hand that to the model.
GuardState = Literal["enforces", "tools_only", "observes", "not_listening", "none"]
Progress = Literal["asked", "stopped", "not_stopped", "no_guard", "observes", "not_listening"]
StopState = Progress | Literal["running", "ended", "no_run"]  # of an alert's run, with or without a stop
PROGRESS_BEFORE_OBEYED: dict[GuardState, Progress] = {
    "enforces": "asked",
    "tools_only": "asked",
    "observes": "observes",
    "not_listening": "not_listening",
    "none": "no_guard",
}


class StoredOrder(Struct, frozen=True, kw_only=True):
    id: str
    kind: Literal["stop", "pause", "budget"]
    reason: str  # an end user may read it
    service: str = ""  # of a stop or a pause
    service_patterns: tuple[str, ...] = ()  # of a budget; none at all matches every service
    environment: str = ""
    keys: tuple[str, ...] = ()
    attribute: str = ""
    by: str = ""  # who gave it
    alert_id: str = ""  # it is erased with this alert
    created: float
    expires: float = UNTIL_WITHDRAWN
    obeyed_at: float | None = None  # when a guard ended the run of a stop
    guard: GuardState = "enforces"  # of that run
    went_on: bool = False  # it has made calls since its guard ended it
    may_go_on: bool = False  # it is too early to tell

    @property
    def progress(self) -> Progress:
        """How far a stop has got, as last stored."""
        if self.went_on:
            return "not_stopped"
        return "stopped" if self.obeyed_at and not self.may_go_on else PROGRESS_BEFORE_OBEYED[self.guard]

    def is_for(self, service: str) -> bool:
        return matches(self.service_patterns, service) if self.kind == "budget" else self.service == service

    def for_guards(self, now: float) -> Order:
        left = None if self.expires == UNTIL_WITHDRAWN else round(max(0.0, self.expires - now), 3)
        return Order(self.id, self.kind, self.reason, self.keys, self.attribute, self.environment, left)
