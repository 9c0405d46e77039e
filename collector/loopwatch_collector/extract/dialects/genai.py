"""The OpenTelemetry GenAI conventions: AutoGen, Pydantic AI, Traceloop, the official instrumentors and others.

Content comes in attributes, in log records that point at a span, or in events on the span itself (Strands).
"""

from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any, TypeVar, cast

from msgspec.structs import replace

from loopwatch_collector.extract.calls import unwrap_text_blocks
from loopwatch_collector.extract.dialects import common
from loopwatch_collector.extract.dialects.dialect import (
    CALL_INSTRUMENT,
    Attributes,
    Dialect,
    Kind,
    ModelContent,
    Stack,
    StepLimitSigns,
    ToolContent,
)
from loopwatch_collector.extract.envelopes import unwrapped_tool
from loopwatch_collector.extract.messages import Message, read_message, read_messages
from loopwatch_collector.extract.replies import (
    definitions_of,
    highest_usage,
    instructions_in,
    read_instructions,
    read_output,
    read_reply,
    read_request,
    tool_names,
)
from loopwatch_collector.extract.token_counts import counts_in, spellings, tier_of, usage_from
from loopwatch_collector.extract.values import dict_of, first_of, list_of, text_of
from loopwatch_collector.identity.jsontext import NOT_JSON, parsed
from loopwatch_collector.model.facts import Usage
from loopwatch_collector.model.span import Span

T = TypeVar("T")
MAX_REMEMBERED_LENGTH = 50_000
EMBEDDINGS = ("embeddings", "embedding", "aembedding")
# LiteLLM gives the name of its own function, with an "a" before the asynchronous one.
LITELLM_CALLS = (
    *("completion", "text_completion", "responses", "compact_responses", "anthropic_messages"),
    *("generate_content", "generate_content_stream", "image_generation"),
)
KINDS: dict[str, Kind] = {
    **dict.fromkeys(("chat", *EMBEDDINGS, *LITELLM_CALLS, *(f"a{name}" for name in LITELLM_CALLS)), "model"),
    "execute_tool": "tool",
    "invoke_agent": "agent",
}
TOKENS = spellings(
    "gen_ai.usage.",
    input="input_tokens prompt_tokens",
    output="output_tokens completion_tokens",
    total="total_tokens",
    reasoning="reasoning.output_tokens reasoning_tokens details.reasoning_tokens details.thoughts_tokens",
    cache_read="cache_read.input_tokens cache_read_input_tokens details.cache_read_tokens",
    cache_write="cache_creation.input_tokens cache_write.input_tokens cache_creation_input_tokens "
    "cache_write_input_tokens details.cache_write_tokens",
    cache_write_5m="cache_creation.5m_input_tokens",
    cache_write_1h="cache_creation.1h_input_tokens cache_creation.ephemeral_1h_input_tokens "
    "details.cache_write_1h_tokens details.ephemeral_1h_input_tokens",
    input_audio="audio.input_tokens audio_input_tokens details.input_audio_tokens details.audio_prompt_tokens",
    input_image="image.input_tokens details.input_image_tokens details.image_prompt_tokens",
    input_video="video.input_tokens details.video_prompt_tokens",
    cache_audio_read="audio.cache_read.input_tokens details.cache_audio_read_tokens details.audio_cache_tokens",
    cache_image_read="image.cache_read.input_tokens details.image_cache_tokens",
    output_audio="audio.output_tokens audio_output_tokens details.output_audio_tokens details.audio_candidates_tokens",
    output_image="image.output_tokens details.output_image_tokens details.image_candidates_tokens",
    output_video="video.output_tokens details.video_candidates_tokens",
    web_searches="details.web_search_requests",
) | spellings(
    total="llm.usage.total_tokens",
    reasoning="llm.usage.reasoning_tokens",
    cache_write_1h="anthropic.usage.cache_creation.ephemeral_1h_input_tokens",
    web_searches="anthropic.usage.server_tool_use.web_search_requests",
)
# The tier that served a call comes before the one that was asked for.
TIERS = (
    *("openai.response.service_tier", "gen_ai.openai.response.service_tier", "gen_ai.response.service_tier"),
    *("anthropic.usage.service_tier", "openai.request.service_tier", "gen_ai.openai.request.service_tier"),
)
CACHE_APART_SCOPE = "opentelemetry.instrumentation.bedrock"  # Traceloop's; not even its total has the cached tokens
DROPS_ZEROS = ("pydantic-ai", "opentelemetry.instrumentation.genai.")  # these scopes write cached tokens, but no zero
REPORT_CACHE = ("anthropic", "azure", "deepseek", "google", "google-cloud", "google-gla", "google-vertex")
ADK_SUMMARY = "(merged tools)"  # Google ADK adds such a span after parallel calls
DETAILS = "gen_ai.client.inference.operation.details"
CHOICE = "gen_ai.choice"
MESSAGES = {f"gen_ai.{role}.message": role for role in ("system", "user", "assistant", "tool")}
INPUT, OUTPUT = "gen_ai.input.messages", "gen_ai.output.messages"
CAPTURE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
LATEST_CONVENTIONS = "OTEL_SEMCONV_STABILITY_OPT_IN=gen_ai_latest_experimental"
ANTHROPIC_CONTENT = "ANTHROPIC_OPEN_TELEMETRY_TRACES_CONTENT_MODE=content"
STRANDS_LIMIT = "limit_turns"
AGENT_FRAMEWORK_LIMIT = "Function invocation limit reached"
AUTOGEN_FIXES = {
    "arguments_unseen": f"{CALL_INSTRUMENT}: it reads the arguments from AutoGen's own events.",
    "no_model_spans": f"{CALL_INSTRUMENT}: it reads tokens from AutoGen's own events.",
}


