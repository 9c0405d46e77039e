"""Turns the JSON that other tools save into OTLP/JSON: Tempo's and Jaeger's downloads, protobuf's own JSON, and what
the Python SDK's console exporters print."""

import base64
import re
from typing import Any

from loopwatch_collector.model.span import STATUS_ERROR, Event, Link, Span
from loopwatch_collector.otlp.exports.reader import unix_ns
from loopwatch_collector.otlp.to_json import write_document

Object = dict[str, Any]
SIGNALS = {"resourceSpans", "resourceLogs", "resourceMetrics"}
OLD_NAMES = {"batches": "resourceSpans", "instrumentationLibrarySpans": "scopeSpans", "instrumentationLibrary": "scope"}
KINDS = ("unspecified", "internal", "server", "client", "producer", "consumer")
STATUSES = {"OK": 1, "ERROR": STATUS_ERROR}
_BASE64_ID = re.compile(r"[\w+/-]{22}==|[\w+/-]{11}=")


def as_otlp(document: Object) -> Object | None:
    """None for a document of any other form."""
    match document:
        case {"context": _, "start_time": _}:
            return write_document([_printed_span(document)])
        case {"body": _, "observed_timestamp": _}:
            return write_document([_printed_log(document)])
        case {"spans": _, "processes": _}:
            return write_document(_jaeger_spans(document))
        case {"trace": dict(inner)} | {"result": dict(inner)}:  # the newer APIs of Tempo and of Jaeger
            return as_otlp(inner)
        case {"span_id": _, "start_time_unix_nano": _}:  # Phoenix's API lists spans with nothing around them
            return as_otlp({"resourceSpans": [{"scopeSpans": [{"spans": [document]}]}]})
    if document and SIGNALS.isdisjoint(map(_field_name, document)):
        return None
    respelled: Object = _respelled(document)
    return respelled


def _field_name(name: str) -> str:
    name = re.sub(r"_([a-z])", lambda letter: letter[1].upper(), name) if "_" in name else name
    return OLD_NAMES.get(name, name)


def _respelled(value: Any) -> Any:
    """With today's field names, and ids in hex."""
    if isinstance(value, list):
        return [_respelled(item) for item in value]
    if not isinstance(value, dict):
        return value
    fields = {}
    for given, item in value.items():
        if item is None:  # Phoenix writes every field, also those of a value's other types
            continue
        name = _field_name(given)
        if name.endswith("Id") and isinstance(item, str) and _BASE64_ID.fullmatch(item):
            item = base64.urlsafe_b64decode(item).hex()
        elif name in ("traceId", "spanId", "parentSpanId") and isinstance(item, str) and len(item) in (15, 30, 31):
            item = item.zfill(16 if len(item) < 16 else 32)  # Tempo leaves out leading zeros
        # Attributes are most of a file, and mostly spelled right.
        fields[name] = (
            item if name == "attributes" and "stringValue" in str(item[:1] if item else "") else _respelled(item)
        )
    return fields


def _jaeger_spans(trace: Object) -> list[Span]:
    def tags_of(tags: list[Object] | None) -> Object:
        return {tag["key"]: tag["value"] for tag in tags or ()}

    resources = {
        key: tags_of(p.get("tags")) | {"service.name": p["serviceName"]} for key, p in trace["processes"].items()
    }
    spans = []
    for span in trace["spans"]:
        tags, start = tags_of(span.get("tags")), span["startTime"] * 1000
        parents = (ref for ref in span.get("references") or () if ref["traceID"] == span["traceID"])
        logs = [(log["timestamp"] * 1000, tags_of(log["fields"])) for log in span.get("logs") or ()]
        spans.append(
            Span(
                trace_id=span["traceID"].zfill(32),
                span_id=span["spanID"].zfill(16),
                parent_id=next((ref["spanID"].zfill(16) for ref in parents), ""),
                name=span["operationName"],
                start=start,
                end=start + span["duration"] * 1000,
                attributes=tags,
                resource=resources[span["processID"]],
                scope=tags.get("otel.scope.name") or tags.get("otel.library.name", ""),
                kind=KINDS.index(tags.get("span.kind", "internal")),
                status=STATUS_ERROR if tags.get("error") is True else STATUSES.get(tags.get("otel.status_code", ""), 0),
                status_message=tags.get("otel.status_description", ""),
                events=tuple(Event(fields.pop("event", ""), time, fields) for time, fields in logs),
            )
        )
    return spans


def _printed_span(span: Object) -> Span:
    events = span["events"]
    return Span(
        trace_id=_hex(span["context"]["trace_id"]),
        span_id=_hex(span["context"]["span_id"]),
        parent_id=_hex(span["parent_id"]),
        name=span["name"],
        start=unix_ns(span["start_time"]),
        end=unix_ns(span["end_time"]),
        attributes=span["attributes"] or {},
        resource=span["resource"]["attributes"],
        kind=KINDS.index(span["kind"].removeprefix("SpanKind.").lower()),
        status=STATUSES.get(span["status"]["status_code"], 0),
        status_message=span["status"].get("description", ""),
        events=tuple(Event(event["name"], unix_ns(event["timestamp"]), event["attributes"] or {}) for event in events),
        links=tuple(Link(_hex(k["context"]["trace_id"]), _hex(k["context"]["span_id"]), {}) for k in span["links"]),
    )


def _printed_log(log: Object) -> Span:
    return Span(
        trace_id=_hex(log["trace_id"]),
        span_id="",
        parent_id=_hex(log["span_id"]),
        name=log.get("event_name", ""),
        start=unix_ns(log["timestamp"] or log["observed_timestamp"]),
        attributes=log["attributes"] or {},
        resource=log["resource"]["attributes"],
        is_log=True,
        body=log["body"],
    )


def _hex(printed: str | None) -> str:
    return (printed or "").removeprefix("0x")
