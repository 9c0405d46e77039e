"""A real MCP server that sends its own spans to Loopwatch: python -m tests.support.mcp_shop [HTTP_PORT]"""

import sys

from mcp.server import MCPServer

import loopwatch
from tests.support.agents import Shop

if __name__ == "__main__":
    loopwatch.instrument(service_name="shop-mcp")
    server = MCPServer("shop", log_level="CRITICAL")
    for tool in Shop().tools():
        server.add_tool(tool)
    if sys.argv[1:]:
        server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
    else:
        server.run()
