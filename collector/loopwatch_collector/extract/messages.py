"""One shape for a conversation, read from the JSON that providers and frameworks write.

OpenAI (chat and responses), Anthropic, Gemini, Bedrock, LangChain, AutoGen, the Vercel AI SDK and the OTel
conventions all describe a message as a role with parts, and differ only in the names.
"""

from collections.abc import Iterable
from typing import Any

from msgspec import Struct

from loopwatch_collector.extract.calls import (
    MessageCall,
    MessageResult,
    is_call_type,
    is_result_type,
    read_call,
    read_gemini_code,
    read_result,
    read_typed_call,
)
from loopwatch_collector.extract.values import dict_of, first_of, list_of, text_of
from loopwatch_collector.identity.jsontext import canonical_json, parse

ROLES = {
    "human": "user",
    "ai": "assistant",
    "model": "assistant",
    "developer": "system",
    "function": "tool",
    "tool-response": "tool",
}
_CACHE_MARKERS = ("cache_control", "cachePoint")
_THOUGHT_TYPES = frozenset({"reasoning", "thinking", "redacted_thinking"})


class Message(Struct, gc=False):
    """One message of a conversation, in any dialect."""

    role: str
    name: str = ""
    text: str = ""
    calls: tuple[MessageCall, ...] = ()
    results: tuple[MessageResult, ...] = ()
    reasoning: str = ""


class _Reasoning(Struct, gc=False):
    text: str


def read_messages(items: Any, default_role: str = "user") -> list[Message] | None:
    if not isinstance(items, list | tuple):
        return None
    messages: list[Message] = []
    later_items: dict[int, list[Message]] = {}  # the Responses API lists one turn as several items
    for item in items:
        if isinstance(item, str):
            item = parse(item)
        if not isinstance(item, dict):
            continue
        message = read_message(item, default_role)
        if message.calls and "role" not in item and messages and messages[-1].role == "assistant":
            later_items.setdefault(len(messages) - 1, []).append(message)
        elif message.text or message.calls or message.results or "role" in item:
            messages.append(message)
    for index, later in later_items.items():
        messages[index].calls += tuple(call for item in later for call in item.calls)
        messages[index].results += tuple(result for item in later for result in item.results)
    return messages


def read_message(item: dict[str, Any], default_role: str = "user") -> Message:
    role = item.get("role")
    if role is None:
        kind = text_of(item.get("type"))
        if is_call_type(kind) or is_result_type(kind) or kind in _THOUGHT_TYPES:
            return read_message({"role": "tool" if is_result_type(kind) else "assistant", "parts": [item]})
        item = dict_of(item.get("kwargs") or item.get("data")) or item  # LangChain's two wrappers
        role = item.get("type")
        role = role if role in ("human", "ai", "system", "tool") else default_role
    role = role.lower() if isinstance(role, str) else default_role
    message = Message(ROLES.get(role, role), text_of(item.get("name")))
    content = item.get("parts") or item.get("content")
    if isinstance(content, str):
        message.text = content
    elif content:
        _read_parts(message, content if isinstance(content, list | tuple) else [content])
    if calls := item.get("tool_calls"):
        listed = tuple(read_call(call) for call in list_of(calls) if isinstance(call, dict))
        message.calls = _with_built_in(listed, message.calls) if message.calls else listed
    elif call := item.get("function_call"):  # OpenAI's first form, with one call and no id
        message.calls = message.calls or (read_call(dict_of(call)),)
    if message.role == "tool" and not message.results:
        call_id = text_of(item.get("tool_call_id") or item.get("id"))
        message.results = (MessageResult(call_id, message.text or content, item.get("status") == "error"),)
        message.text = ""
    return message


def _with_built_in(listed: tuple[MessageCall, ...], in_parts: tuple[MessageCall, ...]) -> tuple[MessageCall, ...]:
    """The parts repeat the listed calls, but only they have those of built-in tools."""
    ids, names = {call.call_id for call in listed}, {call.name for call in listed}
    return (*(call for call in in_parts if call.name not in names and call.call_id not in ids), *listed)


def _read_parts(message: Message, parts: Iterable[Any]) -> None:
    texts, calls, results = [], [], []
    for part in parts:
        for read in _read_part(part, message.role):
            if isinstance(read, str):
                texts.append(read)
            elif isinstance(read, MessageCall):
                calls.append(read)
            elif isinstance(read, _Reasoning):
                message.reasoning += read.text
            else:
                results.append(read)
    message.text, message.calls, message.results = "".join(texts), tuple(calls), tuple(results)


def _read_part(part: Any, role: str) -> tuple[str | MessageCall | MessageResult | _Reasoning, ...]:
    if not isinstance(part, dict):
        return (text_of(part),)
    kind = text_of(part.get("type"))
    if kind in _THOUGHT_TYPES or part.get("thought") is True:
        return (_Reasoning(text),) if isinstance(text := first_of(part, "thinking", "text", "content"), str) else ()
    if kind != "text":
        if is_call_type(kind):
            return read_typed_call(part, kind)
        if is_result_type(kind):
            return (read_result(part),)
    if isinstance(text := first_of(part, "text", "content"), str) and "call_id" not in part:
        return (text,)
    return () if kind == "mcp_approval_request" else (_read_untyped_part(part, role),)


def _read_untyped_part(part: dict[str, Any], role: str) -> str | MessageCall | MessageResult:
    if call := first_of(part, "function_call", "functionCall", "toolUse"):
        return read_call(dict_of(call))
    if result := first_of(part, "function_response", "functionResponse", "toolResult"):
        return read_result(dict_of(result))
    if "arguments" in part:
        return read_call(part)
    if "call_id" in part:
        return read_result(part)
    if (code := read_gemini_code(part)) or role != "user":
        return code or ""
    # An image or a file is input too. A cache's marker is not, and moves from call to call.
    shown = {key: value for key, value in part.items() if key not in _CACHE_MARKERS}
    return canonical_json(shown).decode() if shown else ""
