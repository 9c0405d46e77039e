"""Keeps the instrumentors that Loopwatch turns on from recording one prompt several times.

OpenInference puts a prompt on a model span twice: message by message, and as the raw request. In LangGraph it also puts
the whole history on the span of each node, and Pydantic AI puts it on the span of the run. Only Loopwatch gets these
spans, and it needs just the first copy.
"""

import dataclasses
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec

from loopwatch_collector.extract.dialects.openinference import BUILT_IN_CALL
from loopwatch_collector.extract.values import text_of

RAW_REQUEST, RAW_REQUEST_TYPE, RAW_REPLY = "input.value", "input.mime_type", "output.value"
RUN_HISTORY = "pydantic_ai.all_messages"
# OpenAI Agents leaves number 0 free for the instructions.
FIRST_MESSAGES = ("llm.input_messages.0.message.role", "llm.input_messages.1.message.role")
MAX_REPEATED_REQUEST_LENGTH = 16_000  # characters; a shorter copy costs little, and helps with debugging
MAX_REPEATED_MESSAGES = 4  # a longer list in a node's state is a history
MAX_STATE_DEPTH = 5
MAX_STATE_ITEMS = 100  # a wider container in the state is data, and is not searched for histories
ROLES = ("user", "human", "assistant", "ai", "system", "developer", "tool")


def drop_run_history(attributes: dict[str, Any]) -> None:
    if len(text_of(attributes.get(RUN_HISTORY))) > MAX_REPEATED_REQUEST_LENGTH:
        del attributes[RUN_HISTORY]


def drop_raw_request(attributes: dict[str, Any]) -> None:
    """Removes a long raw request from a model span that lost no attribute, unless the server would read it."""
    request = text_of(attributes.get(RAW_REQUEST))
    if len(request) <= MAX_REPEATED_REQUEST_LENGTH or attributes.keys().isdisjoint(FIRST_MESSAGES):
        return
    has_built_in_calls = '"resp_' in text_of(attributes.get(RAW_REPLY)) and BUILT_IN_CALL.search(request)
    if attributes.get("openinference.span.kind") == "LLM" and not has_built_in_calls:
        del attributes[RAW_REQUEST]
        attributes.pop(RAW_REQUEST_TYPE, None)


def encode_prompts_quickly(encode: Callable[..., str]) -> Callable[..., str]:
    """Wraps an instrumentor's JSON encoder. msgspec writes a long prompt about ten times as fast as `json`."""

    def encode_quickly(value: Any, **options: Any) -> str:
        if not options and _is_prompt(value):
            with suppress(TypeError, ValueError, RecursionError):  # not plain JSON, or a lone surrogate
                return msgspec.json.encode(value).decode()
        return encode(value, **options)

    return encode_quickly


def _is_prompt(value: Any) -> bool:
    match value:
        case [{"role": _}, *_] | {"messages": [[{"lc": _}, *_]]}:  # OpenAI Agents, LangChain
            return True
        case {"model": _, "messages": _} | {"model": _, "input": _}:  # the OpenAI client
            return True
    return False


def without_histories(state: Any, depth: int = 0) -> Any:
    """A LangChain chain's input or output, with each long list of messages cut to its last one.

    A field `messages` then has `messages_left_out` beside it. With nothing to cut, the same object is returned.
    """
    fields = _fields_of(state) if depth < MAX_STATE_DEPTH else {}
    changes: dict[Any, Any] = {}
    for name, value in fields.items():
        if _is_history(value):
            changes |= {name: list(value[-1:]), f"{name}_left_out": len(value) - 1}
        elif (shorter := without_histories(value, depth + 1)) is not value:
            changes[name] = shorter
    if changes and isinstance(state, list | tuple):
        return [changes.get(index, item) for index, item in enumerate(state)]
    return fields | changes if changes else state


def _fields_of(state: Any) -> dict[Any, Any]:
    if isinstance(state, dict | list | tuple):
        return {} if len(state) > MAX_STATE_ITEMS else state if isinstance(state, dict) else dict(enumerate(state))
    if isinstance(state, type) or _is_message(state):
        return {}
    if dataclasses.is_dataclass(state):
        return {field.name: getattr(state, field.name) for field in dataclasses.fields(state)}
    # A field that the model excludes from its dumps must stay off the span.
    declared = getattr(type(state), "model_fields", {})
    return {name: getattr(state, name) for name, field in declared.items() if not field.exclude}


def _is_history(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) > MAX_REPEATED_MESSAGES and all(map(_is_message, value))


def _is_message(value: Any) -> bool:
    """A message object, or one of the plain forms that LangChain accepts for it."""
    if isinstance(value, dict):
        return "content" in value and value.get("role") in ROLES
    if isinstance(value, tuple):
        return len(value) == 2 and isinstance(value[0], str) and value[0] in ROLES
    return type(value).__module__.startswith("langchain_core.messages")
