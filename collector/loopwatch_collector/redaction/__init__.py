"""Takes secrets and oversized attachments out of spans, in the agent and in the server."""
