"""One looping run, as each tool saves it."""

import gzip
import json

import pytest
from google.protobuf.json_format import MessageToJson
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.sdk.trace import TracerProvider, export
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import StatusCode, set_span_in_context

from loopwatch_collector.otlp import files
from loopwatch_collector.otlp.files import BadFile, read_file
from loopwatch_collector.otlp.from_protobuf import read_traces
from loopwatch_collector.otlp.to_json import write_document
from tests.support.story import Story, report


def traced():
    provider, exporter = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
    provider.add_span_processor(export.SimpleSpanProcessor(exporter))
    *steps, last = Story().call(error="Error: no such café", times=3).finish().spans
    root = provider.get_tracer("app").start_span("run", attributes=last.attributes, start_time=last.start)
    for step in steps:
        context = set_span_in_context(root)
        span = provider.get_tracer("app").start_span(
            step.name, context, attributes=step.attributes, start_time=step.start
        )
        if step.status:
            span.set_status(StatusCode.ERROR, step.status_message)
            span.add_event("exception", {"exception.message": step.status_message}, step.end)
        span.end(step.end)
    root.end(last.end)
    return exporter.get_finished_spans()


SDK_SPANS = traced()
REQUEST = encode_spans(SDK_SPANS)
SPANS = read_traces(REQUEST.SerializeToString()).spans
TEXT = json.dumps(write_document(SPANS))
METRICS = ExportMetricsServiceRequest(
    resource_metrics=[{"scope_metrics": [{"metrics": [{"name": "up", "gauge": {}}]}]}]
)
LOGS = ExportLogsServiceRequest(resource_logs=[{"scope_logs": [{"log_records": [{"time_unix_nano": 1}]}]}])


def framed(*messages):
    return b"".join(message.ByteSize().to_bytes(4) + message.SerializeToString() for message in messages)


def jaeger():
    def tags(values):
        return [{"key": key, "value": value} for key, value in values.items()]

    spans = [
        {
            "traceID": span.trace_id.lstrip("0"),
            "spanID": span.span_id,
            "operationName": span.name,
            "references": [{"traceID": span.trace_id.lstrip("0"), "spanID": span.parent_id}] * bool(span.parent_id),
            "startTime": span.start // 1000,
            "duration": (span.end - span.start) // 1000,
            "tags": tags(span.attributes | {"error": bool(span.status)}),
            "logs": [
                {"timestamp": e.time // 1000, "fields": tags({"event": e.name} | e.attributes)} for e in span.events
            ],
            "processID": "p1",
        }
        for span in SPANS
    ]
    process = {"serviceName": SPANS[0].resource["service.name"], "tags": tags(SPANS[0].resource)}
    return {"spans": spans, "processes": {"p1": process, "p2": {"serviceName": "idle", "tags": None}}}


PRINTED = [span.to_json() for span in SDK_SPANS]
SAVED_BY = {
    "the console exporter": "\n".join(PRINTED),
    "the console exporter, among a program's output": "Starting {\n" + "\n42\nAnswer: ".join(PRINTED) + "\nBye",
    "the console exporter on Windows": "\n".join(PRINTED).replace("\n", "\r\n").encode("utf-16"),
    "the console exporter, a line each": "\n".join(span.to_json(None) for span in SDK_SPANS),
    "the Collector as JSON": f"{MessageToJson(METRICS, indent=None)}\n{TEXT}\n",
    "the Collector as protobuf": framed(METRICS, encode_spans(SDK_SPANS[:3]), LOGS, encode_spans(SDK_SPANS[3:])),
    "protobuf's own JSON": MessageToJson(REQUEST),
    "protobuf's own JSON, with its field names": MessageToJson(REQUEST, preserving_proto_field_name=True),
    "Tempo": TEXT.replace("resourceSpans", "batches").replace("scopeSpans", "instrumentationLibrarySpans"),
    "Tempo's newer API": f'{{"trace": {MessageToJson(REQUEST)}}}',
    "Jaeger": json.dumps({"data": [jaeger()], "errors": None}),
    "Jaeger, one trace": json.dumps(jaeger()),
}


@pytest.mark.parametrize("pack", [bytes, gzip.compress], ids=["plain", "gzip"])
@pytest.mark.parametrize("tool", SAVED_BY)
def test_it_gives_the_same_report(tmp_path, tool, pack):
    saved = SAVED_BY[tool]
    (tmp_path / "saved").write_bytes(pack(saved if isinstance(saved, bytes) else saved.encode()))
    found = report(read_file(tmp_path / "saved")).as_json()
    assert found == report(SPANS).as_json()
    assert [(alert["cause"], alert["count"]) for alert in found["alerts"]] == [("repeated_error", 3)]


def test_a_printed_log_record_belongs_to_its_span(tmp_path):
    log = {"body": {"content": "Hello"}, "severity_number": None, "attributes": None, "timestamp": None}
    log |= {"observed_timestamp": "2026-12-01T12:00:00.000001Z", "resource": {"attributes": {}}}
    log |= {
        "trace_id": f"0x{SPANS[0].trace_id}",
        "span_id": f"0x{SPANS[0].span_id}",
        "event_name": "gen_ai.user.message",
    }
    (tmp_path / "saved").write_text(f"{PRINTED[0]}\nHi\n{json.dumps(log, indent=4)}")
    span, record = read_file(tmp_path / "saved")
    assert (record.parent_id, record.body, record.start % 10**9) == (span.span_id, {"content": "Hello"}, 1000)


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        (PRINTED[0][:-20].encode(), "not JSON"),
        (SAVED_BY["Jaeger"].replace("processID", "process").encode(), "processID"),
        (gzip.compress(b'{"resourceSpans": [' + b" " * 100_001), "also once unpacked"),
    ],
    ids=["cut short", "incomplete", "too large"],
)
def test_a_damaged_file_is_refused_with_the_cause(tmp_path, monkeypatch, saved, cause):
    monkeypatch.setattr(files, "MAX_RECORD_BYTES", 100_000)
    (tmp_path / "saved").write_bytes(saved)
    with pytest.raises(BadFile, match=cause):
        list(read_file(tmp_path / "saved"))
