"""One shape for a conversation, read from the JSON that providers and frameworks write.

OpenAI (chat and responses), Anthropic, Gemini, Bedrock, LangChain, AutoGen, the Vercel AI SDK and the OTel
conventions all describe a message as a role with parts, and differ only in the names.
"""

from collections.abc import Iterable
from typing import Any

from msgspec import Struct

from loopwatch_collector.identity.jsontext import parse, spell

ROLES = {
    "human": "user",
    "ai": "assistant",
    "model": "assistant",
    "developer": "system",
    "function": "tool",
    "tool-response": "tool",
}
_CALL_TYPES = frozenset({"tool_call", "tool_use", "function_call", "tool-call", "custom_tool_call"})
_RESULT_TYPES = frozenset(
    {"tool_call_response", "tool_result", "function_call_output", "tool-result", "custom_tool_call_output"}
)
_THOUGHT_TYPES = frozenset({"reasoning", "thinking", "redacted_thinking"})
_TEXT_FIELDS = {"type", "text", "annotations", "meta", "_meta", "id"}


class Call(Struct, frozen=True, gc=False):
    name: str
    call_id: str
    arguments: Any
    whole: bool = True  # False where a length limit may have cut the arguments unnoticed


class Result(Struct, frozen=True, gc=False):
    call_id: str
    value: Any
    failed: bool = False


class Message(Struct, gc=False):
    role: str
    name: str = ""
    text: str = ""
    calls: tuple[Call, ...] = ()
    results: tuple[Result, ...] = ()


def text_of(value: Any) -> str:
    return value if isinstance(value, str) else ""


def dict_of(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def list_of(value: Any) -> list[Any] | tuple[Any, ...]:
    return value if isinstance(value, list | tuple) else ()


def first_of(source: dict[str, Any], *names: str) -> Any:
    for name in names:
        if (value := source.get(name)) is not None:
            return value
    return None


def read_messages(items: Any, default_role: str = "user") -> list[Message] | None:
    if not isinstance(items, list | tuple):
        return None
    messages: list[Message] = []
    later_calls: dict[int, list[Call]] = {}  # the Responses API lists one turn as several items
    for item in items:
        if isinstance(item, str):
            item = parse(item)
        if not isinstance(item, dict):
            continue
        message = read_message(item, default_role)
        if message.calls and "role" not in item and messages and messages[-1].role == "assistant":
            later_calls.setdefault(len(messages) - 1, []).extend(message.calls)
        elif message.text or message.calls or message.results or "role" in item:
            messages.append(message)
    for index, calls in later_calls.items():
        messages[index].calls += tuple(calls)
    return messages


def read_message(item: dict[str, Any], default_role: str = "user") -> Message:
    role = item.get("role")
    if role is None:
        kind = text_of(item.get("type"))
        if kind in _CALL_TYPES or kind in _RESULT_TYPES or kind in _THOUGHT_TYPES:
            return read_message({"role": "tool" if kind in _RESULT_TYPES else "assistant", "parts": [item]})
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
        # Where both are given, the parts list the same calls again.
        message.calls = tuple(_call(call) for call in list_of(calls) if isinstance(call, dict))
    if message.role == "tool" and not message.results:
        call_id = text_of(item.get("tool_call_id") or item.get("id"))
        message.results = (Result(call_id, message.text or content, item.get("status") == "error"),)
        message.text = ""
    return message


def _read_parts(message: Message, parts: Iterable[Any]) -> None:
    texts, calls, results = [], [], []
    for part in parts:
        read = _read_part(part, message.role)
        if isinstance(read, str):
            texts.append(read)
        elif isinstance(read, Call):
            calls.append(read)
        else:
            results.append(read)
    message.text, message.calls, message.results = "".join(texts), tuple(calls), tuple(results)


def _read_part(part: Any, role: str) -> str | Call | Result:
    if not isinstance(part, dict):
        return text_of(part)
    kind = text_of(part.get("type"))
    if kind in _THOUGHT_TYPES or part.get("thought") is True:
        return ""
    if kind in _CALL_TYPES:
        return _call(part)
    if kind in _RESULT_TYPES:
        return _result(part)
    if isinstance(text := first_of(part, "text", "content"), str) and "call_id" not in part:
        return text
    return _read_untyped_part(part, role)


def _read_untyped_part(part: dict[str, Any], role: str) -> str | Call | Result:
    if call := first_of(part, "function_call", "functionCall", "toolUse"):
        return _call(dict_of(call))
    if result := first_of(part, "function_response", "functionResponse", "toolResult"):
        return _result(dict_of(result))
    if "arguments" in part:
        return _call(part)
    if "call_id" in part:
        return _result(part)
    return spell(part).decode() if role == "user" else ""  # an image or a file is input too


def _call(part: dict[str, Any]) -> Call:
    function = dict_of(part.get("function")) or part
    return Call(
        text_of(function.get("name") or function.get("toolName")),
        text_of(first_of(part, "call_id", "toolCallId", "toolUseId", "id")),
        first_of(function, "arguments", "args", "input"),
    )


def _result(part: dict[str, Any]) -> Result:
    value = first_of(part, "response", "result", "output", "content")
    failed = part.get("is_error") is True or part.get("status") == "error"
    if isinstance(value, dict) and value.keys() == {"type", "value"}:  # the Vercel AI SDK
        value, failed = value["value"], failed or text_of(value["type"]).startswith("error")
    call_id = text_of(first_of(part, "call_id", "tool_use_id", "toolCallId", "toolUseId", "id"))
    return Result(call_id, unwrap_text_blocks(value), failed)


def unwrap_text_blocks(value: Any) -> Any:
    """MCP, Anthropic and Bedrock wrap a result as `[{"type": "text", "text": …}]`."""
    if not isinstance(value, list) or not value:
        return value
    if all(isinstance(block, dict) and _is_text_block(block) for block in value):
        return "".join(text_of(block["text"]) for block in value)
    return value


def _is_text_block(block: dict[str, Any]) -> bool:
    is_typed = block.get("type") == "text" and block.keys() <= _TEXT_FIELDS
    return isinstance(block.get("text"), str) and (is_typed or len(block) == 1)
