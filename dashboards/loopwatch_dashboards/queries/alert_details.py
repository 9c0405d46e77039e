"""One alert, with its evidence, history, deliveries and stop status."""

from msgspec.structs import asdict

from loopwatch_alerts.diagnosis.quotes import QuotedClue, Quoter
from loopwatch_alerts.rules import RULES
from loopwatch_collector.runs.content import RunContent
from loopwatch_dashboards.queries.alerts import AlertRow, alert_rows, find_alert
from loopwatch_dashboards.queries.channels import DeliveryRow, delivery_row
from loopwatch_dashboards.queries.history import EventRow, event_rows
from loopwatch_dashboards.queries.regressions import Comparison, comparison_of
from loopwatch_dashboards.queries.rules import mark_of
from loopwatch_dashboards.queries.stops import StopStatus, runs_behind, stop_status, target_behind
from loopwatch_dashboards.queries.trace.circles import CircleEvidence
from loopwatch_dashboards.queries.trace.evidence import EvidenceCall, EvidenceTrace, evidence_of
from loopwatch_dashboards.queries.trace.learning import TurnNews, news_by_turn
from loopwatch_dashboards.queries.trace.slow_calls import SlowCall, slow_calls_of
from loopwatch_dashboards.queries.trace.tokens import Spending, spending_of
from loopwatch_dashboards.site import Site


class AlertDetails(AlertRow, frozen=True):
    """Everything that an alert's page shows."""

    cause_evidence: str | None
    clues: list[QuotedClue]
    history: list[EventRow]
    deliveries: list[DeliveryRow]
    calls: list[EvidenceCall]
    circle: CircleEvidence | None
    turns: list[TurnNews]
    traces: list[EvidenceTrace]
    slow_calls: list[SlowCall]
    spending: Spending | None
    comparison: Comparison | None
    stop: StopStatus


def alert_details(site: Site, alert_id: str) -> AlertDetails:
    alert = find_alert(site, alert_id)
    cause = RULES[alert.rule].causes.get(alert.cause or "") if alert.rule in RULES else None
    history = event_rows(site.stores.acknowledgements.history.of([alert_id]).get(alert_id, ()))
    runs = runs_behind(site, alert)
    contents = {run: RunContent(run, site.stores.spans.content_of) for run in runs}
    calls, circle, traces = evidence_of(site, alert, contents)
    return AlertDetails(
        **asdict(alert_rows(site, [alert])[0]),
        cause_evidence=cause.evidence if cause else None,
        clues=Quoter(contents).quoted(alert.clues),
        history=history,
        deliveries=[delivery_row(delivery) for delivery in site.stores.deliveries.of_alerts([alert_id])],
        calls=calls,
        circle=circle,
        turns=news_by_turn(site, alert, runs) if mark_of(alert.rule) == "loop" else [],
        traces=traces,
        slow_calls=slow_calls_of(site, alert),
        spending=spending_of(alert, runs),
        comparison=comparison_of(site, alert),
        stop=stop_status(site, alert, runs, target_behind(site, alert, runs)),
    )
