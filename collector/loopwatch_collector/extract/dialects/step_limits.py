"""How each framework shows that it stopped a run at its step limit."""

import re

from loopwatch_collector.extract.dialects.common import error_of, has_failed
from loopwatch_collector.extract.messages import list_of, text_of
from loopwatch_collector.extract.replies import count
from loopwatch_collector.model.span import Span

_ERRORS = re.compile(
    r"GraphRecursionError|Recursion limit of \d+|(?:Model|Tool)CallLimitExceeded"  # LangGraph
    r"|MaxTurnsExceeded|Max(?:imum number of)? turns (?:\(?\d+\)? )?(?:exceeded|reached)"  # OpenAI Agents
    r"|exceed the (?:request|tool_calls)_limit"  # Pydantic AI
    r"|LlmCallsLimitExceeded|Max number of llm calls"  # Google ADK
    r"|AgentMaxStepsError|Reached max steps"  # smolagents
    r"|max(?:imum)?[ _](?:tool[ _])?(?:iterations?|steps)\b.{0,20}(?:reached|exceeded)",
    re.IGNORECASE,
)
STRANDS_REASON = "limit_turns"
AGENT_FRAMEWORK_TEXT = "Function invocation limit reached"


def is_reported(span: Span) -> bool:
    if has_failed(span):
        return _ERRORS.search(f"{span.status_message[:400]} {' '.join(error_of(span))[:400]}") is not None
    for told in (span.attributes, *(event.attributes for event in span.events[-3:])):
        ending = text_of(told.get("gen_ai.output.messages"))[-300:]
        if told.get("finish_reason") == STRANDS_REASON or f'"{STRANDS_REASON}"' in ending:
            return True
        if f'"content": "{AGENT_FRAMEWORK_TEXT}' in ending:
            return True
    return False


def may_be_silent(span: Span) -> bool:
    """AutoGen and the Vercel AI SDK just return after the last tool call."""
    attributes = span.attributes
    reasons = (*list_of(attributes.get("gen_ai.response.finish_reasons")), attributes.get("ai.response.finishReason"))
    return not has_failed(span) and (attributes.get("gen_ai.system") == "autogen" or "tool-calls" in reasons)


def declared(span: Span) -> int:
    return count(span.attributes.get("smolagents.max_steps"))
