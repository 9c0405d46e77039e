"""Which of a run's tools a test replaces. A stub for one that leads to an agent would keep that agent from running."""

from collections import Counter
from collections.abc import Collection, Iterator
from itertools import pairwise

from loopwatch_alerts.diagnosis.hand_offs import has_hand_off_span, may_hand_off
from loopwatch_collector.model.facts import SpanFacts
from loopwatch_collector.model.run import Call, Run, Trace
from loopwatch_collector.runs.continuity import speaker_of


def hand_offs_in(run: Run) -> set[str]:
    """The tools that the framework adds. One that is only named like them is followed by the same agent's turn."""
    gave_way = {turn for turn, following in pairwise(run.turns) if speaker_of(turn) != speaker_of(following)}
    return {
        call.name for call in run.calls if has_hand_off_span(call) or (call.turn in gave_way and may_hand_off(call))
    }


def tools_holding(run: Run, span_ids: Collection[str]) -> set[str]:
    """The tools inside which any of these spans ran, as a sub-agent's do."""
    inner = [(trace, trace.spans[span_id]) for trace in run.traces for span_id in trace.spans.keys() & span_ids]
    around = {above.span_id: above.name for trace, span in inner for above in spans_above(trace, span)}
    asked = Counter(call.turn for call in run.calls)

    def holds(call: Call) -> bool:
        if call.executions:
            return any(ran.span.span_id in around for ran in call.executions)
        if not (call.turn and call.read_by) or call.span.span_id in span_ids:
            return False
        # With no span of its own, it ran between its request and the prompt that shows its result.
        began, ended = call.turn.span.end, call.read_by.span.start
        is_meant = asked[call.turn] == 1 or call.name in around.values()
        return is_meant and any(began <= span.start and span.end <= ended for _, span in inner)

    return {call.name for call in run.calls if holds(call)}


def spans_above(trace: Trace, span: SpanFacts) -> Iterator[SpanFacts]:
    for _ in trace.spans:  # a bound, since spans can name each other as parents
        if not (parent := trace.spans.get(span.parent_id)):
            return
        yield (span := parent)
