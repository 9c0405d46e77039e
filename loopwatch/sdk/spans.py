"""Between the SDK's spans and Loopwatch's own."""

from collections.abc import Sequence
from typing import Any

from opentelemetry.attributes import BoundedAttributes
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import SpanContext, SpanKind, Status, StatusCode

from loopwatch.sdk.content_attributes import ERROR_MESSAGE
from loopwatch.sdk.private import live_attributes, place_of
from loopwatch_collector.extract.dialects.common import FACTS
from loopwatch_collector.extract.no_content import facts_attribute, without_content
from loopwatch_collector.extract.span_facts import content_facts_of
from loopwatch_collector.extract.subjects import INHERITED, with_subjects
from loopwatch_collector.identity.hashing import Hasher
from loopwatch_collector.identity.jsontext import printable
from loopwatch_collector.identity.sealing import Seal
from loopwatch_collector.model.span import Event, Span

KINDS = list(SpanKind)  # OTLP numbers them from 1


def as_span(span: ReadableSpan) -> Span:
    """As the server would read it, without the links."""
    trace_id, parent, start, end = place_of(span)
    scope = span.instrumentation_scope
    return Span(
        f"{trace_id:032x}",
        f"{span.context.span_id:016x}",
        f"{parent:016x}" if parent else "",
        span.name,
        start,
        end,
        live_attributes(span).copy(),
        dict(span.resource.attributes),
        scope.name if scope else "",
        (scope.version if scope else "") or "",
        KINDS.index(span.kind) + 1,
        span.status.status_code.value,
        span.status.description or "",
        tuple(Event(event.name, event.timestamp, dict(event.attributes or {})) for event in span.events),
        dropped_attributes=span.dropped_attributes,
    )


def facts_only(span: Span, hasher: Hasher, seal: Seal | None, budgeted: Sequence[str] = ()) -> ReadableSpan:
    """A copy for export, with the span's facts in place of its content."""
    facts = content_facts_of(hasher, span)
    facts = with_subjects(facts, span, budgeted, with_names=False) if budgeted else facts
    bare = without_content(span, facts, seal, hasher)
    trace_id = int(bare.trace_id, 16)
    return ReadableSpan(
        bare.name,
        SpanContext(trace_id, int(bare.span_id, 16), is_remote=False),
        SpanContext(trace_id, int(bare.parent_id, 16), is_remote=False) if bare.parent_id else None,
        Resource(bare.resource),
        _attributes(bare.attributes, bare.dropped_attributes),
        kind=KINDS[bare.kind - 1],
        status=Status(StatusCode(bare.status)),
        start_time=bare.start,
        end_time=bare.end,
        instrumentation_scope=InstrumentationScope(bare.scope, bare.scope_version),
    )


def encodable(span: ReadableSpan, resource: Resource) -> ReadableSpan:
    """A copy for export. Protobuf refuses a lone surrogate, and a model can cut an emoji in half."""
    values = {key: printable(value) if type(value) is str else value for key, value in live_attributes(span).items()}
    return _copy(span, resource, values, span.status)


def with_content(span: ReadableSpan, content: dict[str, str], hasher: Hasher) -> ReadableSpan:
    """A copy with text for a person to read. It carries the facts of the original, so that rules judge it as they
    would with content off."""
    attributes = live_attributes(span)
    facts = {} if FACTS in attributes else facts_attribute(content_facts_of(hasher, as_span(span)))
    status = Status(StatusCode.ERROR, content[ERROR_MESSAGE]) if ERROR_MESSAGE in content else span.status
    return _copy(span, span.resource, content | attributes | facts, status)


def with_inherited(span: ReadableSpan, inherited: str) -> ReadableSpan:
    return _copy(span, span.resource, live_attributes(span) | {INHERITED: inherited}, span.status)


def _copy(span: ReadableSpan, resource: Resource, values: dict[str, Any], status: Status) -> ReadableSpan:
    return ReadableSpan(
        printable(span.name),
        span.context,
        span.parent,
        resource,
        _attributes(values, span.dropped_attributes),
        span.events,
        span.links,
        span.kind,
        status=Status(status.status_code, printable(status.description)) if status.description else status,
        start_time=span.start_time,
        end_time=span.end_time,
        instrumentation_scope=span.instrumentation_scope,
    )


def _attributes(values: dict[str, Any], dropped: int) -> BoundedAttributes | dict[str, Any]:
    if not dropped:
        return values
    counted = BoundedAttributes(attributes=values)  # only this class can say how many were dropped
    counted.dropped = dropped
    return counted
