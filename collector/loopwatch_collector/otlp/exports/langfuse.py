"""Langfuse's observations: a trace's download, a table's export, the files in blob storage, or its API's answers."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from loopwatch_collector.extract.dialects import recognise
from loopwatch_collector.extract.token_counts import count
from loopwatch_collector.extract.values import dict_of, first_of, list_of
from loopwatch_collector.model.span import STATUS_ERROR, Span
from loopwatch_collector.otlp.exports.reader import (
    KIND,
    HoldsNoCalls,
    Object,
    Reader,
    as_text,
    attributes_of,
    flattened,
    span_id,
    structure,
    tool_definitions,
    trace_id,
    under,
    unix_ns,
)

KINDS = {"GENERATION": "LLM", "EMBEDDING": "EMBEDDING", "TOOL": "TOOL", "AGENT": "AGENT", "RETRIEVER": "RETRIEVER"}
WHOLE_REPLIES = ("choices", "candidates", "output", "message", "generations")
# Each integration names the parts of its usage in its own way.
INPUT_PARTS = {
    "cache_read": re.compile(r"cache_read|cached"),
    "cache_creation": re.compile(r"cache_(?:creation|write)"),
    "ephemeral_1h_input_tokens": re.compile(r"_1h"),
    "audio": re.compile(r"audio"),
}
OUTPUT_PARTS = {"reasoning": re.compile(r"reasoning"), "audio": re.compile(r"audio")}
_OVERLAPS = re.compile(r"priority|flex|ephemeral")  # LangChain counts these tokens under another name as well


class Observations(Reader):
    def knows(self, record: Object) -> bool:
        return _is_observation(record) or _is_trace(record) or ("trace" in record and "observations" in record)

    def read(self, record: Object) -> Iterator[Span]:
        if _is_observation(record):
            yield _span(_respelled(record), {})
            return
        trace = _respelled(dict_of(record.get("trace")) or record)
        observations = list_of(record.get("observations"))
        if not observations or not isinstance(observations[0], dict):
            raise HoldsNoCalls("a Langfuse trace without its observations, which hold the calls; export those instead")
        for observation in observations:
            yield _span(_respelled(observation), trace)


def _is_observation(record: Object) -> bool:
    is_placed = ("traceId" in record and "startTime" in record) or ("trace_id" in record and "start_time" in record)
    return is_placed and "id" in record and "type" in record


def _is_trace(record: Object) -> bool:
    return "id" in record and "timestamp" in record and ("observations" in record or "bookmarked" in record)


def _respelled(record: Object) -> Object:
    """Blob storage and the Python SDK write `trace_id`, and the rest `traceId`."""
    return {_snake_case(key): value for key, value in record.items()}


@lru_cache(maxsize=512)
def _snake_case(name: str) -> str:
    return re.sub(r"[A-Z]", lambda letter: f"_{letter[0].lower()}", name)


def _span(observation: Object, trace: Object) -> Span:
    get, name = observation.get, as_text(observation.get("name"))
    # What came over OpenTelemetry keeps its attributes and its resource here.
    metadata = dict(flattened({key: structure(value) for key, value in dict_of(structure(get("metadata"))).items()}))
    sent, resource = under("attributes.", metadata), under("resourceAttributes.", metadata)
    fields = {
        KIND: KINDS.get(observation["type"], "CHAIN"),
        "input.value": get("input"),
        "output.value": get("output"),
        "metadata": metadata or None,
        "session.id": get("session_id") or trace.get("session_id"),
        "user.id": get("user_id") or trace.get("user_id"),
    }
    if (found := recognise(sent)) and found[1] == "tool":
        tool = found[0].tool(sent)
        fields |= {KIND: "TOOL", "tool.name": tool.name or name, "tool.id": tool.call_id}
    elif fields[KIND] == "TOOL":
        fields |= {"tool.name": name, "tool.id": metadata.get("tool_call_id")}
    elif fields[KIND] in ("LLM", "EMBEDDING"):
        fields |= _prompt_fields(structure(get("input"))) | {
            "output.value": _reply(structure(get("output"))) | {"usage": _usage(observation)},
            "llm.model_name": get("model") or get("provided_model_name"),
            "llm.provider": metadata.get("ls_provider") or first_of(sent, "gen_ai.provider.name", "gen_ai.system"),
        }
    if as_text(resource.get("service.name") or "unknown_service").startswith("unknown_service"):
        resource["service.name"] = "langfuse"
    resource.setdefault("service.version", get("release") or trace.get("release"))
    if get("environment") != "default":
        resource.setdefault("deployment.environment.name", get("environment"))
    return Span(
        trace_id(get("trace_id") or trace.get("id")),
        span_id(observation["id"]),
        span_id(get("parent_observation_id")),
        name,
        unix_ns(get("start_time")),
        unix_ns(get("end_time") or get("start_time")),
        attributes_of(fields),
        attributes_of(resource),
        as_text(metadata.get("scope.name") or "langfuse"),
        status=STATUS_ERROR if get("level") == "ERROR" else 0,
        status_message=as_text(get("status_message")),
    )


def _prompt_fields(prompt: Any) -> Object:
    """The handler for LangChain lists the tools' definitions as if they were results."""
    messages: list[Any] = []
    tools = list(list_of(dict_of(prompt).get("tools")))
    for message in map(dict_of, list_of(prompt)):
        if message.keys() == {"role", "content"} and message["role"] == "tool" and dict_of(message["content"]):
            tools.append(message["content"])
        else:
            messages.append(message)
    return tool_definitions(tools) | {"input.value": messages or prompt}


def _reply(output: Any) -> Object:
    if output is None:
        return {}
    if not isinstance(output, dict | list):
        output = {"role": "assistant", "content": as_text(output)}
    if isinstance(output, dict) and any(key in output for key in WHOLE_REPLIES):
        return output
    return {"output": output if isinstance(output, list) else [output]}


def _usage(observation: Object) -> Object:
    """In LangChain's form. Langfuse's parts don't overlap, so `input` leaves out the cached tokens."""
    details = dict_of(structure(observation.get("usage_details"))) or dict_of(structure(observation.get("usage")))
    counts = {name: count(value) for name, value in details.items()}
    # Older SDKs took nothing out, and their total shows it.
    is_whole = counts.get("total") == counts.get("input", 0) + counts.get("output", 0)
    usage: Object = {}
    for side, parts in (("input", INPUT_PARTS), ("output", OUTPUT_PARTS)):
        own = {name: n for name, n in counts.items() if side in name or (side == "input" and "cache" in name)}
        summed = {name: n for name, n in own.items() if not _OVERLAPS.search(name)}
        usage[f"{side}_tokens"] = counts.get(side, 0) if is_whole else sum(summed.values())
        found = {part: [n for name, n in summed.items() if pattern.search(name)] for part, pattern in parts.items()}
        usage[f"{side}_token_details"] = {part: sum(numbers) for part, numbers in found.items() if numbers}
    return usage
