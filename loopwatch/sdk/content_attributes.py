"""Writes a call's content as attributes of the GenAI conventions, for a person to read. Facts are made of the whole
text beforehand, so it may be cut here."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from loopwatch_collector.extract.dialects.dialect import ModelContent
from loopwatch_collector.extract.messages import Message

# In characters. A text is cut at the same place in each turn, so that two prompts differ only where they did.
MAX_TEXT_LENGTH, MAX_TEXT_IN_HUGE_PROMPT = 100_000, 2000
MAX_PROMPT_LENGTH = 2_000_000  # about what one request takes
ERROR_MESSAGE = "error.message"


def model_attributes(content: ModelContent) -> dict[str, str]:
    attributes = {"gen_ai.operation.name": "chat", "gen_ai.response.model": content.model}
    for key, messages in (("gen_ai.input.messages", content.input), ("gen_ai.output.messages", content.output)):
        if messages and (text := _conversation(messages)):
            attributes[key] = text
    return attributes


def error_attributes(error: Exception) -> dict[str, str]:
    return {ERROR_MESSAGE: _cut(str(error), MAX_TEXT_LENGTH)}


def tool_attributes(arguments: Mapping[str, Any], result: str | None) -> dict[str, str]:
    values = {"gen_ai.tool.call.arguments": dict(arguments), "gen_ai.tool.call.result": result}
    return {key: _cut(value, MAX_TEXT_LENGTH) for key, value in values.items() if value is not None}


def _conversation(messages: Sequence[Message]) -> str | None:
    for longest in (MAX_TEXT_LENGTH, MAX_TEXT_IN_HUGE_PROMPT):
        if len(text := _messages_as_json([_message(each, longest) for each in messages])) <= MAX_PROMPT_LENGTH:
            return text
    return None


def _message(message: Message, longest: int) -> dict[str, Any]:
    parts: list[dict[str, Any]] = [
        {"type": "tool_call_response", "id": result.call_id, "response": _cut(result.value, longest)}
        for result in message.results
    ]
    if message.text:
        parts.append({"type": "text", "content": _cut(message.text, longest)})
    parts += [
        {"type": "tool_call", "id": call.call_id, "name": call.name, "arguments": _cut(call.arguments, longest)}
        for call in message.calls
    ]
    return {"role": message.role, "parts": parts} | ({"name": message.name} if message.name else {})


def _cut(value: Any, longest: int) -> str:
    text = value if isinstance(value, str) else _json(value)
    return text if len(text) <= longest else f"{text[:longest]}… [{len(text) - longest:,} more characters]"


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, skipkeys=True, default=str)


def _messages_as_json(messages: list[dict[str, Any]]) -> str:
    """msgspec writes a long prompt about ten times as fast as `json`, but refuses a lone surrogate."""
    try:
        return msgspec.json.encode(messages).decode()
    except UnicodeEncodeError:
        return _json(messages)
