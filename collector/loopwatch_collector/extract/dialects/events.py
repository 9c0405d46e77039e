"""For command-line agents, which report each call as a log event once it has ended."""

from hashlib import blake2b
from typing import Any

from loopwatch_collector.extract.dialects.dialect import Attributes
from loopwatch_collector.extract.token_counts import count
from loopwatch_collector.identity.jsontext import canonical_json
from loopwatch_collector.model.span import STATUS_ERROR, Span


def made_id(digits: int, *parts: Any) -> str:
    """Give it ids and times, never text."""
    return blake2b(canonical_json(parts), digest_size=digits // 2).hexdigest()


def start_of(log: Span, end: int) -> int:
    return max(0, end - max(1, count(log.attributes.get("duration_ms"))) * 10**6)


def span_of_event(log: Span, trace_id: str, call: Any, scope: str, attributes: Attributes, error: str = "") -> Span:
    """`call` tells apart the events of one moment. No root ever comes, since no event says that the work has ended."""
    name = str(log.attributes.get("event.name"))
    return Span(
        trace_id,
        made_id(16, trace_id, name, log.end, call),
        made_id(16, trace_id),
        name,
        start_of(log, log.end),
        log.end,
        attributes,
        log.resource,
        scope,
        status=STATUS_ERROR if error else 0,
        status_message=error,
    )


def has_failed(attributes: Attributes) -> bool:
    return attributes.get("success") in (False, "false")
