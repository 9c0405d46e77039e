"""Monocle. A span's events hold its content and its tokens, and each message is an object under its speaker's role."""

from collections.abc import Iterable
from itertools import pairwise
from typing import Any

from loopwatch_collector.extract.calls import MessageCall
from loopwatch_collector.extract.dialects.dialect import Attributes, Dialect, Kind, ModelContent, ToolContent
from loopwatch_collector.extract.messages import Message, read_message
from loopwatch_collector.extract.python_repr import parse_repr
from loopwatch_collector.extract.replies import read_usage
from loopwatch_collector.extract.values import dict_of, first_of, list_of, text_of
from loopwatch_collector.identity.jsontext import NOT_JSON, parsed
from loopwatch_collector.model.span import Span

# `inference.modelapi` and `agentic.mcp.invocation` are bare spans inside these.
KINDS: dict[str, Kind] = {
    "inference": "model",
    "inference.framework": "model",
    "agentic.tool.invocation": "tool",
    "agentic.invocation": "agent",
}
INPUT, OUTPUT, USAGE = "data.input", "data.output", "metadata"


def kind(attributes: Attributes) -> Kind | None:
    if "monocle_apptrace.version" not in attributes or _repeats_adk(attributes):
        return None
    return KINDS.get(text_of(attributes.get("span.type")))


def _repeats_adk(attributes: Attributes) -> bool:
    """Google ADK's own spans tell more, and come in another trace, which shares no id with Monocle's."""
    called_from = text_of(attributes.get("span_source")).replace("\\", "/")
    return "/google/adk/" in called_from or text_of(attributes.get("entity.1.type")).endswith(".adk")


def with_events(attributes: Attributes, events: Iterable[tuple[str, Attributes]]) -> Attributes:
    return attributes | {name: fields for name, fields in events if name in (INPUT, OUTPUT, USAGE)}


def model(attributes: Attributes, span: Span) -> ModelContent:
    name = text_of(attributes.get("entity.2.name"))
    return ModelContent(
        name,
        text_of(attributes.get("entity.1.type")).removeprefix("inference."),
        usage=read_usage(dict_of(attributes.get(USAGE)), name),
        input=_messages(dict_of(attributes.get(INPUT)).get("input")),
        output=_messages(dict_of(attributes.get(OUTPUT)).get("response")),
    )


def _messages(listed: Any) -> list[Message] | None:
    said = (pair for item in list_of(listed) or [listed] for pair in dict_of(parsed(item)).items())
    messages = [_message(role, content) for role, content in said]
    for message, following in pairwise(messages):
        if message.role == "assistant" and following.results and not message.calls:
            message.calls = (MessageCall("", "", None),)  # of a message with text and calls, Monocle keeps the text
    return messages or None


def _message(role: str, content: Any) -> Message:
    inner = parsed(content) if role == "ai" else None
    calls = [call for call in map(dict_of, list_of(inner) or [inner]) if call.get("type") == "tool_call"]
    return read_message({"role": role, "content": calls or content})


def tool(attributes: Attributes) -> ToolContent:
    given = dict_of(attributes.get(INPUT)).get("input")
    arguments = parse_repr(given) if isinstance(given, str) else given
    result = first_of(dict_of(attributes.get(OUTPUT)), "response", "output")
    return ToolContent(
        text_of(attributes.get("entity.1.name")), "", given if arguments is NOT_JSON else arguments, result
    )


DIALECT = Dialect(
    kind=kind,
    output=lambda attributes: None,
    model=model,
    tool=tool,
    agent=lambda attributes: text_of(attributes.get("entity.1.name")),
    with_events=with_events,
)
