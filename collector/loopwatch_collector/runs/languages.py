"""Which language a span's sender is written in, so that advice fits it."""

import re
from functools import lru_cache

from loopwatch_collector.model.facts import SpanFacts

PYTHON, NODE = "python", "nodejs"
COMMAND_LINE = "command line"  # an agent whose code can't be changed, whatever it is written in
_COMMAND_LINE_SCOPE = re.compile(r"claude_code|gemini.cli|^codex")
_NODE_SCOPE = re.compile(r"^(?:@|ai$|gen_ai$)")  # npm's scoped packages, and the Vercel AI SDK


def language_of(span: SpanFacts) -> str:
    return _language(span.language, span.scope)


@lru_cache(maxsize=256)
def _language(reported: str, scope: str) -> str:
    """A resource that was built by hand names no language."""
    if _COMMAND_LINE_SCOPE.search(scope):
        return COMMAND_LINE
    return reported or (NODE if _NODE_SCOPE.match(scope) else PYTHON)
