"""Tools across runs."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from loopwatch_collector.runs.summary import rfc3339
from loopwatch_dashboards.pages.choices import choices
from loopwatch_dashboards.pages.shapes import Json
from loopwatch_dashboards.rendering import render
from loopwatch_dashboards.scope import PAGE, CurrentScope, Page
from loopwatch_dashboards.site import CurrentSite

router = APIRouter(tags=["Tools"])
Tool = Annotated[str, Query(min_length=1)]  # in the query, since a name may hold a slash


@router.get("/api/tools")
def tools(site: CurrentSite, scope: CurrentScope) -> Json:
    """A repeat is a call that the agent had already made since the last user message."""
    rows = site.stores.browse.tools(scope.traces())
    for row in rows:
        row["p50_ms"], row["p95_ms"] = row.pop("latency_ms")
        row["errors"] = row.pop("failures")
        row["repeat_rate"] = row["repeats"] / max(row["calls"], 1)
    return {"tools": rows}


@router.get("/api/tools/calls")
def calls(site: CurrentSite, scope: CurrentScope, tool: Tool, page: Page = 1) -> Json:
    """Every call of one tool, newest first."""
    rows = site.stores.browse.calls_of_tool(scope.traces(tool=tool), PAGE + 1, (page - 1) * PAGE)
    for row in rows:
        row["started_at"], row["args_hash"] = rfc3339(row.pop("started_ns")), row["args_hash"] or None
    return {"tool": tool, "calls": rows[:PAGE], "page": page, "more": len(rows) > PAGE}


@router.get("/tools", include_in_schema=False)
def tools_page(request: Request, site: CurrentSite, scope: CurrentScope) -> Response:
    return render(request, "tools.html", **tools(site, scope), **choices(site))


@router.get("/tools/calls", include_in_schema=False)
def calls_page(request: Request, site: CurrentSite, scope: CurrentScope, tool: Tool, page: Page = 1) -> Response:
    return render(request, "tool_calls.html", **calls(site, scope, tool, page), **choices(site))
