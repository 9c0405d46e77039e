"""Content as it is shown, or the reason why it can't be."""

from msgspec import Struct

from loopwatch_collector.extract.dialects.common import FACTS
from loopwatch_collector.extract.messages import Message
from loopwatch_collector.identity.jsontext import printable
from loopwatch_collector.model.facts import SpanFacts
from loopwatch_collector.runs.content import RunContent, as_text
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
    role: str
    name: str
    text: str | None
    calls: list[ShownCall]
    results: list[ShownResult]
    left_out_parts: int  # calls and results


def cut(text: str | None, limit: int = MAX_LENGTH) -> str | None:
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


def shown_message(message: Message, longest: int = MAX_LENGTH) -> ShownMessage:
    """Many calls or results share the room of a few."""
    calls, results = message.calls[:MAX_PARTS], message.results[:MAX_PARTS]
    each = min(longest, 4 * longest // max(len(calls) + len(results), 1))
    return ShownMessage(
        role="tool" if message.results and not message.text else printable(message.role),
        name=printable(message.name),
        text=cut(message.text, longest),
        calls=[ShownCall(printable(c.name), printable(c.call_id), cut(as_text(c.arguments), each)) for c in calls],
        results=[ShownResult(printable(result.call_id), cut(as_text(result.value), each)) for result in results],
        left_out_parts=len(message.calls) + len(message.results) - len(calls) - len(results),
    )
