"""OpenInference. A model span holds each message twice: flattened into attributes, and in the raw request or reply.

The SDK's attribute limit drops one copy or the other in a long run, so whichever survived is read.
"""

from functools import lru_cache

from loopwatch_collector.extract.dialects.dialect import Attributes, Kind, ModelContent, ToolContent
from loopwatch_collector.extract.dialects.flattened import flattened
from loopwatch_collector.extract.messages import Message, dict_of, first_of, read_message, text_of, unwrap_text_blocks
from loopwatch_collector.extract.replies import highest_usage, read_reply, read_request, tool_names, usage_of
from loopwatch_collector.identity.jsontext import parse, parsed

KINDS: dict[str, Kind] = {"LLM": "model", "EMBEDDING": "model", "TOOL": "tool", "AGENT": "agent"}


def kind(attributes: Attributes) -> Kind | None:
    named = attributes.get("openinference.span.kind")
    if named is not None:
        return KINDS.get(named.strip().upper()) if isinstance(named, str) else None
    # The kind is set last, so the limit can drop that too.
    return "model" if "llm.input_messages.0.message.role" in attributes else None


def output(attributes: Attributes) -> list[Message] | None:
    raw = read_reply(attributes.get("output.value"), with_usage=False)
    return raw.output or flattened(attributes, "output")


def model(attributes: Attributes, dropped: bool) -> ModelContent:
    usage = usage_of(
        attributes.get("llm.token_count.prompt"),
        attributes.get("llm.token_count.completion"),
        attributes.get("llm.token_count.prompt_details.cache_read"),
        attributes.get("llm.token_count.prompt_details.cache_write"),
    )
    is_complete = usage is not None and not dropped and "llm.token_count.prompt_details.cache_read" in attributes
    reply = read_reply(attributes.get("output.value"), with_usage=not is_complete)
    name = text_of(first_of(attributes, "llm.model_name", "embedding.model_name")) or reply.model
    prompt = None if dropped else flattened(attributes, "input")
    return ModelContent(
        model=name or text_of(dict_of(parsed(attributes.get("llm.invocation_parameters"))).get("model")),
        provider=text_of(first_of(attributes, "llm.provider", "llm.system")),
        response_id=reply.response_id,
        usage=highest_usage([usage, reply.usage]),
        input=prompt or read_request(parsed(attributes.get("input.value"))) or _surviving_tail(attributes),
        output=reply.output or flattened(attributes, "output"),
        tools=() if dropped else _tool_names(attributes),
    )


def tool(attributes: Attributes) -> ToolContent:
    name = text_of(attributes.get("tool.name"))
    call_id = text_of(first_of(attributes, "tool.id", "tool_call.id", "gen_ai.tool.call.id"))
    result, failed = attributes.get("output.value"), False
    if isinstance(result, str) and '"tool_call_id"' in result:  # LangChain's ToolMessage, among fresh ids
        for found in read_message(dict_of(parse(result))).results[:1]:
            call_id, result, failed = call_id or found.call_id, found.value, found.failed
    call_id = call_id or text_of(dict_of(parsed(attributes.get("metadata"))).get("lc_tool_call_id"))
    arguments = attributes.get("input.value")
    if isinstance(arguments, str) and '"sanitize_inputs_outputs"' in arguments:  # smolagents' Python call
        call = dict_of(parse(arguments))
        arguments = call.get("args") or call.get("kwargs")
    return ToolContent(name, call_id, arguments, unwrap_text_blocks(result), failed)


def agent(attributes: Attributes) -> str:
    return text_of(first_of(attributes, "agent.name", "gen_ai.agent.name", "graph.node.id"))


def _tool_names(attributes: Attributes) -> list[str]:
    names: list[str] = []
    while isinstance(schema := attributes.get(f"llm.tools.{len(names)}.tool.json_schema"), str):
        names.append(_tool_name(schema) if len(schema) < 10_000 else _tool_name.__wrapped__(schema))
    return names


@lru_cache(maxsize=512)  # an agent sends the same definitions with every call
def _tool_name(schema: str) -> str:
    return tool_names([parse(schema)])[0]


def _surviving_tail(attributes: Attributes) -> list[Message] | None:
    """SDK 1.45 drops the oldest attributes, which leaves the end of the prompt. The start alone would mislead."""
    if "llm.input_messages.0.message.role" in attributes:
        return None
    return (flattened(attributes, "input") or [])[1:] or None
