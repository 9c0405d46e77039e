"""What `loopwatch import` sends: a JSON list of spans in their stored form, which is quicker to read than OTLP."""

from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import msgspec
from msgspec.structs import force_setattr

from loopwatch_collector.model.span import MAX_TIME, Span
from loopwatch_collector.otlp.batch import BadRecord, Batch, MalformedRequest, check_count, check_depth, checked_id

IMPORT_PATH = "/api/import/spans"
MAX_TRACES_AT_ONCE = 1000  # to judge in one request

_decode = msgspec.json.Decoder(list[Span]).decode


def read(body: bytes) -> Batch:
    """The command has read each span already, so one that can't be used spoils the request."""
    try:
        spans = _decode(body)
        check_count(len(spans))
        for span in spans:
            _check(span)
    except (msgspec.DecodeError, UnicodeError, RecursionError, BadRecord) as problem:
        raise MalformedRequest(f"not a list of spans: {problem}") from None
    for before, span in pairwise(spans):
        if span.resource == before.resource:  # a resource that spans share is masked and read only once
            force_setattr(span, "resource", before.resource)
    return Batch(spans)


def _check(span: Span) -> None:
    checked_id(span.trace_id, 32, "trace_id")
    checked_id(span.span_id, 16, "span_id")
    if span.parent_id:
        checked_id(span.parent_id, 16, "parent_id")
    if not all(0 <= time <= MAX_TIME for time in (span.start, span.end, *(event.time for event in span.events))):
        raise BadRecord("a time must be in Unix nanoseconds")
    _check_nesting([span.body], 0)
    of_parts = [event.attributes for event in span.events] + [link.attributes for link in span.links]
    for attributes in (span.attributes, span.resource, *of_parts):
        _check_nesting(attributes.values(), 0)


def _check_nesting(values: Iterable[Any], depth: int) -> None:
    for value in values:
        if type(value) in (dict, list) and value:
            check_depth(depth + 1)
            _check_nesting(value.values() if isinstance(value, dict) else value, depth + 1)
