"""Keeps the stored wasted calls in step with the alerts. Only what has changed is written."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from msgspec.structs import replace

from loopwatch_alerts.metrics import Metrics
from loopwatch_alerts.model.alert import Alert
from loopwatch_alerts.rules.rule import Finding
from loopwatch_alerts.store.waste import WastedCall, WasteStore
from loopwatch_collector.store.database import ms


def record_waste(
    store: WasteStore,
    found: Sequence[tuple[Alert, Finding]],
    retracted: Sequence[Alert],
    trace_ids: Collection[str],
    metrics: Metrics,
) -> None:
    """`trace_ids` are those of the runs that were judged."""
    found = [(alert, finding) for alert, finding in found if finding.wasted is not None]
    if not found and not retracted:
        return
    stored = store.of_traces(trace_ids)
    replaced = {alert.id for alert, _ in found} | {alert.id for alert in retracted}
    wanted = {_key(call): call for call in stored if call.alert_id not in replaced}
    wanted |= {_key(call): call for alert, finding in found for call in _calls_of(alert, finding)}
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


def _calls_of(alert: Alert, finding: Finding) -> Iterator[WastedCall]:
    labels = alert.id, alert.problem_id, alert.tool or ""
    for turn in finding.wasted or ():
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
