"""Phoenix's spans: a download as JSON Lines, its API's answers, or the rows of its client's dataframe."""

from collections.abc import Iterator

from loopwatch_collector.extract.values import dict_of, list_of
from loopwatch_collector.model.span import STATUS_ERROR, Event, Span
from loopwatch_collector.otlp.exports.reader import (
    KIND,
    Object,
    Reader,
    as_text,
    attributes_of,
    flattened,
    span_id,
    structure,
    trace_id,
    under,
    unix_ns,
)

# A dataframe's columns that hold structures. In CSV they are text, as Python prints them.
STRUCTURES = ("llm.input_messages", "llm.output_messages", "llm.tools", "metadata", "gen_ai", "user", "session")
RESOURCE = {"service.name": "phoenix"}  # Phoenix keeps no resource


class Spans(Reader):
    def knows(self, record: Object) -> bool:
        return (
            "span_kind" in record and "start_time" in record and ("context" in record or "context.trace_id" in record)
        )

    def read(self, record: Object) -> Iterator[Span]:
        yield _span(record)


def _span(span: Object) -> Span:
    context = dict_of(structure(span.get("context"))) or under("context.", span)
    columns = {name: structure(v) if name in STRUCTURES else v for name, v in under("attributes.", span).items()}
    fields = dict(flattened(dict_of(structure(span.get("attributes"))) | columns))
    if metadata := under("metadata.", fields):  # Phoenix takes its JSON apart
        fields["metadata"] = metadata
    if span["span_kind"] != "UNKNOWN":
        fields[KIND] = span["span_kind"]
    return Span(
        trace_id(context["trace_id"]),
        span_id(context["span_id"] or None),
        span_id(span.get("parent_id")),
        as_text(span.get("name")),
        unix_ns(span["start_time"]),
        unix_ns(span.get("end_time") or span["start_time"]),
        attributes_of(fields),
        RESOURCE,
        "phoenix",
        status=STATUS_ERROR if span.get("status_code") == "ERROR" else 0,
        status_message=as_text(span.get("status_message")),
        events=tuple(
            Event(as_text(event["name"]), unix_ns(event["timestamp"]), attributes_of(dict_of(event.get("attributes"))))
            for event in list_of(structure(span.get("events")))
        ),
    )
