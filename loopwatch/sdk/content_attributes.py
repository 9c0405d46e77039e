"""Writes a call's content as GenAI attributes, for pages to show. It may be cut: facts come from the whole text."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from loopwatch_collector.extract.dialects.dialect import ModelContent
from loopwatch_collector.extract.messages import Message
from loopwatch_collector.redaction.attachments import shortened

# In characters. A text is cut at the same place in each turn, so that two prompts differ only where they did.
MAX_TEXT_LENGTH, MAX_TEXT_IN_HUGE_PROMPT = 100_000, 2000
MAX_PROMPT_LENGTH = 2_000_000  # about what one request takes
ERROR_MESSAGE = "error.message"


def model_attributes(content: ModelContent) -> dict[str, str]:
    attributes = {"gen_ai.operation.name": "chat", "gen_ai.response.model": content.model}
    for key, messages in (("gen_ai.input.messages", content.input), ("gen_ai.output.messages", content.output)):
        if messages and (text := _conversation(messages)):
            attributes[key] = text
    if len(content.definitions) == 1:  # one JSON list
        attributes["gen_ai.tool.definitions"] = _cut(content.definitions[0], MAX_TEXT_LENGTH)
    return attributes


def error_attributes(error: Exception) -> dict[str, str]:
    return {ERROR_MESSAGE: _cut(str(error), MAX_TEXT_LENGTH)}


def tool_attributes(arguments: Mapping[str, Any], result: str | None) -> dict[str, str]:
    values = {"gen_ai.tool.call.arguments": dict(arguments), "gen_ai.tool.call.result": result}
    return {key: _cut(value, MAX_TEXT_LENGTH) for key, value in values.items() if value is not None}


def _conversation(messages: Sequence[Message]) -> str | None:
    for max_length in (MAX_TEXT_LENGTH, MAX_TEXT_IN_HUGE_PROMPT):
        if len(text := _messages_as_json([_message(message, max_length) for message in messages])) <= MAX_PROMPT_LENGTH:
            return text
    return None


def _message(message: Message, max_length: int) -> dict[str, Any]:
    parts: list[dict[str, Any]] = [
        {"type": "tool_call_response", "id": result.call_id, "response": _cut(result.value, max_length)}
        for result in message.results
    ]
    if message.text:
        parts.append({"type": "text", "content": _cut(message.text, max_length)})
    parts += [
        {"type": "tool_call", "id": call.call_id, "name": call.name, "arguments": _cut(call.arguments, max_length)}
        for call in message.calls
    ]
    return {"role": message.role, "parts": parts} | ({"name": message.name} if message.name else {})


def _cut(value: Any, max_length: int) -> str:
    return shortened(value if isinstance(value, str) else _json(value), max_length)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, skipkeys=True, default=str)


def _messages_as_json(messages: list[dict[str, Any]]) -> str:
    """msgspec writes a long prompt about ten times as fast as `json`, but refuses a lone surrogate."""
    try:
        return msgspec.json.encode(messages).decode()
    except UnicodeEncodeError:
        return _json(messages)
