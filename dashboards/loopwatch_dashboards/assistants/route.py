"""The route of the MCP server."""

from fastapi import APIRouter, Request, Response

from loopwatch_dashboards.web.access import MCP_PATH
from loopwatch_dashboards.web.parameters import CurrentSite
from loopwatch_dashboards.web.roles import open_to

router = APIRouter()


@router.post(MCP_PATH, include_in_schema=False)
@open_to("viewer")
def mcp(request: Request, site: CurrentSite) -> Response:
    # The MCP SDK takes about a second to import, so it is loaded on first use, off the event loop.
    from loopwatch_dashboards.assistants.server import McpResponse, build_server

    if not hasattr(request.app.state, "mcp"):
        request.app.state.mcp = build_server(site)
    return McpResponse(request.app.state.mcp)
