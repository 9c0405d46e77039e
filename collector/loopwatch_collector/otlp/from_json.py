"""Reads OTLP's JSON encoding. It is not protobuf's JSON: ids are hex, and one bad span must not cost the rest."""

import json
import math
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from loopwatch_collector.identity.jsontext import printable
from loopwatch_collector.model.span import MAX_TIME, Event, Link, Span
from loopwatch_collector.otlp.batch import (
    MAX_RECORDS,
    MAX_VALUES,
    BadRecord,
    Batch,
    MalformedRequest,
    check_count,
    check_depth,
    checked_id,
    log_span,
    parent_id,
    too_many_values,
)

Object = dict[str, Any]
_ENUMS = {
    **{f"STATUS_CODE_{name}": code for code, name in enumerate(("UNSET", "OK", "ERROR"))},
    **{
        f"SPAN_KIND_{name}": code
        for code, name in enumerate(("UNSPECIFIED", "INTERNAL", "SERVER", "CLIENT", "PRODUCER", "CONSUMER"))
    },
}


def read_traces(body: bytes) -> Batch:
    return traces_in(_load(body))


def read_logs(body: bytes) -> Batch:
    return logs_in(_load(body))


def traces_in(document: Any) -> Batch:
    return _read(document, ("resourceSpans", "scopeSpans", "spans"), _span)


def logs_in(document: Any) -> Batch:
    return _read(document, ("resourceLogs", "scopeLogs", "logRecords"), _log)


def _load(body: bytes) -> Any:
    # Each value takes some eighty bytes once parsed. Commas inside text count too, hence the margin.
    if body.count(b"{") + body.count(b"[") > MAX_VALUES or body.count(b",") > 2 * MAX_VALUES:
        raise too_many_values()
    try:
        return json.loads(body)
    except RecursionError:
        raise MalformedRequest("the JSON is nested too deeply") from None
    except ValueError as error:
        raise MalformedRequest(f"not JSON: {error}") from None


def _read(document: Any, path: tuple[str, str, str], read: Callable[[Object, Object, Object], Span | None]) -> Batch:
    batch = Batch()
    try:
        records = list(islice(_records(_object(document, "the request"), *path), MAX_RECORDS + 1))
    except BadRecord as problem:
        raise MalformedRequest(str(problem)) from None
    check_count(len(records))
    for record, resource, scope in records:
        try:
            if span := read(_object(record, f"each of {path[2]}"), resource, scope):
                batch.spans.append(span)
        except BadRecord as problem:
            batch.reject(problem, resource)
    return batch


def _records(request: Object, groups: str, scopes: str, records: str) -> Iterator[tuple[Any, Object, Object]]:
    for group in _objects(request, groups):
        resource = _attributes(_object(group.get("resource"), "resource"))
        for scoped in _objects(group, scopes):
            scope = _object(scoped.get("scope"), "scope")
            yield from ((record, resource, scope) for record in _list(scoped, records))


def _span(span: Object, resource: Object, scope: Object) -> Span:
    status = _object(span.get("status"), "status")
    return Span(
        checked_id(_id(span, "traceId"), 32, "traceId"),
        checked_id(_id(span, "spanId"), 16, "spanId"),
        parent_id(_id(span, "parentSpanId")),
        _text(span, "name"),
        _count(span, "startTimeUnixNano"),
        _count(span, "endTimeUnixNano"),
        _attributes(span),
        resource,
        _text(scope, "name"),
        _text(scope, "version"),
        _count(span, "kind"),
        _count(status, "code"),
        _text(status, "message"),
        tuple(Event(_text(e, "name"), _count(e, "timeUnixNano"), _attributes(e)) for e in _objects(span, "events")),
        tuple(Link(_id(k, "traceId"), _id(k, "spanId"), _attributes(k)) for k in _objects(span, "links")),
        _count(span, "droppedAttributesCount"),
    )


def _log(log: Object, resource: Object, scope: Object) -> Span | None:
    time = _count(log, "timeUnixNano") or _count(log, "observedTimeUnixNano")
    ids = _id(log, "traceId"), _id(log, "spanId")
    return log_span(*ids, _text(log, "eventName"), time, _value(log.get("body"), 0), _attributes(log), resource)


def _object(value: Any, name: str) -> Object:
    if value is not None and not isinstance(value, dict):
        raise BadRecord(f"{name} must be a JSON object")
    return value or {}


def _list(owner: Object, name: str) -> list[Any]:
    value = owner.get(name)
    if value is not None and not isinstance(value, list):
        raise BadRecord(f"{name} must be a JSON array")
    return value or []


def _objects(owner: Object, name: str) -> list[Object]:
    return [item if type(item) is dict else _object(item, f"each of {name}") for item in _list(owner, name)]


def _text(owner: Object, name: str) -> str:
    value = owner.get(name)
    if value is not None and not isinstance(value, str):
        raise BadRecord(f"{name} must be text")
    return printable(value or "")


def _id(owner: Object, name: str) -> str:
    return _text(owner, name).lower()


def _integer(owner: Object, name: str) -> int:
    value: Any = owner.get(name) or 0
    try:
        return int(_ENUMS.get(value, value))
    except (TypeError, ValueError, OverflowError):
        raise BadRecord(f"{name} must be an integer") from None


def _count(owner: Object, name: str) -> int:
    return max(0, min(_integer(owner, name), MAX_TIME))


def _attributes(owner: Object, name: str = "attributes", depth: int = 0) -> Object:
    return {_text(pair, "key"): _value(pair.get("value"), depth) for pair in _objects(owner, name)}


def _value(given: Any, depth: int) -> Any:
    value = _object(given, "an attribute's value")
    if "stringValue" in value:
        return _text(value, "stringValue")
    if "intValue" in value:
        number = _integer(value, "intValue")
        return number if -MAX_TIME - 1 <= number <= MAX_TIME else str(number)
    if "boolValue" in value:
        return value["boolValue"] is True
    if "doubleValue" in value:
        try:
            real = float(value["doubleValue"] or 0)
        except (TypeError, ValueError, OverflowError):
            raise BadRecord("doubleValue must be a number") from None
        return real if math.isfinite(real) else str(real)
    if "arrayValue" in value:
        check_depth(depth + 1)
        return [_value(item, depth + 1) for item in _list(_object(value["arrayValue"], "arrayValue"), "values")]
    if "kvlistValue" in value:
        check_depth(depth + 1)
        return _attributes(_object(value["kvlistValue"], "kvlistValue"), "values", depth + 1)
    return _text(value, "bytesValue") if "bytesValue" in value else None
