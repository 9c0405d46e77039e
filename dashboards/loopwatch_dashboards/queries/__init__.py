"""Read-only queries that the pages, the API and MCP share. They know nothing of HTTP or HTML."""
