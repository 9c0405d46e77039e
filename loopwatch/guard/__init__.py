"""Stops a loop or a second execution in the agent's own process. It needs no server."""
