"""Picks the spans of a run that its new spans must be judged with.

    spans:  ·············· │ context │ previous turn, new spans ▶
                                    edge

The excerpt is assembled like any run. Calls from the edge on come out as they would in the whole run, so their rows
can be stored. The context is two turns, or LOOK_BACK spans where a span from the edge on is a repeat.
"""

from bisect import bisect_left, insort
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from operator import attrgetter

from loopwatch_alerts.patterns.novelty import IsWrite, Novelty
from loopwatch_collector.model.facts import SpanFacts

# In model and tool spans. It holds 20 polls with a sleep between, the longest pattern under default settings.
LOOK_BACK = 96
CONTEXT_TURNS = 2
MAX_LATENESS = 256  # spans; a new span that belongs further back needs a review
KEPT_SPANS = MAX_LATENESS + 64  # of a long run
MAX_TURN_LENGTH = 16  # in model and tool spans; it bounds the context of a run that has no model spans
MAX_AGENTS = 32
_start = attrgetter("start")
ParentOf = Callable[[SpanFacts], SpanFacts | None]


@dataclass(slots=True)
class Excerpt:
    spans: list[SpanFacts]
    edge: int  # nanoseconds
    is_enough: bool  # False if a new span belongs with older spans than an excerpt may hold


class RecentSpans:
    """One run's spans in time order."""

    def __init__(self) -> None:
        self._spans: list[SpanFacts] = []
        self._calls: list[SpanFacts] = []  # its model and tool spans
        self._agents: dict[str, SpanFacts] = {}
        self._novelty = Novelty()
        self._repeated_at = -1  # the start of the latest span that repeats one within LOOK_BACK

    def add(self, spans: Iterable[SpanFacts], is_write: IsWrite) -> list[int]:
        """Returns for each the start of the oldest span that it must be judged with."""
        return [self._add(span, is_write) for span in sorted(spans, key=_start)]

    def excerpt_for(self, new: Sequence[SpanFacts], is_write: IsWrite, parent_of: ParentOf) -> Excerpt:
        """Adds the new spans."""
        needed_since = self.add(new, is_write)
        needed_since += [parent.start for span in new if span.is_log and (parent := parent_of(span))]
        oldest_allowed = self._spans[-min(MAX_LATENESS, len(self._spans))].start
        since = min((at for at in needed_since if at >= oldest_allowed), default=self._spans[-1].start)
        first_new = bisect_left(self._calls, since, key=_start)
        first_counted = self._turns_before(first_new, 1)
        edge = self._start_at(first_counted, since)
        if self._repeated_at >= edge:
            first = self._turns_before(max(first_new - LOOK_BACK, 0), 1)
            agents = list(self._agents.values())[-MAX_AGENTS:]  # to tell a teammate's message from a user's
        else:
            first, agents = self._turns_before(first_counted, CONTEXT_TURNS), []
        spans = self._spans[bisect_left(self._spans, self._start_at(first, since), key=_start) :]
        # Where agents work side by side, a second span of a call can lie many turns back.
        spans += [span for span in self._calls[-KEPT_SPANS:] if span.start < edge <= span.end]
        return Excerpt(_with_ancestors(spans + agents, parent_of), edge, min(needed_since) >= oldest_allowed)

    def trim(self, parent_of: ParentOf) -> list[SpanFacts]:
        """Keeps only hashes of the older spans. Returns the spans that later excerpts may need."""
        del self._spans[:-KEPT_SPANS]
        del self._calls[: bisect_left(self._calls, self._spans[0].start, key=_start)]
        return _with_ancestors(self._spans, parent_of)

    def _add(self, span: SpanFacts, is_write: IsWrite) -> int:
        insort(self._spans, span, key=_start)
        if (span.model or span.tool) and not span.is_log:
            insort(self._calls, span, key=_start)
        if span.agent:
            self._agents[span.agent] = span
        needs_since, repeats_at = self._novelty.observe(span, is_write)
        if repeats_at >= (self._calls[-LOOK_BACK].start if len(self._calls) > LOOK_BACK else 0):
            self._repeated_at = max(self._repeated_at, span.start)
        return needs_since

    def _start_at(self, position: int, latest: int) -> int:
        return min(self._calls[position].start, latest) if position < len(self._calls) else latest

    def _turns_before(self, position: int, turns: int) -> int:
        """The position among the calls of the model span that lies so many before."""
        limit = max(position - turns * MAX_TURN_LENGTH, 0)
        while turns and position > limit:
            position -= 1
            turns -= self._calls[position].model is not None
        return position


def _with_ancestors(spans: list[SpanFacts], parent_of: ParentOf) -> list[SpanFacts]:
    """An ancestor says which agent made a call, and whose budget it spends."""
    found = {id(span): span for span in spans}
    for span in spans:
        above = parent_of(span)
        while above and id(above) not in found:
            found[id(above)] = above
            above = parent_of(above)
    return list(found.values())
