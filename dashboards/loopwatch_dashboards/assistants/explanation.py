"""The parts of an alert that are needed to fix the agent. MCP serves them as JSON, and the alert's page as Markdown."""

from msgspec import Struct

from loopwatch_dashboards.assistants.answers import Fields, picked
from loopwatch_dashboards.queries.alert_details import AlertDetails
from loopwatch_dashboards.queries.regressions import Comparison
from loopwatch_dashboards.queries.trace.calls import ToolDetails
from loopwatch_dashboards.queries.trace.circles import CircleTurn
from loopwatch_dashboards.queries.trace.slow_calls import SlowCall
from loopwatch_dashboards.queries.trace.tokens import Spending

ALERT_FIELDS = (
    *("id", "problem_id", "title", "summary", "rule", "cause", "severity", "state", "service", "environment"),
    *("version", "tool", "count", "since_turn", "cost_usd", "wasted_usd", "trace_id", "created_at", "url"),
)
LOCATION_FIELDS = ("trace_id", "span_id", "started_at")


class Explanation(Struct, frozen=True):
    """An alert with its cause, advice and evidence."""

    alert: Fields
    cause_evidence: str | None
    clues: list[Fields]  # what happened in this run
    advice: str
    note: str
    stop_outcome: str  # empty unless someone, or its guard, has tried to stop the run
    agents: list[str]  # the agents in a hand-off cycle, in order
    evidence: list[Fields]
    spending: Spending | None
    comparison: Comparison | None


def explanation_of(alert: AlertDetails) -> Explanation:
    circle, stop = alert.circle, alert.stop
    evidence = [
        *({"number": call.number} | tool_call(call) for call in alert.calls),
        *(picked(call, "number", "agent", "said") | tool_call(call) for call in (circle.calls if circle else ())),
        *map(_model_call, circle.turns if circle else ()),
        *map(_slow_call, alert.slow_calls),
    ]
    return Explanation(
        alert=picked(alert, *ALERT_FIELDS),
        cause_evidence=alert.cause_evidence,
        clues=[picked(clue, "text", "quote") | picked(clue.span, "trace_id", "span_id") for clue in alert.clues],
        advice=alert.advice,
        note=_note(alert, evidence),
        stop_outcome=f"{stop.detail} {stop.fix or ''}".strip() if stop.by or stop.state == "not_stopped" else "",
        agents=circle.path if circle else [],
        evidence=evidence,
        spending=alert.spending,
        comparison=alert.comparison,
    )


def tool_call(call: ToolDetails) -> Fields:
    fields = {"kind": "tool"} | picked(
        call, "name", "call_id", *LOCATION_FIELDS, "duration_ms", "process", "ran", "failed"
    )
    fields |= picked(call, "prevented", "in_next_prompt", "arguments")
    fields["result"] = call.told if call.result is None else call.result
    if call.told not in (None, fields["result"]):
        fields["result_in_next_prompt"] = call.told
    if call.read_by:
        fields["next_model_span_id"] = call.read_by.span_id
    if call.arguments is None or (fields["result"] is None and call.read_by):
        fields["absent"] = call.absent
    return fields


def _model_call(turn: CircleTurn) -> Fields:
    response = picked(turn, "text", "passage", "repeats", "error", "finish_reason", "output_tokens")
    absent = {"absent": turn.absent} if turn.text is None and turn.error is None and not turn.finish_reason else {}
    return {"kind": "model", "name": turn.model} | picked(turn, "number", "agent", *LOCATION_FIELDS) | response | absent


def _slow_call(call: SlowCall) -> Fields:
    return picked(call, "kind", "name", "state", *LOCATION_FIELDS, "duration_ms", "process", "arguments")


def _note(alert: AlertDetails, evidence: list[Fields]) -> str:
    if alert.state == "retracted":
        return "It is part of another alert on this run." if alert.merged else "Later spans disproved this alert."
    if alert.trace_id and not alert.traces:
        return "Its spans have expired."
    if evidence and evidence[-1].get("number", 0) > len(evidence):
        return "Only the first and last calls are shown. The run has the rest."
    return ""
