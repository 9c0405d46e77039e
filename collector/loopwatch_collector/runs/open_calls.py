"""Calls whose spans have not arrived, known from their agent's reports.

A report is a span of its own, with no model or tool facts, so nothing counts, prices or links it as a call.
"""

from collections import defaultdict
from collections.abc import Iterable

from msgspec.structs import replace

from loopwatch_collector.model.facts import SpanFacts
from loopwatch_collector.model.run import Call, Run


def reports_by_call(records: Iterable[SpanFacts]) -> dict[str, list[SpanFacts]]:
    """By the id of the call's own span, in the order of `records`."""
    reports = defaultdict(list)
    for record in records:
        if record.open_call and not record.is_log:
            reports[record.open_call.span_id].append(record)
    return reports


def with_stand_ins(spans: dict[str, SpanFacts]) -> dict[str, SpanFacts]:
    """In place of a call's reports, one span that lasts until the latest, or none once the call has ended.

    It keeps the first report's id, so that a link to it holds.
    """
    if not (reports := reports_by_call(spans.values())):
        return spans
    kept = [span for span in spans.values() if not span.open_call]
    for span_id, (first, *later) in reports.items():
        latest = later[-1] if later else first
        call = latest.open_call
        if call and span_id not in spans and call.state != "ended":
            began = max(latest.end - call.running_ms * 10**6, 0)
            kept.append(replace(latest, span_id=first.span_id, name=call.name or "model call", start=began))
    return {span.span_id: span for span in sorted(kept, key=lambda span: (span.start, -span.end, span.span_id))}


def request_of(run: Run, stand_in: SpanFacts) -> Call | None:
    """What the model asked for, if only one of its requests can be this tool call."""
    call = stand_in.open_call
    if not call or call.kind != "tool":
        return None
    asked = [
        each
        for each in run.calls
        if each.name == call.name and call.call_id in ("", each.call_id) and not (each.runs or each.shown)
        if each.turn and each.turn.span.start <= stand_in.start
    ]
    latest = [each for each in asked if each.turn is asked[-1].turn]
    return latest[0] if len(latest) == 1 else None
