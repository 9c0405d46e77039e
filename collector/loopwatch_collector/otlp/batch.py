"""What one OTLP request holds, and the limits on it."""

import re
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import Any

from loopwatch_collector.extract.dialects import LOG_CONVERTERS, LOG_READERS
from loopwatch_collector.identity.jsontext import canonical_json
from loopwatch_collector.model.span import MAX_TIME, Span

MAX_REQUEST_BYTES = 64 * 2**20  # bytes, before and after decompression; the most that the Python exporter sends
MAX_VALUE_DEPTH = 30  # protobuf's own limit comes to about this
MAX_RECORDS = 100_000  # in one request; exporters send 512, the Collector 8,192
MAX_VALUES = 4_000_000  # in one request; 64 MiB of real spans have half as many

_HEX = re.compile(r"[0-9a-f]*")


class MalformedRequest(ValueError):
    """Nothing in the request can be used."""


class RequestTooLarge(MalformedRequest):
    """The request is past one of the limits above."""


class BadRecord(ValueError):
    """One span or log record can't be used."""


@dataclass
class Batch:
    """The spans or log records of one request, and those that were rejected."""

    spans: list[Span] = field(default_factory=list)
    first_problem: str = ""
    rejected_resources: list[dict[str, Any]] = field(default_factory=list)  # of each record that was rejected

    @property
    def rejected(self) -> int:
        return len(self.rejected_resources)

    def reject(self, problem: Exception, resource: dict[str, Any]) -> None:
        self.rejected_resources.append(resource)
        self.first_problem = self.first_problem or str(problem)[:200]


def check_count(records: int) -> None:
    if records > MAX_RECORDS:
        raise RequestTooLarge(f"a request may hold at most {MAX_RECORDS:,} spans or log records")


def too_many_values() -> RequestTooLarge:
    return RequestTooLarge(f"a request may hold at most {MAX_VALUES:,} values")


def checked_id(text: str, digits: int, name: str) -> str:
    if len(text) != digits or not _HEX.fullmatch(text) or not text.strip("0"):
        raise BadRecord(f"{name} must be {digits} hex digits, and not all zero")
    return text


def parent_id(text: str) -> str:
    return checked_id(text, 16, "parentSpanId") if text.strip("0") else ""


def check_depth(depth: int) -> None:
    if depth > MAX_VALUE_DEPTH:
        raise BadRecord(f"an attribute is nested deeper than {MAX_VALUE_DEPTH} levels")


def log_span(
    trace_id: str, span_id: str, name: str, time: int, body: Any, attributes: dict[str, Any], resource: dict[str, Any]
) -> Span | None:
    """None for a record that tells nothing of a call. An application's other logs are not stored."""
    name = name or str(attributes.get("event.name", ""))
    has_ids, time = bool(trace_id.strip("0") and span_id.strip("0")), min(time, MAX_TIME)
    if name.startswith(tuple(LOG_READERS)):
        if not has_ids:
            return None
        identity = blake2b(canonical_json([span_id, name, time, body, attributes]), digest_size=8).hexdigest()
        trace_id, span_id = checked_id(trace_id, 32, "traceId"), checked_id(span_id, 16, "spanId")
        return Span(trace_id, identity, span_id, name, time, time, attributes, resource, is_log=True, body=body)
    trace_id, span_id = (trace_id, span_id) if has_ids else ("", "")
    log = Span(trace_id, "", span_id, name, time, time, attributes, resource, is_log=True, body=body)
    for convert in LOG_CONVERTERS:
        if span := convert(log):
            checked_id(span.trace_id, 32, "traceId")
            checked_id(span.parent_id, 16, "spanId")
            return span
    return None
