"""OpenInference. A model span holds each message twice: flattened into attributes, and in the raw request or reply.

The SDK's attribute limit drops one copy or the other in a long run, so whichever survived is read.
"""

import re
from collections import defaultdict
from functools import lru_cache
from typing import NamedTuple

from msgspec.structs import replace

from loopwatch_collector.extract.calls import MessageCall, MessageResult
from loopwatch_collector.extract.dialects import common
from loopwatch_collector.extract.dialects.dialect import (
    Attributes,
    Dialect,
    Kind,
    ModelContent,
    Stack,
    StepLimitSigns,
    ToolContent,
)
from loopwatch_collector.extract.envelopes import unwrapped_tool
from loopwatch_collector.extract.messages import ROLES, Message, read_message
from loopwatch_collector.extract.replies import (
    highest_usage,
    instructions_in,
    read_output,
    read_reply,
    read_request,
    tool_names,
)
from loopwatch_collector.extract.token_counts import counts_in, spellings, tier_of, usage_from
from loopwatch_collector.extract.values import dict_of, first_of, text_of
from loopwatch_collector.identity.jsontext import parse, parsed
from loopwatch_collector.model.span import Span

KINDS: dict[str, Kind] = {"LLM": "model", "EMBEDDING": "model", "TOOL": "tool", "AGENT": "agent"}
# A flattened key, such as `llm.input_messages.2.message.tool_calls.0.tool_call.id`.
_KEY = re.compile(
    r"llm\.(input|output)_messages\.(\d{1,6})\.(?:message\.)?"
    r"(?:(tool_calls|contents|function)\.(\d{1,6})\.?(?:tool_call\.|message_content\.)?)?(.{0,100})"
)
MAX_KEYS_REMEMBERED = 400
TOKENS = spellings(
    "llm.token_count.",
    input="prompt",
    output="completion",
    total="total",
    reasoning="completion_details.reasoning",
    cache_read="prompt_details.cache_read",
    cache_write="prompt_details.cache_write",
    input_audio="prompt_details.audio",
    input_image="prompt_details.image",
    output_audio="completion_details.audio",
    output_image="completion_details.image",
)
# The flattened copy leaves out most of the Responses API's built-in calls.
BUILT_IN_CALL = re.compile(r'_call(?<!function_call)(?:_output)?"')


def kind(attributes: Attributes) -> Kind | None:
    named = attributes.get("openinference.span.kind")
    if named is not None:
        return KINDS.get(named.strip().upper()) if isinstance(named, str) else None
    # The kind is set last, so the limit can drop that too.
    return "model" if "llm.input_messages.0.message.role" in attributes else None


def output(attributes: Attributes) -> list[Message] | None:
    return read_output(attributes.get("output.value")) or _flattened(attributes, "output")


def model(attributes: Attributes, span: Span) -> ModelContent:
    dropped, counts = span.dropped_attributes > 0, counts_in(attributes, TOKENS)
    has_cache = "llm.token_count.prompt_details.cache_read" in attributes and "cache_write" not in counts
    is_complete = has_cache and not dropped and "input" in counts and "input_audio" not in counts
    name = text_of(first_of(attributes, "llm.model_name", "embedding.model_name"))
    reply = read_reply(attributes.get("output.value"), with_usage=not is_complete or "image" in name)
    parameters = text_of(attributes.get("llm.invocation_parameters"))
    name = name or reply.model or text_of(dict_of(parse(parameters)).get("model"))
    asks_for_tier = not reply.names_tier and '"service_tier"' in parameters
    tier = tier_of(dict_of(parse(parameters)).get("service_tier")) if asks_for_tier else ""
    request = attributes.get("input.value")
    has_built_in = reply.response_id.startswith("resp_") and BUILT_IN_CALL.search(text_of(request))
    raw = parsed(request) if dropped or has_built_in else None
    prompt, comparable = read_request(raw), None
    if prompt:  # the two copies spell a history differently, and a system prompt alike
        comparable = next((index for index, message in enumerate(prompt) if message.role != "system"), None)
    elif dropped:
        prompt, comparable = _surviving_tail(attributes), 0
    elif not (prompt := _flattened(attributes, "input")):
        prompt = read_request(raw := parsed(request))
    definitions = () if dropped else _definitions(attributes)
    return ModelContent(
        model=name,
        provider=common.provider(attributes, first_of(attributes, "llm.provider", "llm.system")),
        response_id=reply.response_id,
        usage=highest_usage([usage_from(counts, name, tier), reply.usage]),
        input=prompt,
        output=reply.output or _flattened(attributes, "output"),
        tools=[_tool_name(each) if len(each) < 10_000 else _tool_name.__wrapped__(each) for each in definitions],
        embeds=attributes.get("openinference.span.kind") == "EMBEDDING",
        node=common.graph_node(dict_of(parsed(attributes["metadata"]))) if "metadata" in attributes else "",
        instructions=instructions_in(raw) if raw else "",
        definitions=definitions,
        comparable=comparable,
    )


def tool(attributes: Attributes) -> ToolContent:
    name = text_of(attributes.get("tool.name"))
    call_id = text_of(first_of(attributes, "tool.id", "tool_call.id", "gen_ai.tool.call.id"))
    read = unwrapped_tool(name, call_id, attributes.get("input.value"), attributes.get("output.value"))
    if read.call_id:
        return read
    return replace(read, call_id=text_of(dict_of(parsed(attributes.get("metadata"))).get("lc_tool_call_id")))


