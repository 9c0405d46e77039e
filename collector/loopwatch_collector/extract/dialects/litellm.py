"""The `raw_gen_ai_request` span of LiteLLM's own callback: the provider's request and reply, as Python prints them.

LiteLLM's main span follows the GenAI conventions. Under a parent it makes none, and overwrites the parent's attributes
with each call, so these are the only spans that show every call.
"""

import re
from typing import Any

from loopwatch_collector.extract.dialects.dialect import Attributes, Dialect, Kind, ModelContent, Stack, ToolContent
from loopwatch_collector.extract.messages import Message
from loopwatch_collector.extract.python_repr import parse_repr
from loopwatch_collector.extract.replies import (
    definitions_of,
    instructions_in,
    read_output,
    read_reply,
    read_request,
    tool_names,
)
from loopwatch_collector.extract.values import text_of
from loopwatch_collector.identity.jsontext import NOT_JSON
from loopwatch_collector.model.span import Span

PROXY_SCOPE = "litellm-proxy"  # of Loopwatch's own callback, whose spans are in OpenInference's attributes
_USE_CALLBACK = "In a proxy, use loopwatch.litellm.proxy_handler in place of the otel callback."
_PAYLOAD_KEY = re.compile(r"llm\.([\w-]{1,40})\.(?:messages|contents|input|choices|usage)")
_REQUEST = ("messages", "input", "contents", "instructions")
_OUTPUT = ("choices", "output", "content", "candidates")
_ABOUT_REPLY = ("id", "responseId", "model", "modelVersion", "service_tier", "usage", "usageMetadata")
_TEXTS = ("instructions", "id", "responseId", "model", "modelVersion", "service_tier")


def kind(attributes: Attributes) -> Kind | None:
    return "model" if _provider(attributes) else None


def output(attributes: Attributes) -> list[Message] | None:
    return read_output(_fields(attributes, _provider(attributes), _OUTPUT))


def model(attributes: Attributes, span: Span) -> ModelContent:
    provider = _provider(attributes)
    reply = read_reply(_fields(attributes, provider, _OUTPUT + _ABOUT_REPLY))
    tools = _fields(attributes, provider, ("tools",)).get("tools")
    return ModelContent(
        model=reply.model,
        provider=provider,
        response_id=reply.response_id,
        usage=reply.usage,
        input=read_request(_fields(attributes, provider, _REQUEST)),
        output=reply.output,
        tools=tool_names(tools),
        instructions=instructions_in(_fields(attributes, provider, ("system", "system_instruction"))),
        definitions=definitions_of(tools),
    )


def _provider(attributes: Attributes) -> str:
    for key in attributes:
        if key.startswith("llm.") and (found := _PAYLOAD_KEY.fullmatch(key)):
            return found[1]
    return ""


def _fields(attributes: Attributes, provider: str, names: tuple[str, ...]) -> dict[str, Any]:
    fields = {}
    for name in names:
        if text := text_of(attributes.get(f"llm.{provider}.{name}")):
            value = parse_repr(text) if name not in _TEXTS and text.startswith(("[", "{")) else text
            if value is not NOT_JSON:
                fields[name] = value
    return fields


DIALECT = Dialect(
    kind=kind,
    output=output,
    model=model,
    tool=lambda attributes: ToolContent(""),
    agent=lambda attributes: "",
    stacks=(
        Stack(
            "litellm",
            "^litellm$",
            {
                "arguments_unseen": "Set USE_OTEL_LITELLM_REQUEST_SPAN=true, and leave turn_off_message_logging off. "
                + _USE_CALLBACK,
                "no_usage": f"Set USE_OTEL_LITELLM_REQUEST_SPAN=true. {_USE_CALLBACK}",
                "no_model_spans": f"Set USE_OTEL_LITELLM_REQUEST_SPAN=true. {_USE_CALLBACK}",
            },
        ),
        Stack(
            PROXY_SCOPE,
            f"^{PROXY_SCOPE}$",
            {"no_usage": "Leave the proxy's disable_streaming_logging off, and send no request with no-log."},
        ),
    ),
)
