"""Writes spans and their log records as one OTLP/JSON document."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from loopwatch_collector.identity.jsontext import canonical_json
from loopwatch_collector.model.span import Span

Object = dict[str, Any]


def write_document(spans: Iterable[Span]) -> Object:
    groups: dict[tuple[bool, bytes, str, str], list[Span]] = defaultdict(list)
    for span in spans:
        groups[span.is_log, canonical_json(span.resource), span.scope, span.scope_version].append(span)
    document: Object = {"resourceSpans": []}
    for (is_log, _, scope, version), members in groups.items():
        resource = {"attributes": _pairs(members[0].resource)}
        if is_log:
            scoped: Object = {"logRecords": [_log(member) for member in members]}
            document.setdefault("resourceLogs", []).append({"resource": resource, "scopeLogs": [scoped]})
        else:
            scoped = {"scope": {"name": scope, "version": version}, "spans": [_span(member) for member in members]}
            document["resourceSpans"].append({"resource": resource, "scopeSpans": [scoped]})
    return document


def stream_document(spans: Iterable[list[Span]], logs: Iterable[list[Span]]) -> Iterator[bytes]:
    """The text of one document, from portions of spans and of log records. It holds one portion at a time."""
    yield b'{"resourceSpans": ['
    yield from _groups(spans, "resourceSpans", before_first=b"")
    yield from _groups(logs, "resourceLogs", before_first=b'], "resourceLogs": [')
    yield b"]}"


def _groups(portions: Iterable[list[Span]], key: str, before_first: bytes) -> Iterator[bytes]:
    before = before_first
    for portion in filter(None, portions):
        yield before + ", ".join(map(json.dumps, write_document(portion)[key])).encode()
        before = b", "


def _span(span: Span) -> Object:
    return {
        "traceId": span.trace_id,
        "spanId": span.span_id,
        "parentSpanId": span.parent_id,
        "name": span.name,
        "kind": span.kind,
        "startTimeUnixNano": str(span.start),
        "endTimeUnixNano": str(span.end),
        "attributes": _pairs(span.attributes),
        "droppedAttributesCount": span.dropped_attributes,
        "events": [
            {"name": e.name, "timeUnixNano": str(e.time), "attributes": _pairs(e.attributes)} for e in span.events
        ],
        "links": [{"traceId": k.trace_id, "spanId": k.span_id, "attributes": _pairs(k.attributes)} for k in span.links],
        "status": {"code": span.status, "message": span.status_message},
    }


def _log(log: Span) -> Object:
    return {
        "traceId": log.trace_id,
        "spanId": log.parent_id,
        "eventName": log.name,
        "timeUnixNano": str(log.start),
        "body": _value(log.body),
        "attributes": _pairs(log.attributes),
    }


def _pairs(attributes: Object) -> list[Object]:
    return [{"key": key, "value": _value(value)} for key, value in attributes.items()]


def _value(value: Any) -> Object:
    match value:
        case bool():
            return {"boolValue": value}
        case int():
            return {"intValue": str(value)}
        case float():
            return {"doubleValue": value}
        case str():
            return {"stringValue": value}
        case dict():
            return {"kvlistValue": {"values": _pairs(value)}}
        case list() | tuple():
            return {"arrayValue": {"values": [_value(item) for item in value]}}
    return {}
