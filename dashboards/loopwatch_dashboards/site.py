"""What the pages and the API work on."""

from dataclasses import dataclass
from functools import cached_property
from typing import Annotated

from fastapi import Depends, Request

from loopwatch_alerts.engine.alerting import Alerting
from loopwatch_alerts.store.stores import Stores
from loopwatch_dashboards.sessions import Sessions


@dataclass(frozen=True)
class Site:
    alerting: Alerting
    admin_token: str | None
    guards_ingest: bool
    stores_content: bool
    content_days: float
    facts_days: float

    @property
    def stores(self) -> Stores:
        return self.alerting.stores

    @cached_property
    def sessions(self) -> Sessions | None:
        return Sessions(self.stores.database, self.admin_token) if self.admin_token else None

    @property
    def now(self) -> float:
        return self.alerting.clock()


async def site_of(request: Request) -> Site:
    site: Site = request.app.state.site
    return site


CurrentSite = Annotated[Site, Depends(site_of)]
