"""Spans as the columns of their two tables. Reader processes build these, and need no database client."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import msgspec

from loopwatch_collector.facts import SpanFacts
from loopwatch_collector.span import Span

_encoder = msgspec.json.Encoder()


@dataclass(frozen=True)
class Encoded:
    """Spans ready to insert, by column. Whatever can go wrong with one request has done so before it joins others."""

    count: int
    columns: dict[str, list[Any]]


def encode(spans: Sequence[Span], facts: Sequence[SpanFacts]) -> Encoded:
    columns: dict[str, list[Any]] = {
        name: list(map(attrgetter(name), facts))
        for name in ("trace_id", "span_id", "is_log", "service", "conversation")
    }
    columns["start_ns"] = [each.start for each in facts]
    columns["facts"], columns["span"] = list(map(_encoder.encode, facts)), list(map(_encoder.encode, spans))
    return Encoded(len(facts), columns)
