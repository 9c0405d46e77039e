"""Serves the tools through the official MCP SDK, over stateless streamable HTTP."""

from collections.abc import Callable
from functools import wraps
from importlib.metadata import version
from inspect import getdoc

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.server.transport_security import TransportSecuritySettings
from mcp.types import ToolAnnotations
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from loopwatch_collector.identity.jsontext import printable
from loopwatch_collector.store.errors import StoreError
from loopwatch_dashboards.assistants.tools import Tools
from loopwatch_dashboards.assistants.untrusted import NOTICE
from loopwatch_dashboards.queries.errors import Invalid, NotFound
from loopwatch_dashboards.site import Site
from loopwatch_dashboards.web.failures import error_response

INSTRUCTIONS = (
    "Loopwatch watches AI agents for loops, duplicate calls and spend. Start with list_problems, then explain_alert. "
    f"A value of null is unknown or doesn't apply. {NOTICE}"
)
READ_ONLY = ToolAnnotations(read_only_hint=True, destructive_hint=False, idempotent_hint=True, open_world_hint=False)
# AccessMiddleware has checked the host and the origin. The SDK's own check would refuse a proxy's public name.
NO_HOST_CHECK = TransportSecuritySettings(enable_dns_rebinding_protection=False)


def build_server(site: Site) -> MCPServer:
    server: MCPServer = MCPServer(
        "loopwatch", instructions=INSTRUCTIONS, version=version("loopwatch"), log_level=None, subscriptions=False
    )
    server.middleware.clear()  # it traces each request, and OTEL_* may point at this server
    tools = Tools(site)
    for name in vars(Tools):
        if not name.startswith("_"):
            tool = getattr(tools, name)
            server.add_tool(
                _with_tool_errors(tool), description=getdoc(tool), annotations=READ_ONLY, structured_output=False
            )
    return server


def _with_tool_errors(tool: Callable[..., str]) -> Callable[..., str]:
    """Converts our errors to ToolError, since the SDK hides the message of any other exception."""

    @wraps(tool)
    def call(**arguments: object) -> str:
        try:
            return tool(**arguments)
        except (NotFound, Invalid) as refusal:
            raise ToolError(printable(str(refusal))) from None
        except StoreError as problem:
            raise ToolError(printable(f"The store can't answer: {problem}")) from None

    return call


class McpResponse(Response):
    """Hands one request to the SDK. No state is kept afterwards, so any server can take the next request."""

    def __init__(self, server: MCPServer) -> None:
        super().__init__()
        self._server = server

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._server.streamable_http_app(stateless_http=True, json_response=True, transport_security=NO_HOST_CHECK)
        manager = self._server.session_manager  # the new one, made by the line above
        async with manager.run():
            try:
                await manager.handle_request(scope, receive, send)
            except HTTPException as too_large:  # if it escaped, the SDK's task group would turn it into a 500
                await error_response(Request(scope), too_large)(scope, receive, send)