def kind(attributes: Attributes) -> Kind | None:
    operation = attributes.get("gen_ai.operation.name")
    if attributes.get("gen_ai.tool.name") == ADK_SUMMARY:
        return None
    if operation is not None:
        return KINDS.get(operation.strip().lower()) if isinstance(operation, str) else None
    if "gen_ai.tool.name" in attributes or attributes.get("traceloop.span.kind") == "tool":
        return "tool"
    return "model" if "gen_ai.request.model" in attributes else None


def output(attributes: Attributes) -> list[Message] | None:
    if (reply := _adk(attributes, "gcp.vertex.agent.llm_response")) and OUTPUT not in attributes:
        return read_output(reply)
    return read_messages(parsed(attributes.get(OUTPUT)), "assistant") or None


def _adk(attributes: Attributes, key: str) -> Any:
    """Google ADK's older attributes. With capture off it writes `{}`, which must not pass for empty arguments."""
    value = attributes.get(key)
    return None if value == "{}" else value


def model(attributes: Attributes, span: Span | None = None) -> ModelContent:
    name = text_of(attributes.get("gen_ai.response.model") or attributes.get("gen_ai.request.model"))
    request = parsed(_adk(attributes, "gcp.vertex.agent.llm_request"))
    definitions = attributes.get("gen_ai.tool.definitions")
    instructions = attributes.get("gen_ai.system_instructions")
    tools = _remembered(_tool_names, definitions) if definitions else ()
    if request and not tools:
        definitions = dict_of(dict_of(request).get("config")).get("tools")
    return ModelContent(
        model=name,
        provider=common.provider(attributes, first_of(attributes, "gen_ai.provider.name", "gen_ai.system")),
        response_id=text_of(attributes.get("gen_ai.response.id")),
        usage=_usage(attributes, name, span.scope if span else ""),
        node=common.graph_node(attributes, "traceloop.association.properties."),
        embeds=first_of(attributes, "gen_ai.operation.name", "llm.request.type") in EMBEDDINGS,
        input=read_messages(parsed(attributes.get(INPUT))) or read_request(request),
        output=output(attributes),
        tools=tools,
        instructions=_remembered(read_instructions, instructions)
        if instructions
        else instructions_in(request)
        if request
        else "",
        definitions=definitions_of(definitions) if tools or request else (),
    )


