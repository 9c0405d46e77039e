"""The data that periodic rules can query. The engine, backtests and `check` each implement `History`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from loopwatch_alerts.model.periods import Period
from loopwatch_collector.model.cost_profile import CostProfile


@dataclass(frozen=True)
class RunCounts:
    """The runs of one version that ended in one minute."""

    service: str
    version: str
    at: int  # Unix seconds
    runs: int
    troubled: int  # those in which a rule with `is_trouble` found something
    environment: str = ""


@dataclass(frozen=True)
class SpendQuery:
    """Asks what each subject of a budget, such as each user, has spent."""

    by: str  # as `spend_by` gives it
    period: Period
    at_least: float  # dollars
    services: tuple[str, ...] = ()  # patterns
    environments: tuple[str, ...] = ()
    known_names: tuple[str, ...] = ()  # subjects whose sealed keys can be mapped back to a name


@dataclass(frozen=True)
class Spend:
    """What one subject has spent."""

    key: str  # of the subject, sealed
    name: str  # empty if it was only seen with content off, and is not among the query's `known_names`
    usd: float = 0.0
    calls: int = 0
    unpriced: int = 0
    service: str = ""  # the one that spent the most
    environments: tuple[str, ...] = ()
    is_named_in_spans: bool = False


class History(Protocol):
    """Queries over the past. Each takes a number of seconds, counted back from the moment being judged."""

    def tallies(self, seconds: float, /) -> Sequence[RunCounts]: ...

    def last_heard(self, seconds: float, /) -> Mapping[str, float]:
        """The services that were active, and when each last was."""

    def spend(self, query: SpendQuery, /) -> Sequence[Spend]:
        """The subjects that spent at least the query's amount."""

    def cost_stages(self) -> Sequence[CostProfile]:
        """What the last week's runs cost, by version; see `CostProfiles.by_stage`."""

    def select(self, sql: str, /) -> Sequence[Mapping[str, Any]]:
        """A user's query over the documented views. It sees only the present, so its rule is `live_only`."""
