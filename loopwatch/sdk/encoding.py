"""Turns spans into OTLP protobuf, copying a long prompt as few times as possible."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache

from msgspec import Struct
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.trace.v1.trace_pb2 import ResourceSpans, ScopeSpans
from opentelemetry.proto.trace.v1.trace_pb2 import Span as SpanMessage
from opentelemetry.sdk.trace import ReadableSpan

from loopwatch.sdk import private
from loopwatch_collector.model.facts import Dropped

OBJECT_OVERHEAD = 120  # bytes that Python takes to hold one encoded span
MIN_APPENDED_LENGTH = 8000  # characters
LENGTH_DELIMITED = 2  # protobuf's wire type for a nested message or a text


class Origin(Struct, frozen=True, gc=False):
    """The fields that the spans of one tracer share, each encoded as a message with no other field."""

    resource: bytes  # a ResourceSpans
    scope: bytes  # a ScopeSpans


class EncodedSpan(Struct, frozen=True, gc=False):
    """One span as OTLP protobuf."""

    origin: Origin
    body: bytes
    has_content: bool
    notice: Dropped | None = None  # set on a span that only reports these losses

    @property
    def size(self) -> int:
        return len(self.body) + OBJECT_OVERHEAD


def encode(spans: Sequence[ReadableSpan], has_content: bool) -> list[EncodedSpan]:
    """Raises ValueError on a lone surrogate."""
    by_tracer: dict[object, list[ReadableSpan]] = defaultdict(list)
    for span in spans:
        by_tracer[id(span.resource), span.instrumentation_scope].append(span)
    encoded = {}
    for siblings in by_tracer.values():
        # Attributes are added last. The SDK's encoder would copy each text once for every message around it.
        [by_resource] = encode_spans(list(map(private.without_attributes, siblings))).resource_spans
        [by_scope] = by_resource.scope_spans
        resource, scope = ResourceSpans(resource=by_resource.resource), ScopeSpans(scope=by_scope.scope)
        origin = _shared_origin(resource.SerializeToString(), scope.SerializeToString())
        for span, message in zip(siblings, by_scope.spans, strict=True):
            encoded[id(span)] = EncodedSpan(origin, _with_attributes(message, span), has_content)
    return [encoded[id(span)] for span in spans]


def _with_attributes(message: SpanMessage, span: ReadableSpan) -> bytes:
    """The encoded message. Very long texts are appended to it as further fields, which saves copying them twice."""
    long_texts: list[bytes] = []
    message.dropped_attributes_count = span.dropped_attributes
    add_attribute = message.attributes.add
    for key, value in private.live_attributes(span).items():
        if type(value) is not str or not key.isascii():
            message.attributes.extend(private.encode_attribute(key, value))
        elif len(value) < MIN_APPENDED_LENGTH:
            add_attribute(key=key).value.string_value = value
        else:
            text = _nested(KeyValue.VALUE_FIELD_NUMBER, _nested(AnyValue.STRING_VALUE_FIELD_NUMBER, [value.encode()]))
            long_texts += _nested(SpanMessage.ATTRIBUTES_FIELD_NUMBER, [KeyValue(key=key).SerializeToString(), *text])
    return b"".join([message.SerializeToString(), *long_texts])


@lru_cache(maxsize=256)
def _shared_origin(resource: bytes, scope: bytes) -> Origin:
    """One copy serves all the spans that wait."""
    return Origin(resource, scope)


def request_of(spans: Iterable[EncodedSpan]) -> bytes:
    """An `ExportTraceServiceRequest`. The library would have to parse each span again to nest it."""
    by_origin: dict[Origin, list[bytes]] = defaultdict(list)
    for span in spans:
        by_origin[span.origin] += _nested(ScopeSpans.SPANS_FIELD_NUMBER, [span.body])
    request: list[bytes] = []
    for origin, parts in by_origin.items():
        scope_spans = _nested(ResourceSpans.SCOPE_SPANS_FIELD_NUMBER, [origin.scope, *parts])
        request += _nested(ExportTraceServiceRequest.RESOURCE_SPANS_FIELD_NUMBER, [origin.resource, *scope_spans])
    return b"".join(request)


def _nested(field_number: int, parts: list[bytes]) -> list[bytes]:
    """The parts of a message, after the tag and the varint length that make it a field of another."""
    header, length = bytearray([field_number << 3 | LENGTH_DELIMITED]), sum(map(len, parts))
    while length >= 0x80:
        header.append(length & 0x7F | 0x80)
        length >>= 7
    return [bytes([*header, length]), *parts]
