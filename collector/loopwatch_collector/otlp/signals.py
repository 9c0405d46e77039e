"""Tells which signal a body holds. OTLP has unknown fields ignored, so spans that are posted to /v1/logs may well read
as a request with nothing in it."""

from contextlib import suppress
from typing import TypeVar

from google.protobuf.message import DecodeError, Message
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from loopwatch_collector.otlp.batch import RequestTooLarge
from loopwatch_collector.otlp.wire import check_size

M = TypeVar("M", bound=Message)
JSON_KEYS = {"traces": b'"resourceSpans"', "logs": b'"resourceLogs"', "metrics": b'"resourceMetrics"'}


def holds_another_signal(expected: str, body: bytes, is_json: bool) -> bool:
    if is_json:
        return JSON_KEYS[expected] not in body and any(key in body for key in JSON_KEYS.values())
    own, other = (_holds_spans, _holds_logs) if expected == "traces" else (_holds_logs, _holds_spans)
    return not own(body) and (other(body) or _holds_metrics(body))


def signal_of(protobuf: bytes) -> str | None:
    tests = {"traces": _holds_spans, "metrics": _holds_metrics, "logs": _holds_logs}
    return next((signal for signal, holds in tests.items() if holds(protobuf)), None)


def _holds_spans(body: bytes) -> bool:
    groups = _read_as(ExportTraceServiceRequest, body).resource_spans
    return any(len(span.span_id) == 8 for group in groups for scope in group.scope_spans for span in scope.spans)


def _holds_logs(body: bytes) -> bool:
    groups = _read_as(ExportLogsServiceRequest, body).resource_logs
    logs = (log for group in groups for scope in group.scope_logs for log in scope.log_records)
    return any(log.time_unix_nano or log.observed_time_unix_nano for log in logs)


def _holds_metrics(body: bytes) -> bool:
    groups = _read_as(ExportMetricsServiceRequest, body).resource_metrics
    metrics = (metric for group in groups for scope in group.scope_metrics for metric in scope.metrics)
    return any(metric.name and metric.WhichOneof("data") for metric in metrics)


def _read_as(kind: type[M], body: bytes) -> M:
    with suppress(DecodeError, RequestTooLarge):
        check_size(body, kind)
        return kind.FromString(body)
    return kind()
