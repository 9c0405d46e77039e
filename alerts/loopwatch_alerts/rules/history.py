"""What a rule over time can ask about the past. The engine, a backtest and `check` each answer from what they have."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol


@dataclass(frozen=True)
class Tally:
    """The runs of one version that ended in one minute."""

    service: str
    version: str
    at: int  # Unix seconds
    runs: int
    troubled: int  # those in which a rule with `is_trouble` found something
    environment: str = ""


@dataclass(frozen=True)
class SpendQuery:
    by: str  # service, model, user or conversation
    window: float  # seconds
    above: float  # dollars
    services: tuple[str, ...] = ()  # patterns
    environments: tuple[str, ...] = ()


@dataclass(frozen=True)
class Spend:
    subject: str
    usd: float
    service: str  # the one that spent the most
    environment: str  # empty if there are several


class History(Protocol):
    """Each length of time is in seconds, and ends at the moment that is being judged."""

    def tallies(self, seconds: float, /) -> Sequence[Tally]: ...

    def last_heard(self, seconds: float, /) -> Mapping[str, float]:
        """The services that were active, and when each last was."""

    def spend(self, query: SpendQuery, /) -> Sequence[Spend]:
        """The subjects that spent more than the query's limit."""

    def select(self, sql: str, /) -> Sequence[Mapping[str, Any]]:
        """A user's query over the documented views. It sees only the present, so its rule is `live_only`."""
