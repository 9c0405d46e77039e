"""Search results."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import RedirectResponse

from loopwatch_dashboards.queries.search import MAX_HITS, search
from loopwatch_dashboards.web.parameters import CurrentSite
from loopwatch_dashboards.web.rendering import as_json, render
from loopwatch_dashboards.web.shapes import Json

router = APIRouter(tags=["Search"])
Text = Annotated[str, Query(alias="q", description="An id, whole or shortened, or part of a tool's name.")]


@router.get("/api/search")
def hits(site: CurrentSite, text: Text = "", limit: Annotated[int, Query(ge=1, le=MAX_HITS)] = MAX_HITS) -> Json:
    """Traces, calls, conversations, users, alerts, problems and tools, among all that is kept."""
    return as_json(search(site, text, limit))


@router.get("/search", include_in_schema=False)
def search_page(request: Request, site: CurrentSite, text: Text = "") -> Response:
    found = search(site, text)
    if len(found.hits) == 1:
        return RedirectResponse(found.hits[0].path, 303)
    return render(request, "search.html", found, kept_days=site.facts_days)
