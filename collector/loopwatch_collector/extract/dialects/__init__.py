"""The only code that knows attribute names. To add a dialect, write a module like `vercel` and list it here."""

from loopwatch_collector.extract.dialects import (
    claude_code,
    codex,
    gemini_cli,
    genai,
    litellm,
    monocle,
    openinference,
    vercel,
)
from loopwatch_collector.extract.dialects.dialect import Attributes, Dialect, Kind

# The first to recognise a span reads it.
DIALECTS = (
    openinference.DIALECT,
    vercel.DIALECT,
    claude_code.DIALECT,
    genai.DIALECT,
    litellm.DIALECT,
    monocle.DIALECT,
    codex.DIALECT,
    gemini_cli.DIALECT,
)
LOG_READERS = {prefix: read for dialect in DIALECTS for prefix, read in dialect.log_readers.items()}
LOG_CONVERTERS = [dialect.span_of_log for dialect in DIALECTS if dialect.span_of_log]
_REPEATS = [dialect.repeats_a_log for dialect in DIALECTS if dialect.repeats_a_log]


def repeats_a_log(attributes: Attributes) -> bool:
    return any(repeats(attributes) for repeats in _REPEATS)


def recognise(attributes: Attributes) -> tuple[Dialect, Kind] | None:
    for dialect in DIALECTS:
        if kind := dialect.kind(attributes):
            return dialect, kind
    return None
