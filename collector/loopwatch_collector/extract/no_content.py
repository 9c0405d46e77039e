"""A span with its facts in place of its content."""

import re
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from loopwatch_collector.extract.dialects import DIALECTS, common
from loopwatch_collector.identity.hashing import Hasher, encoded
from loopwatch_collector.identity.sealing import Seal
from loopwatch_collector.model.facts import ContentFacts, SpanFacts
from loopwatch_collector.model.span import KIND_SERVER, STATUS_ERROR, Span

# An allow-list, since any other attribute may hold text of the conversation.
KEPT_ATTRIBUTES = frozenset({common.ARGS_HASH, common.PREVENTED}).union(
    *(dialect.kept_without_content for dialect in DIALECTS)
)
KEPT_RESOURCE = ("service.", "deployment.", "telemetry.", "host.name", "process.pid", "k8s.", "cloud.", "container.id")
LOSS_NOTICE = "loopwatch dropped spans"  # the name of a span that tells of others that were lost
_SEALED_NAME = re.compile(r"span [0-9a-f]{8}")
_NO_KEY = Hasher()


def facts_attribute(facts: ContentFacts) -> dict[str, str]:
    fields = {name: getattr(facts, name) for name in ContentFacts.__struct_fields__}
    text = msgspec.json.encode(ContentFacts(**fields)).decode()
    return {} if text == "{}" else {common.FACTS: text}


def kept_resource(resource: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in resource.items() if key.startswith(KEPT_RESOURCE)}


def sealed_name(name: str, facts: ContentFacts, seal: Seal, hasher: Hasher) -> str:
    """Some applications put the question in a name, and no rule can tell that from a label."""
    if facts.tool:
        return f"execute_tool {facts.tool.name}".strip()
    if facts.model:
        return f"model call {facts.model.model}".strip()
    if facts.agent:
        return f"invoke_agent {facts.agent}"
    return name if _SEALED_NAME.fullmatch(name) else f"span {seal.digest(hasher.digest(encoded(name)))[:8]}"


def without_content(span: Span, facts: ContentFacts, seal: Seal | None = None, hasher: Hasher = _NO_KEY) -> Span:
    """With no seal, the aim is only to make it small, and it keeps its name and its hashes."""
    kept = {key: span.attributes[key] for key in KEPT_ATTRIBUTES.intersection(span.attributes)}
    if seal:
        facts = seal.facts(facts)
        if common.ARGS_HASH in kept:
            kept[common.ARGS_HASH] = seal.hash(str(kept[common.ARGS_HASH]))
    return replace(
        span,
        name=sealed_name(span.name, facts, seal, hasher) if seal and not span.is_log else common.label(span.name),
        attributes=kept | facts_attribute(facts),
        resource=kept_resource(span.resource),
        status=STATUS_ERROR if common.has_failed(span) else span.status,
        status_message="",
        events=(),
        links=(),
        body=None,
    )


def span_from_facts(facts: SpanFacts) -> Span:
    """All that is left of a span once its content has expired."""
    resource = {
        "service.name": facts.service,
        "service.version": facts.version,
        "service.instance.id": facts.process,
        "deployment.environment.name": facts.environment,
        "telemetry.sdk.language": facts.language,
    }
    return Span(
        facts.trace_id,
        facts.span_id,
        facts.parent_id,
        facts.name,
        facts.start,
        facts.end,
        facts_attribute(facts),
        {key: value for key, value in resource.items() if value},
        facts.scope,
        kind=KIND_SERVER if facts.is_server else 0,
        status=STATUS_ERROR if facts.failed else 0,
        dropped_attributes=facts.dropped_attributes,
        is_log=facts.is_log,
    )
