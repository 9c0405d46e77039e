"""Converts between the SDK's spans and Loopwatch's own, and makes changed copies for export."""

from collections.abc import Sequence
from typing import Any

from opentelemetry.attributes import BoundedAttributes
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import Event as SdkEvent
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import Link as SdkLink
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
from loopwatch_collector.model.span import Event, Link, Span
from loopwatch_collector.redaction.spans import Redactor

KINDS = list(SpanKind)  # OTLP numbers them from 1


def as_span(span: ReadableSpan) -> Span:
    """The span as the server would read it."""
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
        tuple(
            Link(f"{link.context.trace_id:032x}", f"{link.context.span_id:016x}", dict(link.attributes or {}))
            for link in span.links
        ),
        span.dropped_attributes,
    )


def as_readable(span: Span) -> ReadableSpan:
    """The span in the form that the SDK's encoder takes."""

    def context(trace_id: str, span_id: str) -> SpanContext:
        return SpanContext(int(trace_id, 16), int(span_id, 16), is_remote=False)

    return ReadableSpan(
        span.name,
        context(span.trace_id, span.span_id),
        context(span.trace_id, span.parent_id) if span.parent_id else None,
        Resource(span.resource),
        _attributes(span.attributes, span.dropped_attributes),
        [SdkEvent(event.name, event.attributes, event.time) for event in span.events],
        [SdkLink(context(link.trace_id, link.span_id), link.attributes) for link in span.links],
        KINDS[span.kind - 1],
        status=Status(StatusCode(span.status), span.status_message or None),
        start_time=span.start,
        end_time=span.end,
        instrumentation_scope=InstrumentationScope(span.scope, span.scope_version),
    )


def facts_only(span: Span, hasher: Hasher, seal: Seal | None, budgeted: Sequence[str] = ()) -> ReadableSpan:
    """A copy for export, with the span's facts in place of its content."""
    facts = content_facts_of(hasher, span)
    facts = with_subjects(facts, span, budgeted, with_names=seal is None) if budgeted else facts
    return as_readable(without_content(span, facts, seal, hasher))


def redacted(spans: Sequence[ReadableSpan], redactor: Redactor) -> list[ReadableSpan]:
    before = list(map(as_span, spans))
    after = redactor.spans(before)
    return [span if new is old else as_readable(new) for span, old, new in zip(spans, before, after, strict=True)]


def with_resource(span: ReadableSpan, resource: Resource) -> ReadableSpan:
    return _copy(span, resource, live_attributes(span), span.status)


def without_surrogates(span: ReadableSpan) -> ReadableSpan:
    """A copy with each lone surrogate escaped. Protobuf refuses one, and a model can cut an emoji in half."""
    values = {key: printable(value) if type(value) is str else value for key, value in live_attributes(span).items()}
    return _copy(span, span.resource, values, span.status)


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
