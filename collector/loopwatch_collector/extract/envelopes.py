"""Takes a tool's arguments and result out of what a framework wraps them in.

An envelope holds step numbers and fresh ids, under which no two calls would ever be equal.
"""

from typing import Any

from loopwatch_collector.extract.calls import unwrap_text_blocks
from loopwatch_collector.extract.dialects.dialect import ToolContent
from loopwatch_collector.extract.messages import read_message
from loopwatch_collector.extract.python_repr import parse_repr
from loopwatch_collector.extract.values import dict_of, first_of, list_of, text_of
from loopwatch_collector.identity.jsontext import NOT_JSON, parse, parsed

_PYTHON_CALL = {"args", "kwargs", "sanitize_inputs_outputs"}
_LANGCHAIN_START = {"input_str", "tags", "metadata", "kwargs"}
_LLAMAINDEX_OUTPUT = {"tool_name", "raw_input", "raw_output"}


def unwrapped_tool(name: str, call_id: str, arguments: Any, result: Any) -> ToolContent:
    """Most values have no envelope, and a search for a key spares them a parse."""
    failed = False
    if isinstance(arguments, str) and ('"kwargs"' in arguments or '"tool_call"' in arguments):
        arguments, its_id = _arguments(arguments)
        call_id = call_id or its_id
    if isinstance(result, str) and ('"tool_call_id"' in result or '"kwargs"' in result or '"raw_output"' in result):
        result, its_id, failed = _result(result)
        call_id = call_id or its_id
    return ToolContent(name, call_id, arguments, unwrap_text_blocks(result), failed)


def _arguments(text: str) -> tuple[Any, str]:
    """With the call id, where the envelope has one."""
    outer = dict_of(parse(text))
    named = outer.get("kwargs")
    if outer.keys() >= _LANGCHAIN_START:  # Traceloop keeps all that LangChain gave its callback
        inner = outer.get("inputs")
        if inner is None and (inner := parse_repr(text_of(outer["input_str"]))) is NOT_JSON:
            inner = outer["input_str"]
        return inner, text_of(dict_of(named).get("tool_call_id"))
    if outer.keys() <= _PYTHON_CALL and isinstance(named, dict):  # smolagents, LlamaIndex, DSPy and decorators
        return _python_arguments(list_of(outer.get("args")), named), ""
    if outer.get("type") == "tool_call" and outer.keys() == {"type", "name", "args", "id"}:  # LangChain's ToolCall
        return outer["args"], text_of(outer["id"])
    return text, ""


def _python_arguments(positional: list[Any] | tuple[Any, ...], named: dict[str, Any]) -> Any:
    # LlamaIndex passes its workflow's context to a tool that asks for it.
    named = {key: value for key, value in named.items() if not _is_context(value)}
    if not positional:
        return named
    if named:
        return {"args": positional, "kwargs": named}
    return positional[0] if len(positional) == 1 and isinstance(positional[0], dict) else positional


def _is_context(value: Any) -> bool:
    return isinstance(value, str) and value.startswith("<") and "Context object" in value[:100]


def _result(text: str) -> tuple[Any, str, bool]:
    """With the call id, and whether the envelope says that the call failed."""
    outer = dict_of(parse(text))
    if outer.keys() >= _LLAMAINDEX_OUTPUT:
        shown = unwrap_text_blocks([_text_block(block) for block in list_of(outer.get("blocks"))])
        value = shown if isinstance(shown, str) else first_of(outer, "content", "raw_output")
        return value, "", outer.get("is_error") is True
    inner = outer["output"] if outer.keys() - {"kwargs"} == {"output"} else outer  # Traceloop and LangChain.js
    if message := _tool_message(dict_of(parsed(inner))):
        for found in read_message({**message, "role": "tool"}).results[:1]:
            return found.value, found.call_id, found.failed
    return (inner if outer.keys() == {"output", "kwargs"} else text), "", False


def _text_block(block: Any) -> Any:
    return {"text": block["text"]} if "text" in dict_of(block) else block


def _tool_message(value: dict[str, Any]) -> dict[str, Any] | None:
    """The fields of LangChain's ToolMessage, alone or as the last message of LangGraph's Command."""
    for message in list_of(dict_of(value.get("update")).get("messages"))[-1:]:
        value = dict_of(message)
    fields = dict_of(value.get("kwargs") or value.get("data")) or value
    return fields if "tool_call_id" in fields and "content" in fields else None
