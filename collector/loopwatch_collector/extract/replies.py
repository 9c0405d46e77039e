"""Reads a provider's own request and reply, which instrumentors keep beside their flattened copies."""

import re
from collections.abc import Iterable
from typing import Any

from msgspec import Struct
from msgspec.structs import astuple, replace

from loopwatch_collector.extract.chat_completion import as_chat_completion
from loopwatch_collector.extract.messages import Message, read_message, read_messages
from loopwatch_collector.extract.provider_usage import provider_counts, provider_tier
from loopwatch_collector.extract.python_repr import parse_repr
from loopwatch_collector.extract.token_counts import FROM_CACHE, count, tier_of, usage_from
from loopwatch_collector.extract.values import dict_of, first_of, list_of, text_of
from loopwatch_collector.identity.jsontext import NOT_JSON, canonical_json, parse, parsed
from loopwatch_collector.model.facts import Usage

SEARCH_FEES = {"web_search_call": "web_searches", "file_search_call": "storage_searches"}


class Reply(Struct, frozen=True, gc=False):
    """What a provider's raw response says."""

    output: list[Message] | None = None
    response_id: str = ""
    model: str = ""
    usage: Usage | None = None
    names_tier: bool = False  # the provider says which tier served the call, whichever was asked for


def usage_of(input_tokens: Any, output_tokens: Any, cache_read: Any = None, cache_write: Any = 0) -> Usage | None:
    counts = {"input": input_tokens, "output": output_tokens, "cache_read": cache_read, "cache_write": cache_write}
    return usage_from({name: count(value) for name, value in counts.items() if value is not None})


def highest_usage(reports: Iterable[Usage | None]) -> Usage | None:
    """Two reports of one call, field by field: often only one of them knows about the cache."""
    known = [usage for usage in reports if usage]
    if len(known) < 2 or known.count(known[0]) == len(known):
        return known[0] if known else None
    if FROM_CACHE in known:
        return FROM_CACHE
    highest = Usage(*map(max, *map(astuple, known)))
    # A report that knows more than an unclassified one has classified its tokens.
    unclassified = any(
        replace(usage, tier=highest.tier, reasoning=highest.reasoning, reports_no_hits=highest.reports_no_hits)
        == highest
        for usage in known
        if usage.unclassified
    )
    return replace(
        highest, unclassified=unclassified, reports_no_hits=highest.reports_no_hits and not highest.cache_read
    )


def read_usage(usage: dict[str, Any], model: str = "", reply: dict[str, Any] | None = None) -> Usage | None:
    """From a provider's usage object. The rest of its reply may name the tier, and list searches that have a fee."""
    if not usage:
        return None
    counts, cache_apart = provider_counts(usage)
    for item in map(dict_of, list_of(reply.get("output")) if reply else ()):
        is_search = dict_of(item.get("action")).get("type", "search") == "search"  # opening a page is free
        if (fee := SEARCH_FEES.get(text_of(item.get("type")))) and is_search and item.get("status") != "failed":
            counts[fee] = counts.get(fee, 0) + 1
    return usage_from(counts, model, provider_tier(usage, reply or {}), cache_apart=cache_apart)


def read_reply(value: Any, with_usage: bool = True) -> Reply:
    """From JSON text, or from the structure itself. `with_usage=False` spares a plain chat completion a parse."""
    if completion := as_chat_completion(value):
        usage, tier = None, completion.service_tier
        if with_usage or tier_of(tier):
            usage = read_usage(dict_of(parse(str(completion.usage, "utf-8"))), completion.model, {"service_tier": tier})
        return Reply(completion.output(), completion.id, completion.model, usage, bool(tier))
    return _read_any_reply(parsed(value), with_usage=True)


def read_output(value: Any) -> list[Message] | None:
    completion = as_chat_completion(value)
    return completion.output() if completion else _read_any_reply(parsed(value), with_usage=False).output


