"""Reads a provider's own request and reply, which instrumentors keep beside their flattened copies."""

import re
from collections.abc import Iterable
from typing import Any

from msgspec import Struct
from msgspec.structs import astuple

from loopwatch_collector.extract.chat_completion import as_chat_completion
from loopwatch_collector.extract.messages import (
    Message,
    dict_of,
    first_of,
    list_of,
    read_message,
    read_messages,
    text_of,
)
from loopwatch_collector.identity.jsontext import parse, parsed
from loopwatch_collector.model.facts import Usage

MOST_TOKENS = 2**40


class Reply(Struct, frozen=True, gc=False):
    output: list[Message] | None = None
    response_id: str = ""
    model: str = ""
    usage: Usage | None = None


def count(value: Any) -> int:
    if type(value) is not int:
        try:
            value = int(float(value or 0))
        except (TypeError, ValueError, OverflowError):
            return 0
    return value if 0 <= value <= MOST_TOKENS // 4 else 0


def usage_of(input_tokens: Any, output_tokens: Any, cache_read: Any = 0, cache_write: Any = 0) -> Usage | None:
    """None when nothing was counted: a stream without usage reports zeros, and was not free."""
    total, output, read, written = count(input_tokens), count(output_tokens), count(cache_read), count(cache_write)
    if total < read + written:
        total += read + written  # this sender left the cached tokens out of the total
    return Usage(total, output, read, written) if total or output else None


def highest_usage(reports: Iterable[Usage | None]) -> Usage | None:
    """Two reports of one call, field by field: often only one of them knows about the cache."""
    known = [usage for usage in reports if usage]
    if len(known) < 2:
        return known[0] if known else None
    return Usage(*map(max, *map(astuple, known)))


def read_usage(usage: dict[str, Any]) -> Usage | None:
    total = first_of(usage, "prompt_tokens", "input_tokens", "prompt_token_count")
    output = first_of(usage, "completion_tokens", "output_tokens")
    if "cache_read_input_tokens" in usage and "prompt_tokens" not in usage:  # Anthropic counts its cache apart
        read, written = count(usage["cache_read_input_tokens"]), count(usage.get("cache_creation_input_tokens"))
        return usage_of(count(total) + read + written, output, read, written)
    if "candidates_token_count" in usage:  # Gemini counts its reasoning apart
        output = count(usage["candidates_token_count"]) + count(usage.get("thoughts_token_count"))
        return usage_of(total, output, usage.get("cached_content_token_count"))
    details = dict_of(first_of(usage, "prompt_tokens_details", "input_tokens_details", "input_token_details"))
    written_tokens = first_of(details, "cache_creation", "cache_write_tokens")
    return usage_of(total, output, first_of(details, "cached_tokens", "cache_read"), written_tokens)


def read_reply(value: Any, with_usage: bool = True) -> Reply:
    """From JSON text, or from the structure itself."""
    if completion := as_chat_completion(value):
        usage = read_usage(dict_of(parse(str(completion.usage, "utf-8")))) if with_usage else None
        return Reply(completion.output(), completion.id, completion.model, usage)
    return _read_any_reply(parsed(value), with_usage)


def read_output(value: Any) -> list[Message] | None:
    completion = as_chat_completion(value)
    return completion.output() if completion else _read_any_reply(parsed(value), with_usage=False).output


def _read_any_reply(raw: Any, with_usage: bool) -> Reply:
    if isinstance(raw, list):
        return Reply(read_messages(raw, "assistant"))
    body = dict_of(raw)
    about = body
    if "choices" in body:
        # Further choices are alternatives that the agent doesn't execute.
        output = read_messages([dict_of(choice).get("message") for choice in list_of(body["choices"])[:1]], "assistant")
    elif "generations" in body:
        generations = [item for group in list_of(body["generations"]) for item in list_of(group)]
        body = dict_of(dict_of(dict_of(generations[0]).get("message")).get("kwargs")) if generations else {}
        about = dict_of(body.get("response_metadata"))
        calls = [*list_of(body.get("tool_calls")), *list_of(body.get("invalid_tool_calls"))]
        output = [read_message({**body, "tool_calls": calls}, "assistant")] if body else None
    elif isinstance(body.get("output"), list):
        output = read_messages(body["output"], "assistant")
    elif isinstance(body.get("message"), dict):
        output = [read_message(body["message"], "assistant")]
    elif "parts" in dict_of(body.get("content")):
        output = [read_message(body["content"], "assistant")]
    elif "content" in body:
        output = [read_message({**body, "role": "assistant"})]
    else:
        output = None
    usage = read_usage(dict_of(body.get("usage") or body.get("usage_metadata"))) if with_usage else None
    if with_usage and "token_usage" in body:  # smolagents keeps the provider's reply only as Python's repr of it
        counted = dict_of(body["token_usage"])
        cached = re.search(r"\b(?:cached_tokens|cache_read_input_tokens)=(\d{1,12})", text_of(body.get("raw"))[-1000:])
        usage = usage_of(counted.get("input_tokens"), counted.get("output_tokens"), cached and cached[1])
    model = first_of(about, "model", "model_name", "model_version")
    return Reply(output or None, text_of(about.get("id")), text_of(model), usage)


def read_request(raw: Any) -> list[Message] | None:
    items = first_of(raw, "messages", "input", "contents") if isinstance(raw, dict) else raw
    if isinstance(items, str):
        return [Message("user", text=items)]
    if isinstance(items, list) and items and isinstance(items[0], list):
        items = items[0]  # LangChain sends a batch of one
    return read_messages(items) or None


def tool_names(definitions: Any) -> list[str]:
    listed = (dict_of(definition) for definition in list_of(definitions))
    return [text_of((dict_of(tool.get("function")) or tool).get("name")) for tool in listed]
