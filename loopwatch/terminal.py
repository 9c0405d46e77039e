"""Text from spans, made safe to print."""


def escape_controls(text: str) -> str:
    """Escapes control characters, which could move the cursor, forge a line or reverse the text."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
