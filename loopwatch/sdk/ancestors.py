"""Reads the attributes of a call's open parent spans.

Parents are exported last, so the server would learn their attributes too late. This uses the spans that `open_calls`
tracks anyway, so it costs nothing when a span starts, and it sees attributes that were set later.
"""

from collections.abc import Iterator
from typing import Any

import msgspec
from opentelemetry.sdk.trace import ReadableSpan

from loopwatch.sdk import open_calls, private
from loopwatch.sdk.withheld_content import is_content_hidden, is_traced_by_loopwatch
from loopwatch_collector.extract.dialects import recognise
from loopwatch_collector.extract.dialects.common import FACTS, MAX_LABEL_LENGTH
from loopwatch_collector.extract.subjects import subject_in

MAX_DEPTH = 64  # spans
MAX_INHERITED = 256  # attributes, of all ancestors together
# Text of the conversation, of which a span can have thousands of attributes.
NOT_INHERITED = ("llm.", "input.", "output.", "gen_ai.prompt", "gen_ai.completion", "loopwatch.")


def value_of(attribute: str, span: Any = None) -> str:
    """The value on the span, or else on its nearest open ancestor, or else on the resource. Empty where none has it.

    `attribute` is as `spend_by` gives it, and the value is spelled as the server does. The span is by default the
    current one, also where that is hidden from the application.
    """
    if span is None:
        span = private.span_in(None)
        # LangChain's instrumentor makes no span current.
        running = open_calls.followed(private.langchain_running_span_id())
        current = open_calls.followed(span.get_span_context().span_id)
        if running and not (current and current.began > running.began):
            span = running.span() or span
    spans = [span] if hasattr(span, "attributes") else []
    spans += _span_and_ancestors(span.get_span_context().span_id)
    places = [*map(private.live_attributes, spans), *(nearest.resource.attributes for nearest in spans[:1])]
    return next(filter(None, (subject_in(attributes, attribute) for attributes in places)), "")


def inherited_by(span: ReadableSpan) -> str:
    """The short attributes of a model span's ancestors, as JSON by span id, nearest first. Empty for other spans."""
    own = private.live_attributes(span)
    if not (FACTS in own or ((kind := recognise(own)) and kind[1] == "model")):
        return ""
    found: dict[str, dict[str, str]] = {}
    seen: set[str] = set()
    for ancestor in _span_and_ancestors(private.place_of(span)[1]):
        if is_traced_by_loopwatch(ancestor) and not is_traced_by_loopwatch(span) and is_content_hidden():
            continue  # this span keeps its content, and would leak a hidden tool's short arguments
        attributes = private.live_attributes(ancestor).copy()  # another thread may be setting one
        for key, value in attributes.items():
            if len(seen) >= MAX_INHERITED:
                break
            if (
                key in seen
                or key.startswith(NOT_INHERITED)
                or (isinstance(value, str) and len(value) > MAX_LABEL_LENGTH)
            ):
                continue
            if key.isprintable() and (name := subject_in(attributes, key)):
                seen.add(key)
                found.setdefault(f"{ancestor.context.span_id:016x}", {})[key] = name
    return msgspec.json.encode(found).decode() if found else ""


def _span_and_ancestors(span_id: int) -> Iterator[Any]:
    """An open span and those around it, innermost first."""
    open_span = open_calls.followed(span_id)
    for _ in range(MAX_DEPTH):
        if open_span is None:
            return
        if (span := open_span.span()) is not None and hasattr(span, "attributes"):
            yield span
        open_span = open_span.outer
