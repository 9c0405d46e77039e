"""Switches in the agent's environment."""

import os


def is_on(variable: str, default: bool = True) -> bool:
    """A misspelt value counts as off, which sends and changes the least."""
    value = os.environ.get(variable, "").strip().lower()
    return value in ("true", "1", "yes", "on") if value else default
