"""What each turn of an alerted run brought, for the chart on the alert's page."""

from collections.abc import Sequence

from msgspec import Struct

from loopwatch_alerts.model.alert import Alert, SpanRef
from loopwatch_alerts.rules import agent_loop
from loopwatch_collector.model.run import Run
from loopwatch_dashboards.queries.trace.marks import call_spans
from loopwatch_dashboards.site import Site

MAX_TURNS, TURNS_BEFORE = 150, 50  # of a long run, the chart has those around the first wasted one
MAX_TOOLS = 3


class TurnNews(Struct, frozen=True):
    """One model call, and the results of the tools that it asked for."""

    number: int
    trace_id: str
    span_id: str
    tools: list[str]
    share_new: float | None  # None where it made no call, waited, or has no result that can be judged
    is_in_alert: bool
    cost_usd: float | None


def news_by_turn(site: Site, alert: Alert, runs: Sequence[Run]) -> list[TurnNews]:
    """Empty where the alert is not about tool calls, or their results can't be seen."""
    run = next((run for run in runs if any(trace.trace_id == alert.trace_id for trace in run.traces)), None)
    if not (run and alert.since_turn and alert.tool):
        return []
    shares, named = agent_loop.shares_new(run, site.alerting.setup.policy), set(site.stores.alerts.all_spans(alert))
    alerted = {each.call.turn for each in call_spans([run]) if SpanRef(each.span.trace_id, each.span.span_id) in named}
    tools = {turn: dict[str, None]() for turn in run.turns}
    for call in run.calls:
        if call.turn:
            tools[call.turn][call.name] = None
    first = max(min(alert.since_turn - TURNS_BEFORE, len(run.turns) - MAX_TURNS), 0)
    shown = run.turns[first : first + MAX_TURNS]
    return [
        TurnNews(
            number,
            turn.span.trace_id,
            turn.span.span_id,
            list(tools[turn])[:MAX_TOOLS],
            round(shares[turn], 2) if turn in shares else None,
            turn in alerted,
            turn.cost,
        )
        for number, turn in enumerate(shown if any(turn in shares for turn in alerted) else (), first + 1)
    ]
