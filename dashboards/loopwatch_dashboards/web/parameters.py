"""FastAPI dependencies and parameters that several routes share."""

from typing import Annotated

from fastapi import Depends, Query, Request

from loopwatch_dashboards.queries.scope import QueryScope
from loopwatch_dashboards.site import Site

Page = Annotated[int, Query(ge=1, le=40, description="Of 50 rows. Narrow the filter to go further.")]


async def _site(request: Request) -> Site:
    site: Site = request.app.state.site
    return site


CurrentSite = Annotated[Site, Depends(_site)]


async def _who(request: Request) -> str:
    name: str = request.state.person.name
    return name


Who = Annotated[str, Depends(_who)]


async def _scope(
    request: Request,
    site: CurrentSite,
    length: Annotated[str, Query(alias="range", description="By the time received, such as 1h or 7d.")] = "",
    service: str = "",
    environment: str = "",
    start: Annotated[str, Query(alias="from", description="RFC 3339. It takes the place of range.")] = "",
    end: Annotated[str, Query(alias="to", description="RFC 3339. The range ends just before it.")] = "",
) -> QueryScope:
    scope = QueryScope.ending(site.now, length, service, environment, start, end)
    request.state.scope = scope  # for the page's range picker
    return scope


CurrentScope = Annotated[QueryScope, Depends(_scope)]