def _tool_names(definitions: Any) -> tuple[str, ...]:
    return tuple(tool_names(parsed(definitions)))


def _remembered(read: Callable[[Any], T], value: Any) -> T:
    """An agent sends the same definitions and instructions with every call."""
    is_short = isinstance(value, str) and len(value) <= MAX_REMEMBERED_LENGTH
    return cast(T, _read_once(read, value)) if is_short else read(value)


@lru_cache(maxsize=128)
def _read_once(read: Callable[[str], object], text: str) -> object:
    return read(text)


def _usage(attributes: Attributes, name: str, scope: str) -> Usage | None:
    tier = tier_of(first_of(attributes, *TIERS), attributes.get("anthropic.usage.speed"))
    counts = counts_in(attributes, TOKENS)
    if "cache_read" not in counts and scope.startswith(DROPS_ZEROS) and _provider_reports_cache(attributes):
        counts["cache_read"] = 0
    usage = usage_from(counts, name, tier, cache_apart=scope == CACHE_APART_SCOPE)
    reply = _adk(attributes, "gcp.vertex.agent.llm_response")
    return highest_usage([usage, read_reply(reply).usage]) if reply else usage


def _provider_reports_cache(attributes: Attributes) -> bool:
    """Any server may go by "openai". One that details its output as OpenAI does also details its input."""
    return (
        first_of(attributes, "gen_ai.provider.name", "gen_ai.system") in REPORT_CACHE
        or attributes.get("server.address") == "api.openai.com"
        or "gen_ai.usage.details.reasoning_tokens" in attributes
        or "gen_ai.usage.details.cache_read_input_tokens" in attributes
    )


def tool(attributes: Attributes) -> ToolContent:
    arguments = first_of(attributes, "gen_ai.tool.call.arguments", "traceloop.entity.input")
    result = first_of(attributes, "gen_ai.tool.call.result", "traceloop.entity.output")
    if result is None and (blocks := parsed(attributes.get("anthropic.tool_result.content"))) is not NOT_JSON:
        result = blocks
    read = unwrapped_tool(
        text_of(first_of(attributes, "gen_ai.tool.name", "traceloop.entity.name")),
        text_of(attributes.get("gen_ai.tool.call.id")),
        _adk(attributes, "gcp.vertex.agent.tool_call_args") if arguments is None else arguments,
        _adk(attributes, "gcp.vertex.agent.tool_response") if result is None else result,
    )
    return replace(read, over_mcp=True) if "mcp.method.name" in attributes else read


def agent(attributes: Attributes) -> str:
    return text_of(attributes.get("gen_ai.agent.name"))


def read_log(name: str, attributes: Attributes, body: Any) -> ModelContent | None:
    """The part of a model call that one log record tells of."""
    if name == DETAILS:
        return model(attributes)
    fields = dict_of(parsed(body))
    if name in MESSAGES:
        return ModelContent(input=[read_message({**fields, "role": MESSAGES[name]})])
    if name == CHOICE and not fields.get("index"):
        message = dict_of(fields.get("message") or fields.get("content"))
        if message or fields.get("finish_reason") == "stop":
            return ModelContent(output=[read_message({**message, "role": "assistant"})])
    return None


