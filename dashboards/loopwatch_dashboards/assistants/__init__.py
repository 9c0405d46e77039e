"""What a coding assistant reads: the MCP server, and an alert as Markdown."""
