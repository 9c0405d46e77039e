"""Text from spans, made safe to print."""


def harmless(text: str) -> str:
    """Control characters could move the cursor, start a line of their own or reverse the text."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
