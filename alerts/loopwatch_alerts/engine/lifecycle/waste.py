"""Keeps the stored wasted calls in step with the alerts. Only what has changed is written."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from loopwatch_alerts.engine.evaluation.verdict import Verdict
from loopwatch_alerts.metrics import Metrics
from loopwatch_alerts.model.alert import Alert
from loopwatch_alerts.store.waste import WastedCall, WasteStore
from loopwatch_collector.model.run import Turn
from loopwatch_collector.store.database import ms


@dataclass(frozen=True)
class Claim:
    """What an alert wastes, as far as one verdict sees."""

    alert: Alert
    turns: Sequence[Turn]
    verdict: Verdict


def record_waste(store: WasteStore, claims: Sequence[Claim], metrics: Metrics) -> None:
    verdicts = {id(claim.verdict): claim.verdict for claim in claims}.values()
    traces = [trace for verdict in verdicts for run in verdict.runs for trace in run.traces]
    first = min((span.start for trace in traces for span in trace.spans.values() if span.model), default=0)
    stored = store.of_traces({trace.trace_id for trace in traces}, first)
    retracted = {claim.alert.id for claim in claims if claim.alert.state == "retracted"}
    judged_by = {claim.alert.id: claim.verdict for claim in claims}
    wanted = {
        _key(call): call
        for call in stored
        if call.alert_id not in retracted and not ((verdict := judged_by.get(call.alert_id)) and _sees(verdict, call))
    }
    wanted |= {_key(call): call for claim in claims for call in _calls_of(claim)}
    shared = _with_shares(wanted.values())
    withdrawn = [replace(call, withdrawn=True) for call in stored if _key(call) not in wanted]
    store.write([*(set(shared) - set(stored)), *withdrawn])
    growth: dict[str, float] = defaultdict(float)
    for sign, calls in ((1, shared), (-1, stored)):
        for call in calls:
            if call.share_usd is not None:
                growth[call.service] += sign * call.share_usd
    for service, usd in growth.items():
        metrics.wasted(service, round(usd, 12))


def _key(call: WastedCall) -> tuple[str, int, str, str]:
    return call.trace_id, call.start_ns, call.span_id, call.alert_id


def _sees(verdict: Verdict, call: WastedCall) -> bool:
    return call.trace_id in verdict.tasks and verdict.covers(call.trace_id, call.span_id)


def _calls_of(claim: Claim) -> Iterator[WastedCall]:
    alert = claim.alert
    labels = alert.id, alert.problem_id, alert.tool or ""
    for turn in claim.turns:
        if turn.cost is not None or turn.unpriced:
            span = turn.span
            own = span.service, span.environment, ms(span.received)
            yield WastedCall(span.trace_id, span.start, span.span_id, *labels, *own, turn.cost)


def _with_shares(calls: Collection[WastedCall]) -> list[WastedCall]:
    """The shares of one call add up to its cost. Where alerts hold different prices, that is the highest."""
    costs: dict[tuple[str, str], list[float]] = defaultdict(list)
    for call in calls:
        costs[call.trace_id, call.span_id].append(call.cost_usd or 0.0)

    def share_of(call: WastedCall) -> float | None:
        named = costs[call.trace_id, call.span_id]
        return call.cost_usd and round(call.cost_usd * max(named) / sum(named), 14)

    return [replace(call, share_usd=share_of(call)) for call in calls]
