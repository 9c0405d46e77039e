"""Prepares span content for display, or explains why it is missing."""

from msgspec import Struct

from loopwatch_collector.extract.dialects.common import FACTS
from loopwatch_collector.extract.messages import Message
from loopwatch_collector.identity.jsontext import printable
from loopwatch_collector.model.facts import SpanFacts
from loopwatch_collector.runs.content import RunContent, as_text
from loopwatch_dashboards.queries.trace.attachments import with_placeholders
from loopwatch_dashboards.site import Site

MAX_LENGTH = 20_000  # characters of one text on a page; the download has all of it
MAX_PARTS = 100  # calls, or results, of one message


class ShownCall(Struct, frozen=True):
    name: str
    call_id: str
    arguments: str | None


class ShownResult(Struct, frozen=True):
    call_id: str
    text: str | None


class ShownMessage(Struct, frozen=True):
    """A prompt's or a response's message, truncated for display."""

    role: str
    name: str
    text: str | None
    calls: list[ShownCall]
    results: list[ShownResult]
    left_out_parts: int  # calls and results


def cut(text: str | None, limit: int = MAX_LENGTH) -> str | None:
    text = text and with_placeholders(text)
    if text is None or len(text) <= limit:
        return text and printable(text)
    return f"{printable(text[:limit])}… ({len(text) - limit:,} more characters)"


def why_absent(site: Site, content: RunContent, facts: SpanFacts) -> str:
    span = content.span(facts)
    if span is None and facts.received < site.size_limit.cut_at("content"):
        return "Deleted early, to keep the store within retention.max_gb."
    if span is None:
        return f"Expired or erased: content is kept for {site.content_days:g} days."
    if FACTS in span.attributes:
        return (
            "Not captured: the agent sent only hashes."
            if site.stores_content
            else "Not stored: this server keeps none."
        )
    if span.dropped_attributes:
        return "Not captured: the SDK's attribute limit dropped it."
    return "Not captured by the instrumentation."


def shown_message(message: Message, max_length: int = MAX_LENGTH) -> ShownMessage:
    """The more calls and results a message has, the shorter each one is cut."""
    calls, results = message.calls[:MAX_PARTS], message.results[:MAX_PARTS]
    per_part = min(max_length, 4 * max_length // max(len(calls) + len(results), 1))
    return ShownMessage(
        role="tool" if message.results and not message.text else printable(message.role),
        name=printable(message.name),
        text=cut(message.text, max_length),
        calls=[ShownCall(printable(c.name), printable(c.call_id), cut(as_text(c.arguments), per_part)) for c in calls],
        results=[ShownResult(printable(result.call_id), cut(as_text(result.value), per_part)) for result in results],
        left_out_parts=len(message.calls) + len(message.results) - len(calls) - len(results),
    )
