"""Which of a run's calls its stored alerts are about. No rule is run, so a page says what the alert says."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from loopwatch_alerts.diagnosis.run_index import Try
from loopwatch_alerts.model.alert import Alert, SpanRef
from loopwatch_collector.model.facts import SpanFacts
from loopwatch_collector.model.run import Call, Execution, Run, Turn
from loopwatch_dashboards.queries.rules import mark_of


class CallSpan(NamedTuple):
    """One execution of a call, or the request of a call that has none."""

    run: Run
    call: Call
    execution: Execution | None

    @property
    def span(self) -> SpanFacts:
        return Try(self.call, self.execution).span

    @property
    def tool_and_arguments(self) -> tuple[str, str | None]:
        return self.call.name, self.call.args_hash

    @property
    def failed(self) -> bool:
        return self.execution.failed if self.execution else bool(self.call.outcome and self.call.outcome.failed)

    @property
    def result(self) -> str | None:
        return self.call.outcome.stable_hash if self.call.outcome else None


def call_spans(runs: Sequence[Run]) -> list[CallSpan]:
    found = []
    for run in runs:
        for call in run.calls:
            found += [CallSpan(run, call, each) for each in call.executions] or [CallSpan(run, call, None)]
    return found


def named_by(alert: Alert, calls: Sequence[CallSpan]) -> dict[int, CallSpan]:
    """By their place in the alert's evidence. A model span stands for its calls of the alert's tool that come again."""
    places: dict[SpanRef, list[int]] = defaultdict(list)
    for place, ref in enumerate(alert.evidence.spans):
        places[ref].append(place)
    on_span: dict[SpanRef, list[CallSpan]] = defaultdict(list)
    for each in calls:
        if (ref := SpanRef(each.span.trace_id, each.span.span_id)) in places:
            on_span[ref].append(each)
    times = Counter(each.tool_and_arguments for together in on_span.values() for each in together)
    found: dict[int, CallSpan] = {}
    for ref, together in on_span.items():
        together.sort(key=lambda each: (each.call.name != alert.tool, -times[each.tool_and_arguments]))
        found.update(zip(places[ref], together, strict=False))
    return dict(sorted(found.items()))


def turns_named_by(alert: Alert, run: Run) -> dict[int, Turn]:
    """By their place in the alert's evidence."""
    turns = {
        SpanRef(span.trace_id, span.span_id): turn for turn in run.turns for span in (turn.span, *turn.duplicate_spans)
    }
    return {place: turns[ref] for place, ref in enumerate(alert.evidence.spans) if ref in turns}


def marks_of(runs: Sequence[Run], alerts: Sequence[Alert], spans_of: Mapping[str, Sequence[SpanRef]]) -> dict[str, str]:
    """The mark of each span id. A call that is both in a loop and a duplicate shows as the loop."""
    untraced = _untraced(runs)
    marks: dict[str, str] = {}
    for alert in sorted(alerts, key=lambda alert: mark_of(alert.rule) == "loop"):
        if mark := mark_of(alert.rule):
            marks |= dict.fromkeys(_rows_for({ref.span_id for ref in spans_of[alert.id]}, alert, untraced), mark)
    return marks


def evidence_rows(runs: Sequence[Run], alert: Alert) -> set[str]:
    """The span ids of the rows that an alert names."""
    named = {ref.span_id for ref in alert.evidence.spans}
    return _rows_for(named, alert, _untraced(runs)) if mark_of(alert.rule) else named


def _untraced(runs: Sequence[Run]) -> dict[str, list[Execution]]:
    """By the span of the model call that asked for them."""
    asked: dict[str, list[Execution]] = defaultdict(list)
    for call in (call for run in runs for call in run.calls):
        if call.untraced:
            asked[call.span.span_id].append(call.untraced)
    return asked


def _rows_for(span_ids: set[str], alert: Alert, untraced: dict[str, list[Execution]]) -> set[str]:
    """Evidence names an untraced call by its model call. Of that one's calls, those are meant that come again."""
    asked = {span_id: untraced[span_id] for span_id in span_ids if span_id in untraced}
    times = Counter((each.tool.name, each.args_hash) for together in asked.values() for each in together)
    rows = span_ids - asked.keys()
    for together in asked.values():
        again = [each for each in together if times[each.tool.name, each.args_hash] > 1]
        meant = again or [each for each in together if each.tool.name == alert.tool] or together
        rows |= {each.span.span_id for each in meant}
    return rows
