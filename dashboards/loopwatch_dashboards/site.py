"""What the queries and actions work on. Pages only hand it on to them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from loopwatch_alerts.engine.runtime.alerting import Alerting
from loopwatch_alerts.engine.runtime.retention import KeptDays
from loopwatch_alerts.engine.runtime.size_limit import SizeLimit
from loopwatch_alerts.store.stores import Stores
from loopwatch_dashboards.people import People


@dataclass
class Reloads:
    """What became of the settings file since this server started."""

    applied_at: float
    refusal: str | None = None  # why the file as it is now is not in force
    need_restart: Sequence[str] = ()  # keys


@dataclass(frozen=True)
class Site:
    alerting: Alerting
    people: People
    guards_ingest: bool
    stores_content: bool
    kept: Callable[[], KeptDays]
    size_limit: SizeLimit
    reloads: Reloads

    @property
    def content_days(self) -> float:
        return self.kept().content

    @property
    def facts_days(self) -> float:
        return self.kept().facts

    @property
    def stores(self) -> Stores:
        return self.alerting.stores

    @property
    def base_url(self) -> str:
        return self.alerting.base_url

    @property
    def now(self) -> float:
        return self.alerting.clock.now()
