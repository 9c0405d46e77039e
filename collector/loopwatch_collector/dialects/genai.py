"""The OpenTelemetry GenAI conventions: AutoGen, Pydantic AI, Traceloop, the official instrumentors and others."""

from loopwatch_collector.dialects.dialect import Attributes, Kind, ModelContent, ToolContent
from loopwatch_collector.jsontext import parsed
from loopwatch_collector.messages import Message, first_of, read_messages, text_of
from loopwatch_collector.replies import tool_names, usage_of

KINDS: dict[str, Kind] = {
    "chat": "model",
    "text_completion": "model",
    "generate_content": "model",
    "embeddings": "model",
    "execute_tool": "tool",
    "invoke_agent": "agent",
}


def kind(attributes: Attributes) -> Kind | None:
    operation = attributes.get("gen_ai.operation.name")
    if operation is not None:
        return KINDS.get(text_of(operation))
    if "gen_ai.tool.name" in attributes:
        return "tool"
    return "model" if "gen_ai.request.model" in attributes else None


def output(attributes: Attributes) -> list[Message] | None:
    return read_messages(parsed(attributes.get("gen_ai.output.messages")), "assistant") or None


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
        input=read_messages(parsed(attributes.get("gen_ai.input.messages"))),
        output=output(attributes),
        tools=tool_names(parsed(attributes.get("gen_ai.tool.definitions"))),
    )


def tool(attributes: Attributes) -> ToolContent:
    return ToolContent(
        text_of(attributes.get("gen_ai.tool.name")),
        text_of(attributes.get("gen_ai.tool.call.id")),
        attributes.get("gen_ai.tool.call.arguments"),
        attributes.get("gen_ai.tool.call.result"),
    )


def agent(attributes: Attributes) -> str:
    return text_of(attributes.get("gen_ai.agent.name"))
