"""The interface between the sender and a channel."""

from dataclasses import dataclass, field
from typing import Literal, Protocol

from loopwatch_alerts.model.alert import Alert
from loopwatch_alerts.model.notification import Kind
from loopwatch_alerts.model.orders import StoredOrder
from loopwatch_alerts.model.problems import ProblemSize, ProblemStatus
from loopwatch_alerts.model.silences import Silence
from loopwatch_collector.runs.blind_spots import BlindSpot

# Programs get every alert at once. People get a problem's first alert and then digests. Threads get those as one
# message for each problem, with replies. A pager gets them as one incident, and its resolve.
Audience = Literal["programs", "people", "threads", "pager"]


@dataclass(frozen=True)
class Excerpt:
    """The start of the content behind an alert."""

    arguments: str
    result: str
    new_in_prompt: str = ""  # what the prompt gained as the run went wrong


@dataclass(frozen=True)
class Notification:
    """Everything that a channel needs to write one message."""

    id: str  # the same on every retry
    kind: Kind
    base_url: str
    alerts: list[Alert] = field(default_factory=list)
    blind_spots: list[BlindSpot] = field(default_factory=list)
    excerpts: dict[str, Excerpt] = field(default_factory=dict)  # by alert id, only for a channel that opts in
    more_to_come: int = 0
    stops: dict[str, StoredOrder] = field(default_factory=dict)  # by alert id
    regressions: frozenset[str] = frozenset()  # the ids of the alerts that brought their problems back
    statuses: dict[str, ProblemStatus] = field(default_factory=dict)  # by problem, as are the sizes; not for programs
    sizes: dict[str, ProblemSize] = field(default_factory=dict)
    silence: Silence | None = None  # of a summary
    resolves: str = ""  # the problem of a resolve


class DeliveryError(Exception):
    """A message was not accepted. The text is stored and shown, so it must hold nothing of the channel's address."""

    def __init__(
        self, text: str, *, permanent: bool = False, may_be_the_message: bool = False, retry_after: float | None = None
    ) -> None:
        super().__init__(text)
        self.permanent = permanent  # the same message would be refused again
        self.may_be_the_message = may_be_the_message  # a smaller one, or one with other alerts, might be taken
        self.retry_after = retry_after


class Channel(Protocol):
    """A destination for messages, such as a webhook."""

    audience: Audience
    incident_scope: str  # identifies a pager's account, so that incidents outlast a rename; empty for other channels
    spacing: float  # seconds between two messages

    def send(self, message: Notification) -> None:
        """Raises DeliveryError."""
