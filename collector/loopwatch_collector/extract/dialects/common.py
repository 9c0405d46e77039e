"""What all dialects say in the same way: who sent a span, whose conversation it is, and how it failed."""

from collections.abc import Mapping
from typing import Any

from loopwatch_collector.extract.dialects.dialect import Attributes
from loopwatch_collector.extract.values import dict_of, text_of
from loopwatch_collector.identity.jsontext import parse, printable
from loopwatch_collector.model.span import STATUS_ERROR, Span

ARGS_HASH = "loopwatch.tool.args_hash"
CONTENT_OFF = "loopwatch.content_off"
FACTS = "loopwatch.facts"
PREVENTED = "loopwatch.guard.prevented"
STOPPED = "loopwatch.guard.stopped"
OBSERVED = "loopwatch.guard.observed"
GUARDED_RUN = "loopwatch.guard.run"
OBEYED = "loopwatch.guard.order"
IGNORES_ORDERS = "loopwatch.guard.ignores_orders"
CALLER = "loopwatch.caller"
USER_MESSAGE = "loopwatch.user_message"
USER_KEYS = (
    *("user.id", "enduser.id"),
    *("metadata.user_api_key_end_user_id", "llm.user"),  # LiteLLM's
    "traceloop.association.properties.user_id",
)
MAX_LABEL_LENGTH = 256
# Hosts that speak OpenAI's API and have their own prices. A client of theirs reports its provider as "openai".
SELLERS = {
    "openrouter.ai": "openrouter",
    "api.groq.com": "groq",
    "api.together.xyz": "together",
    "api.together.ai": "together",
    "api.fireworks.ai": "fireworks",
    "api.cerebras.ai": "cerebras",
    "api.novita.ai": "novita",
    "api.deepseek.com": "deepseek",
    "api.mistral.ai": "mistral",
    "api.perplexity.ai": "perplexity",
    "api.x.ai": "x-ai",
}
OLLAMA_PORT = 11434
PREBUILT_NODES = ("agent", "model", "model_request", "tools")  # the same in every agent that LangChain builds


def label(value: Any) -> str:
    """A name or an id, safe to store and short enough to show."""
    if type(value) is str:
        return value if value.isascii() and len(value) <= MAX_LABEL_LENGTH else printable(value[:MAX_LABEL_LENGTH])
    return str(value)[:MAX_LABEL_LENGTH] if type(value) is int else ""


def origin(resource: Attributes) -> tuple[str, str, str, str]:
    """Service, environment, version and process."""
    process = [label(resource.get(key)) for key in ("service.instance.id", "host.name", "process.pid")]
    return (
        label(resource.get("service.name")) or "unknown_service",
        label(resource.get("deployment.environment.name") or resource.get("deployment.environment")),
        label(resource.get("service.version")),
        "/".join(filter(None, process)),
    )


def provider(attributes: Attributes, reported: Any) -> str:
    if attributes.get("server.port") == OLLAMA_PORT:
        return "ollama"
    return SELLERS.get(text_of(attributes.get("server.address"))) or text_of(reported)


def conversation(attributes: Mapping[str, Any]) -> str:
    found = attributes.get("gen_ai.conversation.id") or attributes.get("session.id")
    return label(found) if found else ""


def user(attributes: Mapping[str, Any]) -> str:
    for key in USER_KEYS:
        if found := attributes.get(key):
            return label(found)
    return user_in_metadata(attributes)


def user_in_metadata(attributes: Mapping[str, Any]) -> str:
    """Where OpenInference puts the `user_id` of a LangChain or LangGraph run."""
    metadata = attributes.get("metadata")
    return label(dict_of(parse(metadata)).get("user_id")) if type(metadata) is str and '"user_id"' in metadata else ""


def graph_node(metadata: Attributes, prefix: str = "") -> str:
    """The innermost LangGraph node that the application named. A subgraph's place reads `writer:<id>|model:<id>`."""
    node = text_of(metadata.get(f"{prefix}langgraph_node"))
    if node not in PREBUILT_NODES:
        return node
    around = [part.partition(":")[0] for part in text_of(metadata.get(f"{prefix}langgraph_checkpoint_ns")).split("|")]
    named = (name for name in reversed(around) if name not in PREBUILT_NODES and not name.isdigit())
    return text_of(metadata.get(f"{prefix}lc_agent_name")) or next(named, "")


def guard_note(attributes: Attributes) -> str:
    if STOPPED in attributes:
        return "stopped"
    return "observed" if OBSERVED in attributes else label(attributes.get(IGNORES_ORDERS))


def has_failed(span: Span) -> bool:
    return span.status == STATUS_ERROR or "error.type" in span.attributes


def error_of(span: Span) -> tuple[str, str]:
    """The type and message of a failed span's error, without a traceback."""
    raised = next((event.attributes for event in reversed(span.events) if event.name == "exception"), {})
    kind = text_of(span.attributes.get("error.type") or raised.get("exception.type"))
    message = text_of(raised.get("exception.message")) or span.status_message.partition("Traceback (most recent")[0]
    return kind, message
