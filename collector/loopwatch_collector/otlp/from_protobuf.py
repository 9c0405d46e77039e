"""Reads OTLP's protobuf encoding."""

import base64
import math
from collections.abc import Iterable
from typing import Any, TypeVar, cast

from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1 import common_pb2
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.resource.v1 import resource_pb2
from opentelemetry.proto.trace.v1 import trace_pb2
from opentelemetry.proto.trace.v1.trace_pb2 import Span as SpanMessage

from loopwatch_collector.model.span import MAX_TIME, Event, Link, Span
from loopwatch_collector.otlp.batch import (
    BadRecord,
    Batch,
    MalformedRequest,
    check_count,
    check_depth,
    log_span,
    parent_id,
)
from loopwatch_collector.otlp.wire import check_size

M = TypeVar("M", bound=Message)
NO_TRACE, NO_SPAN = bytes(16), bytes(8)


def _request_with_raw_field(message_name: str, field_name: str) -> type[ExportTraceServiceRequest]:
    """The trace request, except that one field of one message stays bytes. On the wire the two are the same."""
    pool = DescriptorPool()
    for module in (common_pb2, resource_pb2, trace_pb2, trace_service_pb2):
        file = FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb)
        for message in (message for message in file.message_type if message.name == message_name):
            field = next(field for field in message.field if field.name == field_name)
            field.type = field.TYPE_BYTES
            field.ClearField("type_name")
        pool.Add(file)
    kind: Any = GetMessageClass(pool.FindMessageTypeByName(ExportTraceServiceRequest.DESCRIPTOR.full_name))
    return cast(type[ExportTraceServiceRequest], kind)


# Measured on the recorded runs: a whole span is read in 15 µs this way, and its attributes alone in 19 µs otherwise.
_WithRawAttributes = _request_with_raw_field("Span", "attributes")
_WithRawSpans = _request_with_raw_field("ScopeSpans", "spans")


class _ParsedAttributes(dict[bytes, tuple[str, Any]]):
    """Each attribute of a request is parsed once. Most recur: tool schemas, and the history in every prompt."""

    def __missing__(self, raw: bytes) -> tuple[str, Any]:
        try:
            pair = KeyValue.FromString(raw)
        except DecodeError:
            raise BadRecord("an attribute is not valid protobuf, or its text is not UTF-8") from None
        value = pair.value
        self[raw] = found = pair.key, value.string_value or _value(value, 0)
        return found


def count_spans(body: bytes) -> int:
    """Without reading them. Only for a body of at most SAFE_TO_PARSE bytes."""
    groups = _parse(_WithRawSpans, body).resource_spans
    return sum(len(scoped.spans) for group in groups for scoped in group.scope_spans)


def read_traces(body: bytes) -> Batch:
    batch, seen, parsed = Batch(), 0, _ParsedAttributes()
    check_size(body, ExportTraceServiceRequest)
    for group in _parse(_WithRawAttributes, body).resource_spans:
        resource = _resource(group.resource.attributes)
        for scoped in group.scope_spans:
            check_count(seen := seen + len(scoped.spans))
            scope, version = scoped.scope.name, scoped.scope.version
            for message in scoped.spans:
                try:
                    batch.spans.append(_span(message, resource, scope, version, parsed))
                except BadRecord as problem:
                    batch.reject(problem, resource)
    return batch


def read_logs(body: bytes) -> Batch:
    batch, seen = Batch(), 0
    check_size(body, ExportLogsServiceRequest)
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
                    batch.reject(problem, resource)
    return batch


def _parse(kind: type[M], body: bytes) -> M:
    try:
        return kind.FromString(body)
    except DecodeError as error:
        raise MalformedRequest(f"not a protobuf {kind.__name__}: {error}") from None


def _resource(pairs: Iterable[KeyValue]) -> dict[str, Any]:
    try:
        return _attributes(pairs, 0)
    except BadRecord as problem:
        raise MalformedRequest(f"in a resource, {problem}") from None


def _span(message: SpanMessage, resource: dict[str, Any], scope: str, version: str, parsed: _ParsedAttributes) -> Span:
    raw_attributes: Any = message.attributes
    attributes = dict(map(parsed.__getitem__, raw_attributes[:]))
    trace_id, span_id, parent = message.trace_id, message.span_id, message.parent_span_id
    if len(trace_id) != 16 or len(span_id) != 8 or trace_id == NO_TRACE or span_id == NO_SPAN:
        raise BadRecord("a trace id must be 16 bytes and a span id 8, and neither all zero")
    status, events, links = message.status, message.events, message.links
    return Span(
        trace_id.hex(),
        span_id.hex(),
        parent.hex() if len(parent) == 8 and parent != NO_SPAN else parent_id(parent.hex()),
        message.name,
        min(message.start_time_unix_nano, MAX_TIME),
        min(message.end_time_unix_nano, MAX_TIME),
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
            return value.string_value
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
            return base64.b64encode(value.bytes_value).decode()
    return None
