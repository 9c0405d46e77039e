"""Switches in the agent's environment."""

import os


def is_on(variable: str) -> bool:
    """Reads a switch that is on by default. A misspelt value counts as off, since that is why someone would set it."""
    return os.environ.get(variable, "").strip().lower() in ("", "true", "1", "yes", "on")
