"""A span with its facts in place of its content."""

import re
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from loopwatch_collector.extract.dialects import DIALECTS, common
from loopwatch_collector.identity.sealing import Seal
from loopwatch_collector.model.facts import ContentFacts, SpanFacts
from loopwatch_collector.model.span import STATUS_ERROR, Span

# An allow-list, since any other attribute may hold text of the conversation.
KEPT_ATTRIBUTES = frozenset({common.ARGS_HASH, common.PREVENTED}).union(
    *(each.kept_without_content for each in DIALECTS)
)
KEPT_RESOURCE = ("service.", "deployment.", "telemetry.", "host.name", "process.pid", "k8s.", "cloud.", "container.id")
# A name is meant to be a label, but some applications put the question or an address in it.
_LABEL = re.compile(r"[A-Za-z_.-]{1,40}(?: +[A-Za-z_.-]{1,40}){0,2}|[A-Za-z_][\w.-]{0,60}", re.ASCII)
_FIRST_WORD = re.compile(r"[A-Za-z_.-]{1,40}(?=[ :(])")


def facts_attribute(facts: ContentFacts) -> dict[str, str]:
    fields = {name: getattr(facts, name) for name in ContentFacts.__struct_fields__}
    text = msgspec.json.encode(ContentFacts(**fields)).decode()
    return {} if text == "{}" else {common.FACTS: text}


def kept_resource(resource: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in resource.items() if key.startswith(KEPT_RESOURCE)}


def kept_name(name: str, facts: ContentFacts) -> str:
    known = facts.agent, facts.tool and facts.tool.name, facts.model and facts.model.model
    rest = next((name.replace(each, "x") for each in known if each and each in name), name)
    if _LABEL.fullmatch(rest):
        return name
    return first[0] if (first := _FIRST_WORD.match(name)) else "span"


def without_content(span: Span, facts: ContentFacts, seal: Seal | None = None) -> Span:
    kept = {key: span.attributes[key] for key in KEPT_ATTRIBUTES.intersection(span.attributes)}
    if seal:
        facts = seal.facts(facts)
        if common.ARGS_HASH in kept:
            kept[common.ARGS_HASH] = seal.hash(str(kept[common.ARGS_HASH]))
    return replace(
        span,
        name=span.name if span.is_log else kept_name(span.name, facts),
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
        status=STATUS_ERROR if facts.failed else 0,
        dropped_attributes=facts.dropped_attributes,
        is_log=facts.is_log,
    )
