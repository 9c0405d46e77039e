"""Reads OTLP's protobuf encoding."""

import base64
import math
from collections.abc import Iterable
from typing import Any, TypeVar

from google.protobuf.message import DecodeError, Message
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.trace.v1.trace_pb2 import Span as SpanMessage

from loopwatch_collector.otlp.batch import (
    LARGEST_ATTRIBUTE,
    LATEST_TIME,
    BadRecord,
    Batch,
    MalformedRequest,
    check_count,
    check_depth,
    checked_id,
    checked_text,
    log_span,
    parent_id,
)
from loopwatch_collector.otlp.wire import check_size
from loopwatch_collector.span import Event, Link, Span

M = TypeVar("M", bound=Message)
SAFE_TO_PARSE = 2 * 2**20  # bytes; counting first would slow the usual request


def read_traces(body: bytes) -> Batch:
    batch, seen = Batch(), 0
    for group in _parse(ExportTraceServiceRequest, body).resource_spans:
        resource = _resource(group.resource.attributes)
        for scoped in group.scope_spans:
            check_count(seen := seen + len(scoped.spans))
            scope, version = scoped.scope.name, scoped.scope.version
            for message in scoped.spans:
                try:
                    batch.spans.append(_span(message, resource, scope, version, len(body) > LARGEST_ATTRIBUTE))
                except BadRecord as problem:
                    batch.reject(problem)
    return batch


def read_logs(body: bytes) -> Batch:
    batch, seen = Batch(), 0
    for group in _parse(ExportLogsServiceRequest, body).resource_logs:
        resource = _resource(group.resource.attributes)
        for scoped in group.scope_logs:
            check_count(seen := seen + len(scoped.log_records))
            for log in scoped.log_records:
                try:
                    time = log.time_unix_nano or log.observed_time_unix_nano
                    content = _value(log.body, 0), _attributes(log.attributes, 0)
                    if span := log_span(
                        log.trace_id.hex(), log.span_id.hex(), log.event_name, time, *content, resource
                    ):
                        batch.spans.append(span)
                except BadRecord as problem:
                    batch.reject(problem)
    return batch


def _parse(kind: type[M], body: bytes) -> M:
    if len(body) > SAFE_TO_PARSE:
        check_size(body, kind)
    try:
        return kind.FromString(body)
    except DecodeError as error:
        raise MalformedRequest(f"not a protobuf {kind.__name__}: {error}") from None


def _resource(pairs: Iterable[KeyValue]) -> dict[str, Any]:
    try:
        return _attributes(pairs, 0)
    except BadRecord as problem:
        raise MalformedRequest(f"in a resource, {problem}") from None


def _span(message: SpanMessage, resource: dict[str, Any], scope: str, version: str, may_be_long: bool) -> Span:
    if may_be_long:
        attributes = _attributes(message.attributes, 0)
    else:  # the hottest line of the server; most values are text
        attributes = {pair.key: pair.value.string_value or _value(pair.value, 0) for pair in message.attributes}
    status, events, links = message.status, message.events, message.links
    return Span(
        checked_id(message.trace_id.hex(), 32, "traceId"),
        checked_id(message.span_id.hex(), 16, "spanId"),
        parent_id(message.parent_span_id.hex()),
        message.name,
        min(message.start_time_unix_nano, LATEST_TIME),
        min(message.end_time_unix_nano, LATEST_TIME),
        attributes,
        resource,
        scope,
        version,
        message.kind,
        status.code,
        status.message,
        tuple(Event(e.name, e.time_unix_nano, _attributes(e.attributes, 0)) for e in events) if events else (),
        tuple(Link(k.trace_id.hex(), k.span_id.hex(), _attributes(k.attributes, 0)) for k in links) if links else (),
        message.dropped_attributes_count,
    )


def _attributes(pairs: Iterable[KeyValue], depth: int) -> dict[str, Any]:
    return {pair.key: _value(pair.value, depth) for pair in pairs}


def _value(value: AnyValue, depth: int) -> Any:
    match value.WhichOneof("value"):
        case "int_value":
            return value.int_value
        case "string_value":
            return checked_text(value.string_value)
        case "bool_value":
            return value.bool_value
        case "double_value":
            return value.double_value if math.isfinite(value.double_value) else str(value.double_value)
        case "array_value":
            check_depth(depth + 1)
            return [_value(item, depth + 1) for item in value.array_value.values]
        case "kvlist_value":
            check_depth(depth + 1)
            return _attributes(value.kvlist_value.values, depth + 1)
        case "bytes_value":
            return checked_text(base64.b64encode(value.bytes_value).decode())
    return None
