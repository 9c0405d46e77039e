"""Where messages are stored."""

MESSAGES: list[str] = []
