"""The OpenTelemetry GenAI conventions: AutoGen, Pydantic AI, Traceloop, the official instrumentors and others.

Content comes in attributes, in log records that point at a span, or in events on the span itself (Strands).
"""

from collections.abc import Iterable
from typing import Any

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
from loopwatch_collector.extract.messages import (
    Message,
    dict_of,
    first_of,
    list_of,
    read_message,
    read_messages,
    text_of,
    unwrap_text_blocks,
)
from loopwatch_collector.extract.replies import read_output, read_request, tool_names, usage_of
from loopwatch_collector.identity.jsontext import NOT_JSON, parsed
from loopwatch_collector.model.span import Span

KINDS: dict[str, Kind] = {
    "chat": "model",
    "text_completion": "model",
    "generate_content": "model",
    "embeddings": "model",
    "execute_tool": "tool",
    "invoke_agent": "agent",
}
ADK_SUMMARY = "(merged tools)"  # Google ADK adds such a span after parallel calls
DETAILS = "gen_ai.client.inference.operation.details"
CHOICE = "gen_ai.choice"
MESSAGES = {f"gen_ai.{role}.message": role for role in ("system", "user", "assistant", "tool")}
INPUT, OUTPUT = "gen_ai.input.messages", "gen_ai.output.messages"
CAPTURE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
LATEST_CONVENTIONS = "OTEL_SEMCONV_STABILITY_OPT_IN=gen_ai_latest_experimental"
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
    if "gen_ai.tool.name" in attributes:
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


def model(attributes: Attributes, dropped: bool) -> ModelContent:
    return ModelContent(
        model=text_of(attributes.get("gen_ai.response.model") or attributes.get("gen_ai.request.model")),
        provider=text_of(first_of(attributes, "gen_ai.provider.name", "gen_ai.system")),
        response_id=text_of(attributes.get("gen_ai.response.id")),
        usage=usage_of(
            first_of(attributes, "gen_ai.usage.input_tokens", "gen_ai.usage.prompt_tokens"),
            first_of(attributes, "gen_ai.usage.output_tokens", "gen_ai.usage.completion_tokens"),
            first_of(
                attributes,
                "gen_ai.usage.cache_read.input_tokens",
                "gen_ai.usage.cache_read_input_tokens",
                "gen_ai.usage.details.cache_read_tokens",
            ),
            first_of(
                attributes,
                "gen_ai.usage.cache_creation.input_tokens",
                "gen_ai.usage.cache_write.input_tokens",
                "gen_ai.usage.cache_creation_input_tokens",
                "gen_ai.usage.cache_write_input_tokens",
                "gen_ai.usage.details.cache_write_tokens",
            ),
        ),
        input=read_messages(parsed(attributes.get(INPUT)))
        or read_request(parsed(_adk(attributes, "gcp.vertex.agent.llm_request"))),
        output=output(attributes),
        tools=tool_names(parsed(attributes.get("gen_ai.tool.definitions"))),
    )


def tool(attributes: Attributes) -> ToolContent:
    return ToolContent(
        text_of(attributes.get("gen_ai.tool.name")),
        text_of(attributes.get("gen_ai.tool.call.id")),
        attributes.get("gen_ai.tool.call.arguments", _adk(attributes, "gcp.vertex.agent.tool_call_args")),
        attributes.get("gen_ai.tool.call.result", _adk(attributes, "gcp.vertex.agent.tool_response")),
    )


def agent(attributes: Attributes) -> str:
    return text_of(attributes.get("gen_ai.agent.name"))


def read_log(name: str, attributes: Attributes, body: Any) -> ModelContent | None:
    """The part of a model call that one log record tells of."""
    if name == DETAILS:
        return model(attributes, dropped=False)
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
        Stack("traceloop", r"openai\.v1|traceloop", {"arguments_unseen": "Set TRACELOOP_TRACE_CONTENT=true."}),
        Stack("autogen", "autogen|loopwatch", AUTOGEN_FIXES),
        Stack(
            "pydantic-ai",
            "pydantic",
            {"arguments_unseen": "Pass InstrumentationSettings(include_content=True) to Agent.instrument_all()."},
        ),
        Stack("agent-framework", "agent_framework", {"arguments_unseen": "Set ENABLE_SENSITIVE_DATA=true."}),
        Stack("google-adk", r"gcp\.vertex", {"arguments_unseen": f"Set {CAPTURE}=SPAN_ONLY."}),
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
