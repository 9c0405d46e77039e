"""Runs the rules over recorded spans, with no server or database."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from itertools import islice
from typing import Any

from loopwatch.check.history import RecordedHistory
from loopwatch.check.quoting import with_quotes
from loopwatch.config.settings import Settings
from loopwatch.errors import UserError
from loopwatch_alerts.diagnosis.clues import Diagnoser
from loopwatch_alerts.engine.lifecycle.alerts import alert_of
from loopwatch_alerts.model.alert import Alert
from loopwatch_alerts.rules import findings_at, judge, periodic_rules_of
from loopwatch_alerts.rules.rule import PeriodicContext
from loopwatch_collector.extract.span_facts import SPANS_AT_ONCE, read_facts
from loopwatch_collector.identity.hashing import Hasher
from loopwatch_collector.model.run import Trace, Turn, tasks_by_trace, total_cost
from loopwatch_collector.model.span import MAX_SPANS_IN_TRACE, Span
from loopwatch_collector.redaction.masker import masker_for
from loopwatch_collector.redaction.spans import Redactor
from loopwatch_collector.runs.assembly import gather, runs_of
from loopwatch_collector.runs.blind_spots import BlindSpot, blind_spots_of
from loopwatch_collector.runs.summary import summarise

BLIND_SPOTS_THAT_HIDE_LOOPS = ("arguments_unseen", "prompts_unseen", "unread_tool_spans")


@dataclass(frozen=True)
class Report:
    """What a check found."""

    traces: list[Trace]
    alerts: list[Alert]
    blind_spots: list[BlindSpot]
    wasted: list[Turn]  # each model call once, however many alerts name it

    @property
    def wasted_usd(self) -> float | None:
        """None when no wasted call has a price."""
        known = total_cost(self.wasted)
        return None if known is None and any(turn.unpriced for turn in self.wasted) else known or 0.0

    def unchecked(self) -> str | None:
        """Why the spans could not have shown a loop, or None if they could.

        Such a check would always pass, so callers fail it.
        """
        if not any(trace.turns or trace.executions for trace in self.traces):
            fixes = " ".join(spot.fix for spot in self.blind_spots) or "`loopwatch doctor` shows what is traced."
            return f"Loopwatch saw no model or tool call. {fixes}"
        hiding = (spot for spot in self.blind_spots if spot.kind in BLIND_SPOTS_THAT_HIDE_LOOPS)
        return next((f"In {spot.service}: {spot.problem} {spot.fix}" for spot in hiding), None)

    def as_json(self) -> dict[str, Any]:
        return {
            "traces": [summarise(trace) for trace in self.traces],
            "alerts": [alert.public(None) for alert in self.alerts],
            "blind_spots": [asdict(spot) for spot in self.blind_spots],
            "wasted_usd": self.wasted_usd,
        }


def check(spans: Iterable[Span], settings: Settings, *, include_content: bool = False) -> Report:
    hasher = Hasher(settings.hash_key.get_secret_value() if settings.hash_key else None)
    spans = list(spans) if include_content else spans  # otherwise only the facts are kept
    unread = iter(spans)
    portions = iter(lambda: list(islice(unread, SPANS_AT_ONCE)), [])
    traces = gather(facts for portion in portions for facts in read_facts(hasher, portion))
    for trace in traces:
        if len(trace.spans) > MAX_SPANS_IN_TRACE:
            raise UserError(f"trace {trace.trace_id} holds more than the limit of {MAX_SPANS_IN_TRACE:,} spans")
    runs, policy = runs_of(traces, settings.price_list()), settings.policy()
    custom = [rule.as_rule() for rule in settings.custom_rules]
    findings = list(judge(runs, policy, custom))
    history = RecordedHistory(runs, findings)
    for periodic in periodic_rules_of(custom).values():
        if not periodic.live_only:
            findings += findings_at(periodic, PeriodicContext(history.end, history, policy))
    tasks = tasks_by_trace(runs)
    position = {trace_id: index for index, trace_id in enumerate(tasks)}
    diagnoser = Diagnoser(runs)
    alerts = [diagnoser.diagnosed(alert_of(finding, policy, tasks), finding) for finding in findings]
    if include_content:
        alerts = with_quotes(alerts, runs, spans, Redactor(hasher, masker_for(settings.redaction, None)))
    return Report(
        [trace for run in runs for trace in run.traces],
        sorted(alerts, key=lambda alert: position.get(alert.trace_id or "", len(position))),
        [spot for spot in blind_spots_of(runs) if not policy.tuning(spot.service).ignore],
        list(dict.fromkeys(turn for finding in findings for turn in finding.wasted or ())),
    )
