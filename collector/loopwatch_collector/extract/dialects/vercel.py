"""The Vercel AI SDK's own `ai.*` attributes, up to version 6. Later versions follow the GenAI conventions."""

from loopwatch_collector.extract.dialects.dialect import (
    Attributes,
    Dialect,
    Kind,
    ModelContent,
    Stack,
    StepLimitSigns,
    ToolContent,
)
from loopwatch_collector.extract.messages import Message, read_message, read_messages
from loopwatch_collector.extract.replies import highest_usage, read_usage, tool_names
from loopwatch_collector.extract.token_counts import counts_in, spellings, tier_of, usage_from
from loopwatch_collector.extract.values import dict_of, first_of, list_of, text_of
from loopwatch_collector.identity.jsontext import NOT_JSON, parsed
from loopwatch_collector.model.facts import Usage
from loopwatch_collector.model.span import Span

TOKENS = spellings(
    "ai.usage.",
    input="inputTokens promptTokens tokens",
    output="outputTokens completionTokens",
    total="totalTokens",
    reasoning="reasoningTokens outputTokenDetails.reasoningTokens",
    cache_read="inputTokenDetails.cacheReadTokens cachedInputTokens",
    cache_write="inputTokenDetails.cacheWriteTokens",
)


def kind(attributes: Attributes) -> Kind | None:
    operation = attributes.get("ai.operationId")
    if not isinstance(operation, str):
        return None
    if operation == "ai.toolCall":
        return "tool"
    return "model" if operation.endswith((".doGenerate", ".doStream", ".doEmbed")) else "agent"


def output(attributes: Attributes) -> list[Message] | None:
    calls, text = parsed(attributes.get("ai.response.toolCalls")), attributes.get("ai.response.text")
    if calls is NOT_JSON or (calls is None and text is None):
        return None
    return [read_message({"role": "assistant", "content": text, "tool_calls": calls})]


def model(attributes: Attributes, span: Span) -> ModelContent:
    name = text_of(first_of(attributes, "ai.response.model", "ai.model.id"))
    definitions = list_of(attributes.get("ai.prompt.tools"))
    return ModelContent(
        model=name,
        provider=text_of(attributes.get("ai.model.provider")).partition(".")[0],
        response_id=text_of(attributes.get("ai.response.id")),
        usage=_usage(attributes, name),
        embeds=text_of(attributes.get("ai.operationId")).endswith(".doEmbed"),
        input=read_messages(parsed(attributes.get("ai.prompt.messages"))),
        output=output(attributes),
        tools=tool_names([parsed(definition) for definition in definitions]),
        definitions=tuple(map(text_of, definitions)),
    )


def _usage(attributes: Attributes, name: str) -> Usage | None:
    """The provider's metadata has the tier, and the provider's own counts."""
    by_provider = dict_of(parsed(attributes.get("ai.response.providerMetadata")))
    metadata = dict_of(next(iter(by_provider.values()), None))
    usage = usage_from(counts_in(attributes, TOKENS), name, tier_of(metadata.get("serviceTier")))
    return highest_usage([usage, read_usage(dict_of(first_of(metadata, "usage", "usageMetadata")), name)])


def tool(attributes: Attributes) -> ToolContent:
    return ToolContent(
        text_of(attributes.get("ai.toolCall.name")),
        text_of(attributes.get("ai.toolCall.id")),
        first_of(attributes, "ai.toolCall.args", "ai.toolCall.input"),
        first_of(attributes, "ai.toolCall.result", "ai.toolCall.output"),
    )


def agent(attributes: Attributes) -> str:
    return text_of(attributes.get("ai.telemetry.functionId"))


DIALECT = Dialect(
    kind=kind,
    output=output,
    model=model,
    tool=tool,
    agent=agent,
    stacks=(
        Stack(
            "vercel-ai",
            "^(?:ai|gen_ai)$",
            {
                "arguments_unseen": "Leave recordInputs and recordOutputs on in the telemetry settings.",
                "no_usage": "Pass includeUsage: true to the provider.",
            },
        ),
    ),
    step_limit=StepLimitSigns(
        may_be_silent=lambda attributes: attributes.get("ai.response.finishReason") == "tool-calls"
    ),
)
