"""Tools across runs."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from loopwatch_collector.store.tool_usage import BY_NAME, MAX_TOOLS, Only, ToolOrder
from loopwatch_dashboards.queries.scope import choices
from loopwatch_dashboards.queries.tools import page_of_calls, tool_rows
from loopwatch_dashboards.web.parameters import CurrentScope, CurrentSite, Page
from loopwatch_dashboards.web.rendering import as_json, render
from loopwatch_dashboards.web.shapes import Json

router = APIRouter(tags=["Tools"])
Tool = Annotated[str, Query(min_length=1)]  # in the query, since a name may hold a slash


@router.get("/api/tools")
def tools(site: CurrentSite, scope: CurrentScope, sort: ToolOrder = "repeats") -> Json:
    """A repeat is a call that the agent had already made since the last user message."""
    return as_json({"tools": tool_rows(site, scope, sort)})


@router.get("/api/tools/calls")
def calls(site: CurrentSite, scope: CurrentScope, tool: Tool, page: Page = 1, only: Only = "") -> Json:
    """The calls of one tool, or only its failures or repeats, newest first."""
    return as_json(page_of_calls(site, scope, tool, page, only))


@router.get("/tools", include_in_schema=False)
def tools_page(request: Request, site: CurrentSite, scope: CurrentScope, sort: ToolOrder = "repeats") -> Response:
    rows = tool_rows(site, scope, sort)
    return render(request, "tools.html", choices(site), tools=rows, sort=sort, by_name=BY_NAME, most=MAX_TOOLS)


@router.get("/tools/calls", include_in_schema=False)
def calls_page(
    request: Request, site: CurrentSite, scope: CurrentScope, tool: Tool, page: Page = 1, only: Only = ""
) -> Response:
    return render(request, "tool_calls.html", page_of_calls(site, scope, tool, page, only), choices(site), only=only)
