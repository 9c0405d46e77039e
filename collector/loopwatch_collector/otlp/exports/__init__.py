"""Readers of what other products save. To add one, write a module like `langsmith` and list it here."""

from loopwatch_collector.otlp.exports import claude_code, codex, langfuse, langsmith, phoenix
from loopwatch_collector.otlp.exports.reader import Reader

# The first to know a record reads it.
READERS: tuple[type[Reader], ...] = (
    codex.Rollout,
    langfuse.Observations,
    langsmith.Runs,
    phoenix.Spans,
    claude_code.Session,  # once it has begun, it takes any line with a type
)
