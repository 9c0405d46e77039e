"""Codex's log events. They say which session a call is of, but not which prompt, so a session is one trace."""

import re

from loopwatch_collector.extract.dialects.common import USER_MESSAGE
from loopwatch_collector.extract.dialects.dialect import Attributes, Dialect, Kind, ModelContent, ToolContent
from loopwatch_collector.extract.dialects.events import has_failed, made_id, span_of_event
from loopwatch_collector.extract.token_counts import counts_in, spellings, tier_of, usage_from
from loopwatch_collector.extract.values import text_of
from loopwatch_collector.model.span import Span

SCOPE = "codex.events"
# Its `tool_token_count` holds the total, and not the tokens of tools.
TOKENS = spellings(
    input="input_token_count",
    output="output_token_count",
    cache_read="cached_token_count",
    cache_write="cache_write_token_count",
    reasoning="reasoning_token_count",
)
# These lines come before a command's output, and differ each time.
CHUNK_AND_TIME = re.compile(r"\AChunk ID: \w+\nWall time: [\d.]+ seconds\n")


def kind(attributes: Attributes) -> Kind | None:
    event = attributes.get("event.name")
    if event == "codex.user_prompt":
        return "agent"
    if event == "codex.tool_result":
        return "tool"
    if event == "codex.api_request":  # one that succeeds is counted when its stream ends
        return "model" if "error.message" in attributes and attributes.get("endpoint") in (None, "/responses") else None
    if event == "codex.sse_event" and attributes.get("event.kind") == "response.completed":  # it also comes bare
        return "model" if "input_token_count" in attributes or "error.message" in attributes else None
    return None


def model(attributes: Attributes, span: Span) -> ModelContent:
    name, tier = text_of(attributes.get("model")), tier_of(attributes.get("service_tier"))
    return ModelContent(name, usage=usage_from(counts_in(attributes, TOKENS), name, tier))


def tool(attributes: Attributes) -> ToolContent:
    name, namespace = text_of(attributes.get("tool_name")), text_of(attributes.get("tool_namespace"))
    if namespace not in ("", "functions") and not name.startswith(namespace):
        name = f"{namespace.rstrip('_')}__{name}"
    output = attributes.get("output")
    result = CHUNK_AND_TIME.sub("", output) if isinstance(output, str) else output
    call_id = text_of(attributes.get("call_id"))
    return ToolContent(name, call_id, attributes.get("arguments"), result, has_failed(attributes))


def span_of_log(log: Span) -> Span | None:
    """With its traces on, only some events have a trace id, so none is used."""
    get = log.attributes.get
    if not (found := kind(log.attributes)) or not (session := get("conversation.id")):
        return None
    attributes = log.attributes | {"session.id": session} | ({USER_MESSAGE: True} if found == "agent" else {})
    return span_of_event(log, made_id(32, session), get("call_id"), SCOPE, attributes, text_of(get("error.message")))


DIALECT = Dialect(
    kind=kind,
    output=lambda attributes: None,
    model=model,
    tool=tool,
    agent=lambda attributes: "codex",
    span_of_log=span_of_log,
    repeats_a_log=lambda attributes: text_of(attributes.get("code.module.name")).startswith("codex_"),
)
