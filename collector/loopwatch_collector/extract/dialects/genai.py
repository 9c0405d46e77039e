"""The OpenTelemetry GenAI conventions: AutoGen, Pydantic AI, Traceloop, the official instrumentors and others."""

from typing import Any

from loopwatch_collector.extract.dialects.dialect import Attributes, Kind, ModelContent, ToolContent
from loopwatch_collector.extract.messages import Message, first_of, read_messages, text_of
from loopwatch_collector.extract.replies import read_reply, read_request, tool_names, usage_of
from loopwatch_collector.identity.jsontext import parsed

KINDS: dict[str, Kind] = {
    "chat": "model",
    "text_completion": "model",
    "generate_content": "model",
    "embeddings": "model",
    "execute_tool": "tool",
    "invoke_agent": "agent",
}
ADK_SUMMARY = "(merged tools)"  # Google ADK adds such a span after parallel calls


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
    if (reply := _adk(attributes, "llm_response")) and "gen_ai.output.messages" not in attributes:
        return read_reply(reply, with_usage=False).output
    return read_messages(parsed(attributes.get("gen_ai.output.messages")), "assistant") or None


def _adk(attributes: Attributes, name: str) -> Any:
    """Google ADK's older attributes. With capture off it writes `{}`, which must not pass for empty arguments."""
    value = attributes.get(f"gcp.vertex.agent.{name}")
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
        input=read_messages(parsed(attributes.get("gen_ai.input.messages")))
        or read_request(parsed(_adk(attributes, "llm_request"))),
        output=output(attributes),
        tools=tool_names(parsed(attributes.get("gen_ai.tool.definitions"))),
    )


def tool(attributes: Attributes) -> ToolContent:
    return ToolContent(
        text_of(attributes.get("gen_ai.tool.name")),
        text_of(attributes.get("gen_ai.tool.call.id")),
        attributes.get("gen_ai.tool.call.arguments", _adk(attributes, "tool_call_args")),
        attributes.get("gen_ai.tool.call.result", _adk(attributes, "tool_response")),
    )


def agent(attributes: Attributes) -> str:
    return text_of(attributes.get("gen_ai.agent.name"))
