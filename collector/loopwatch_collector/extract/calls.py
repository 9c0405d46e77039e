"""Tool calls and their results, as parts of a message or as items of the Responses API."""

from typing import Any

from msgspec import Struct

from loopwatch_collector.extract.values import dict_of, first_of, text_of

_CALL_TYPES = ("_call", "tool_use", "tool-call")  # each is the end of a type's name
_RESULT_TYPES = ("_call_output", "_call_response", "tool_result", "tool-result", "tool-error", "tool_search_output")
_FUNCTION_TYPES = frozenset({"tool_call", "tool_use", "function_call", "tool-call", "custom_tool_call"})
# The provider always runs these itself. The Responses API puts the result in the same item.
_WITH_RESULT = frozenset(
    {"mcp_call", "web_search_call", "file_search_call", "code_interpreter_call", "image_generation_call"}
)
_BY_PROVIDER = _WITH_RESULT | {"server_tool_call", "server_tool_use", "mcp_tool_use"}
_UNFINISHED = ("in_progress", "searching", "interpreting", "generating", "calling")
_RESULT_FIELDS = ("output", "outputs", "results", "result")
_NO_ARGUMENTS = {
    *("type", "id", "call_id", "name", "status", "index", "caller", "created_by", "execution", "environment"),
    *("container_id", "pending_safety_checks", "sources", "error", "svg_usage", *_RESULT_FIELDS),
}
_TEXT_FIELDS = {"type", "text", "annotations", "meta", "_meta", "id", "cache_control"}


class MessageCall(Struct, frozen=True, gc=False):
    """A tool call in a message."""

    name: str
    call_id: str
    arguments: Any
    whole: bool = True  # False where a length limit may have cut the arguments unnoticed
    ran: bool = False  # the provider ran it, whether or not its result is shown


class MessageResult(Struct, frozen=True, gc=False):
    """A tool's result in a message."""

    call_id: str
    value: Any
    failed: bool = False


def is_call_type(kind: str) -> bool:
    return kind.endswith(_CALL_TYPES)


def is_result_type(kind: str) -> bool:
    return kind.endswith(_RESULT_TYPES)


def read_typed_call(part: dict[str, Any], kind: str) -> tuple[MessageCall] | tuple[MessageCall, MessageResult]:
    if kind in _FUNCTION_TYPES:
        return (read_call(part),)
    call_id = text_of(first_of(part, "call_id", "id"))
    ran = (kind in _BY_PROVIDER or part.get("execution") == "server") and part.get("status") not in _UNFINISHED
    name = text_of(part.get("name")) or kind.removesuffix("_call")
    call = MessageCall(name, call_id, _built_in_arguments(dict_of(part.get("server_tool_call")) or part), ran=ran)
    if not ran or kind not in _WITH_RESULT:
        return (call,)
    failed = bool(part.get("error")) or part.get("status") == "failed"
    return call, MessageResult(call_id, part.get("error") or first_of(part, *_RESULT_FIELDS), failed)


def _built_in_arguments(part: dict[str, Any]) -> Any:
    """Each built-in tool has its own fields, so its arguments are what is left without ids and results."""
    if (given := first_of(part, "arguments", "args", "input")) is not None:
        return given
    fields = {key: value for key, value in part.items() if key not in _NO_ARGUMENTS and value is not None}
    if len(fields) == 1 and (inner := dict_of(first_of(fields, "action", "operation"))):
        fields = {key: value for key, value in inner.items() if key != "sources" and value is not None}
        return None if fields == {"type": "search"} else fields  # the query is optional, and then unknown
    return fields or None


def read_call(part: dict[str, Any]) -> MessageCall:
    function = dict_of(part.get("function") or part.get("custom")) or part
    call_id = text_of(first_of(part, "call_id", "toolCallId", "toolUseId", "id"))
    return MessageCall(
        text_of(function.get("name") or function.get("toolName")),
        call_id,
        first_of(function, "arguments", "args", "input"),
        # As Pydantic AI, the Vercel AI SDK and LiteLLM show a provider's own tool.
        ran=part.get("builtin") is True or part.get("providerExecuted") is True or call_id.startswith("srvtoolu_"),
    )


def read_result(part: dict[str, Any]) -> MessageResult:
    value = first_of(part, "response", "result", "output", "content", "server_tool_call_response", "tools", "error")
    failed = part.get("is_error") is True or part.get("status") in ("error", "failed") or "tool-error" in part.values()
    if isinstance(value, dict):
        kind = text_of(value.get("type"))
        if value.keys() == {"type", "value"}:  # the Vercel AI SDK
            value, failed = value["value"], failed or kind.startswith("error")
        failed = failed or kind.endswith("_tool_result_error")  # Anthropic's own tools
    call_id = text_of(first_of(part, "call_id", "tool_use_id", "tool_call_id", "toolCallId", "toolUseId", "id"))
    return MessageResult(call_id, unwrap_text_blocks(value), failed)


def read_gemini_code(part: dict[str, Any]) -> MessageCall | MessageResult | None:
    if code := dict_of(first_of(part, "executable_code", "executableCode")):
        return MessageCall("code_execution", text_of(code.get("id")), {"code": code.get("code")}, ran=True)
    if ran := dict_of(first_of(part, "code_execution_result", "codeExecutionResult")):
        return MessageResult(text_of(ran.get("id")), ran.get("output"), ran.get("outcome") not in (None, "OUTCOME_OK"))
    return None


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