def agent(attributes: Attributes) -> str:
    return text_of(first_of(attributes, "agent.name", "gen_ai.agent.name", "graph.node.id"))


def _definitions(attributes: Attributes) -> tuple[str, ...]:
    schemas: list[str] = []
    while isinstance(schema := attributes.get(_tool_key(len(schemas))), str):
        schemas.append(schema)
    return tuple(schemas)


@lru_cache(maxsize=512)  # a new string would be built and hashed for each tool of each span
def _tool_key(index: int) -> str:
    return f"llm.tools.{index}.tool.json_schema"


@lru_cache(maxsize=512)  # an agent sends the same definitions with every call
def _tool_name(schema: str) -> str:
    return tool_names([parse(schema)])[0]


def _surviving_tail(attributes: Attributes) -> list[Message] | None:
    """SDK 1.45 drops the oldest attributes, which leaves the end of the prompt. The start alone would mislead."""
    if "llm.input_messages.0.message.role" in attributes:
        return None
    return (_flattened(attributes, "input") or [])[1:] or None


class _Keys(NamedTuple):
    """Where one message's fields are. An absent one has the key ""."""

    role: str
    name: str
    content: str
    call_id: str
    calls: list[tuple[str, str, str]]  # name, id, arguments
    texts: list[tuple[str, str]]  # type, text
    results: list[str]  # of the AgentChat instrumentor


@lru_cache(maxsize=256)  # an agent's spans have a few layouts between them
def _layout(keys: tuple[str, ...], side: str) -> list[_Keys]:
    messages: dict[int, dict[tuple[str, int], dict[str, str]]] = defaultdict(lambda: defaultdict(dict))
    for key in keys:
        if (found := _KEY.fullmatch(key)) and found[1] == side:
            messages[int(found[2])][found[3] or "", int(found[4] or 0)][found[5]] = key
    layout = []
    for _, parts in sorted(messages.items()):
        own = parts["", 0]
        message = _Keys(
            own.get("role", ""), own.get("name", ""), own.get("content", ""), own.get("tool_call_id", ""), [], [], []
        )
        for (group, _), part in sorted(parts.items()):
            if group == "tool_calls":
                message.calls.append(
                    (part.get("function.name", ""), part.get("id", ""), part.get("function.arguments", ""))
                )
            elif group == "contents":
                message.texts.append((part.get("type", ""), part.get("text") or part.get("image.image.url", "")))
            elif group == "function":
                message.results.append(part.get("", ""))
        layout.append(message)
    return layout


def _flattened(attributes: Attributes, side: str) -> list[Message] | None:
    """`side` is "input" or "output"."""
    get, default_role = attributes.get, "user" if side == "input" else "assistant"
    find_layout = _layout if len(attributes) <= MAX_KEYS_REMEMBERED else _layout.__wrapped__
    messages = []
    for role_key, name, content, call_id, calls, texts, results in find_layout(tuple(attributes), side):
        role = text_of(get(role_key)) or default_role
        message = Message(ROLES.get(role, role), name and text_of(get(name)), content and text_of(get(content)))
        if calls:
            message.calls = tuple(
                [
                    MessageCall(text_of(get(tool)), text_of(get(its_id)), get(arguments), False)
                    for tool, its_id, arguments in calls
                ]
            )
        if texts and not message.text:
            message.text = "".join(text_of(get(text)) for kind, text in texts if get(kind) != "reasoning")
        if results:
            message.results = read_message({"role": "tool", "content": [parsed(get(key)) for key in results]}).results
        elif call_id or message.role == "tool":
            message.results, message.text = (MessageResult(text_of(get(call_id)), message.text or None),), ""
        messages.append(message)
    return messages or None


LANGFUSE_FIELDS = "Export the observations with the field groups basic, io, metadata, model and usage."
LANGSMITH_FIELDS = (
    "Unset LANGSMITH_HIDE_INPUTS and LANGSMITH_HIDE_OUTPUTS, and export runs with their inputs and outputs."
)
DIALECT = Dialect(
    kind=kind,
    output=output,
    model=model,
    tool=tool,
    agent=agent,
    kept_without_content=(
        "openinference.span.kind",
        "llm.model_name",
        "llm.token_count.prompt",
        "llm.token_count.completion",
        "tool.name",
    ),
    stacks=(
        Stack(
            "openinference",
            "openinference",
            {"arguments_unseen": "Unset OPENINFERENCE_HIDE_OUTPUTS and OPENINFERENCE_HIDE_OUTPUT_MESSAGES."},
        ),
        # Exports are read into this dialect.
        Stack("langfuse", "^langfuse$", {"arguments_unseen": LANGFUSE_FIELDS}),
        Stack("langsmith", "^langsmith$", {"arguments_unseen": LANGSMITH_FIELDS}),
    ),
    step_limit=StepLimitSigns(
        errors=(
            r"GraphRecursionError|Recursion limit of \d+|(?:Model|Tool)CallLimitExceeded",  # LangGraph
            r"MaxTurnsExceeded|Max(?:imum number of)? turns (?:\(?\d+\)? )?(?:exceeded|reached)",  # OpenAI Agents
            r"AgentMaxStepsError|Reached max steps",  # smolagents
        ),
        limit_attribute="smolagents.max_steps",
    ),
)