def _read_any_reply(raw: Any, with_usage: bool) -> Reply:
    if isinstance(raw, str) and raw.startswith("Response("):  # DSPy's reply is recorded only as Python's repr of it
        raw = parse_repr(raw)
    if isinstance(raw, list):
        return Reply(read_messages(raw, "assistant"))
    body = about = dict_of(raw)
    if "generations" in body:
        generations = [item for group in list_of(body["generations"]) for item in list_of(group)]
        body = dict_of(dict_of(dict_of(generations[0]).get("message")).get("kwargs")) if generations else {}
        about = dict_of(body.get("response_metadata"))
        calls = [*list_of(body.get("tool_calls")), *list_of(body.get("invalid_tool_calls"))]
        output = [read_message({**body, "tool_calls": calls}, "assistant")] if body else None
    else:
        output = _output_of(body)
    model = text_of(first_of(about, "model", "model_name", "model_version", "modelVersion"))
    usage = _usage_of_reply(body, about, model) if with_usage else None
    response_id = text_of(first_of(about, "id", "response_id", "responseId"))
    names_tier = bool(about.get("service_tier") or dict_of(about.get("usage")).get("service_tier"))
    return Reply(output or None, response_id, model, usage, names_tier)


def _output_of(body: dict[str, Any]) -> list[Message] | None:
    for key, inner in (("choices", "message"), ("candidates", "content")):
        if key in body:  # further choices are alternatives that the agent doesn't execute
            return read_messages([dict_of(choice).get(inner) for choice in list_of(body[key])[:1]], "assistant")
    if isinstance(body.get("output"), list):
        return read_messages(body["output"], "assistant")
    if isinstance(message := body.get("message") or dict_of(body.get("output")).get("message"), dict):
        return [read_message(message, "assistant")]
    if "parts" in dict_of(body.get("content")):
        return [read_message(body["content"], "assistant")]
    return [read_message({**body, "role": "assistant"})] if "content" in body else None


def _usage_of_reply(body: dict[str, Any], about: dict[str, Any], model: str) -> Usage | None:
    if "token_usage" in body:  # smolagents keeps the provider's reply only as Python's repr of it
        counted = dict_of(body["token_usage"])
        cached = re.search(r"\b(?:cached_tokens|cache_read_input_tokens)=(\d{1,12})", text_of(body.get("raw"))[-1000:])
        return usage_of(counted.get("input_tokens"), counted.get("output_tokens"), cached and cached[1])
    if dict_of(body.get("usage_metadata")).get("total_cost") == 0:  # how LangChain marks an answer from its cache
        return FROM_CACHE
    usage = read_usage(dict_of(first_of(body, "usage", "usage_metadata", "usageMetadata")), model, about)
    if about is not body and "usage" in about:  # LangChain keeps Anthropic's own beside its summary
        return highest_usage([usage, read_usage(dict_of(about["usage"]), model, about)])
    return usage


def read_request(raw: Any) -> list[Message] | None:
    items = first_of(raw, "messages", "input", "contents") if isinstance(raw, dict) else raw
    if isinstance(items, str):
        return [Message("user", text=items)]
    if isinstance(items, list) and items and isinstance(items[0], list):
        items = items[0]  # LangChain sends a batch of one
    messages = read_messages(items)
    if messages and (instructions := text_of(dict_of(raw).get("instructions"))):
        return [Message("system", text=instructions), *messages]
    return messages or None


def read_instructions(value: Any) -> str:
    """A system prompt that is given apart from the messages, as text or as parts. Empty where its JSON was cut."""
    if isinstance(value, str) and value.startswith(("[{", '["')):
        value = parse(value)
    if isinstance(value, str) or value is None or value is NOT_JSON:
        return text_of(value)
    parts = list_of(dict_of(value).get("parts", value))
    texts = (text_of(first_of(part, "content", "text") if isinstance(part, dict) else part) for part in parts)
    return "\n".join(filter(None, texts))


def instructions_in(request: Any) -> str:
    """Where Anthropic, Bedrock and Gemini have the system prompt. `read_request` reads the Responses API's."""
    fields = dict_of(request)
    config = dict_of(fields.get("config")) or fields
    return read_instructions(first_of(config, "system", "system_instruction", "systemInstruction"))


def definitions_of(tools: Any) -> tuple[str, ...]:
    """Tool definitions as JSON text."""
    return () if not tools else (tools if isinstance(tools, str) else canonical_json(tools).decode(),)


def tool_names(definitions: Any) -> list[str]:
    listed = (dict_of(definition) for definition in list_of(definitions))
    return [text_of((dict_of(tool.get("function")) or tool).get("name")) for tool in listed]
