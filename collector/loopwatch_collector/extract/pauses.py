"""Whether a tool's span says that it stopped to wait for a person, and will be started again under the same id."""

import re

from loopwatch_collector.extract.dialects import common
from loopwatch_collector.extract.dialects.dialect import ToolContent
from loopwatch_collector.model.span import Span

# What LangGraph, Pydantic AI and Strands raise for it. Some instrumentors mark the span as failed, and some don't.
_RAISED = re.compile(
    r"(?:[\w.]*\.)?(?:GraphInterrupt|NodeInterrupt|ApprovalRequired|CallDeferred|InterruptException)\b"
)
PYDANTIC_AI_DEFERRAL = "pydantic_ai.tool.deferral.name"
# Google ADK has the tool return a placeholder, in the framework's words or the tool's own.
ADK_SCOPES = ("gcp.vertex.agent", "openinference.instrumentation.google_adk")
_CONSENT, _OWED = r"(?:approval|confirmation|authori[sz]ation)", r"(?:requir|need|await|waiting|pending)"
_PLACEHOLDER = re.compile(rf"{_OWED}.{{0,30}}{_CONSENT}|{_CONSENT}.{{0,10}}{_OWED}", re.IGNORECASE)
MAX_PLACEHOLDER_LENGTH = 400


def is_paused(span: Span, content: ToolContent) -> bool:
    if PYDANTIC_AI_DEFERRAL in span.attributes:
        return True
    if (span.events or common.has_failed(span)) and any(map(_RAISED.match, common.error_of(span))):
        return True
    result = str(content.result) if span.scope in ADK_SCOPES else ""
    return 0 < len(result) <= MAX_PLACEHOLDER_LENGTH and _PLACEHOLDER.search(result) is not None
