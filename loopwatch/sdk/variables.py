"""Switches in the agent's environment."""

import os


def is_on(variable: str) -> bool:
    """For what is on by default. A value that is misspelt was still set to turn it off."""
    return os.environ.get(variable, "").strip().lower() in ("", "true", "1", "yes", "on")
