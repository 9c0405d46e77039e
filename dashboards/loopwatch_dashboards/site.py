"""What the queries and actions work on. Pages only hand it on to them."""

from dataclasses import dataclass

from loopwatch_alerts.engine.alerting import Alerting
from loopwatch_alerts.store.stores import Stores
from loopwatch_dashboards.people import People


@dataclass(frozen=True)
class Site:
    alerting: Alerting
    people: People
    guards_ingest: bool
    stores_content: bool
    content_days: float
    facts_days: float

    @property
    def stores(self) -> Stores:
        return self.alerting.stores

    @property
    def base_url(self) -> str:
        return self.alerting.base_url

    @property
    def now(self) -> float:
        return self.alerting.clock()