def with_events(attributes: Attributes, events: Iterable[tuple[str, Attributes]]) -> Attributes:
    """A span's attributes as they would be had its events been attributes."""
    added: Attributes = {}
    for name, fields in events:
        if name == DETAILS:
            added |= fields
        elif name in MESSAGES:
            added.setdefault("events", []).append({"role": MESSAGES[name], "content": _blocks(fields.get("content"))})
        elif name == CHOICE and (blocks := parsed(fields.get("message"))) is not NOT_JSON:
            added[OUTPUT] = [{"role": "assistant", "content": blocks}]
    if not added:
        return attributes
    if "events" in added:
        added[INPUT] = added.pop("events")
    if kind(attributes) == "tool":
        for message in list_of(parsed(added.get(OUTPUT)))[:1]:
            results = [result.value for read in read_messages([message]) or () for result in read.results]
            added["gen_ai.tool.call.result"] = next(iter(results), unwrap_text_blocks(dict_of(message).get("content")))
    return added | attributes


def _blocks(content: Any) -> Any:
    blocks = parsed(content)
    return blocks if isinstance(blocks, list) else content


def _reports_step_limit(span: Span) -> bool:
    for attributes in (span.attributes, *(event.attributes for event in span.events[-3:])):
        ending = text_of(attributes.get(OUTPUT))[-300:]
        if attributes.get("finish_reason") == STRANDS_LIMIT or f'"{STRANDS_LIMIT}"' in ending:
            return True
        if f'"content": "{AGENT_FRAMEWORK_LIMIT}' in ending:
            return True
    return False


def _may_stop_silently(attributes: Attributes) -> bool:
    """AutoGen, and the Vercel AI SDK from version 7."""
    reasons = list_of(attributes.get("gen_ai.response.finish_reasons"))
    return attributes.get("gen_ai.system") == "autogen" or "tool-calls" in reasons


DIALECT = Dialect(
    kind=kind,
    output=output,
    model=model,
    tool=tool,
    agent=agent,
    with_events=with_events,
    log_readers={"gen_ai.": read_log},
    kept_without_content=(
        "gen_ai.operation.name",
        "gen_ai.provider.name",
        "gen_ai.system",
        "gen_ai.request.model",
        "gen_ai.response.model",
        "gen_ai.response.id",
        "gen_ai.usage.input_tokens",
        "gen_ai.usage.output_tokens",
        "gen_ai.tool.name",
        "gen_ai.tool.call.id",
        "gen_ai.agent.name",
        "gen_ai.conversation.id",
    ),
    stacks=(
        Stack(
            "otel-openai-v2",
            "openai_v2",
            {"arguments_unseen": f"Set {LATEST_CONVENTIONS} and {CAPTURE}=span_only."},
        ),
        Stack(
            "traceloop",
            r"openai\.v1|traceloop|^opentelemetry\.instrumentation\.(?:langchain|bedrock|anthropic)$",
            {"arguments_unseen": "Set TRACELOOP_TRACE_CONTENT=true."},
        ),
        Stack("autogen", "autogen|loopwatch", AUTOGEN_FIXES),
        Stack(
            "pydantic-ai",
            "pydantic",
            {"arguments_unseen": "Pass InstrumentationSettings(include_content=True) to Agent.instrument_all()."},
        ),
        Stack("agent-framework", "agent_framework", {"arguments_unseen": "Set ENABLE_SENSITIVE_DATA=true."}),
        Stack("google-adk", r"gcp\.vertex", {"arguments_unseen": f"Set {CAPTURE}=SPAN_ONLY."}),
        Stack("anthropic-sdk", r"^com\.anthropic\.sdk", {"arguments_unseen": f"Set {ANTHROPIC_CONTENT}."}),
        Stack("strands", "strands", {}),
        Stack("otel-genai", "genai", {"arguments_unseen": f"Set {CAPTURE}=span_only."}),
    ),
    step_limit=StepLimitSigns(
        errors=(
            r"exceed the (?:request|tool_calls)_limit",  # Pydantic AI
            r"LlmCallsLimitExceeded|Max number of llm calls",  # Google ADK
        ),
        is_reported=_reports_step_limit,
        may_be_silent=_may_stop_silently,
    ),
)
