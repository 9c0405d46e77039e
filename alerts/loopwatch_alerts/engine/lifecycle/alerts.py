"""Makes an alert of a finding: with an id, a price and advice."""

from collections.abc import Mapping, Sequence

from loopwatch_alerts.config.policy import Policy
from loopwatch_alerts.model.alert import EVIDENCE_AT_EACH_END, Alert, Evidence, Part, SpanRef, stable_id
from loopwatch_alerts.rules import RULES, overlaps
from loopwatch_alerts.rules.rule import Finding
from loopwatch_collector.model.facts import SpanFacts
from loopwatch_collector.model.run import Task, Trace, total_cost


def tasks_of(finding: Finding, tasks: Mapping[str, Task]) -> list[Task]:
    return list(dict.fromkeys(task for span in finding.evidence if (task := tasks.get(span.trace_id))))


def cost_of(finding: Finding, tasks: Mapping[str, Task]) -> float | None:
    costs = [task.counts.usd for task in tasks_of(finding, tasks) if task.counts.priced_calls]
    return round(sum(costs), 10) if costs else finding.cost_usd


def waste_of(finding: Finding, cost: float | None) -> float | None:
    if finding.wasted is None:
        return None
    known = total_cost(finding.wasted)
    # Repeats that took no model call wasted nothing. Those whose calls have no price wasted an unknown amount.
    if known is None and (finding.wasted or cost is None):
        return None
    return known or 0.0


def alert_of(finding: Finding, policy: Policy, tasks: Mapping[str, Task], now: float = 0.0) -> Alert:
    rule, spans = RULES.get(finding.rule), finding.evidence
    first = spans[0] if spans else None
    cost = cost_of(finding, tasks)
    traces = [trace for task in tasks_of(finding, tasks) for trace in task.traces]
    starts = (at for trace in traces for at in (trace.start / 1e9, trace.first_received))
    severity = policy.tuning(finding.service, finding.tool).of(finding.rule).severity or finding.severity
    advice = rule and (rule.causes[finding.cause].advice if finding.cause else rule.advice)
    identity = (first.trace_id, first.span_id, finding.tool) if first else (finding.service, finding.subject, now)
    if finding.is_imported:
        now = max(span.received for span in spans)
    return Alert(
        id=stable_id(kind_of(finding.rule, finding.cause), *identity),
        rule=finding.rule,
        rule_title=rule.title if rule else "",
        severity=severity or (rule.severity if rule else "warning"),
        service=finding.service,
        environment=first.environment if first else finding.environment,
        version=first.version if first else finding.version,
        trace_id=first.trace_id if first else None,
        tool=finding.tool,
        count=finding.count,
        cause=finding.cause,
        summary=finding.summary,
        advice=finding.advice or advice or "",
        cost_usd=cost,
        wasted_usd=waste_of(finding, cost),
        since_turn=finding.since_turn,
        limit=finding.limit.value if finding.limit else None,
        spares_run=finding.spares_run,
        joined=tuple(dict.fromkeys(Part(p.rule, p.cause, p.tool, p.severity or "warning") for p in finding.parts))[1:],
        evidence=Evidence(
            tuple(SpanRef(span.trace_id, span.span_id) for span in ends_of(spans)),
            finding.call_id,
            next(filter(None, (trace.conversation for trace in traces)), None),
            tuple(dict.fromkeys(span.process for span in ends_of(spans) if span.process)),
            _user_of(spans, traces),
        ),
        subject=finding.subject,
        created=now,
        updated=now,
        began=min(filter(None, starts), default=0),
        policy=policy.version,
        imported=finding.is_imported,
    )


def _user_of(spans: Sequence[SpanFacts], traces: Sequence[Trace]) -> str | None:
    """One trace can serve several users, so the alert's own spans are asked first."""
    users = {span.user for span in spans} - {""}
    users = users or {span.user for trace in traces for span in trace.spans.values()} - {""}
    return users.pop() if len(users) == 1 else None


def kind_of(rule: str, cause: str | None) -> str:
    """An alert's cause can usually change as its run grows, and it is then still of one kind."""
    return f"{rule} {cause}" if rule in RULES and RULES[rule].causes_are_unrelated else rule


def family_of(rule: str, cause: str | None) -> str:
    """Findings of different families are never one alert. Within one, an alert can change its rule."""
    return "overlapping" if rule in overlaps.RULES else kind_of(rule, cause)


def ends_of(spans: Sequence[SpanFacts]) -> list[SpanFacts]:
    if len(spans) <= 2 * EVIDENCE_AT_EACH_END:
        return list(spans)
    return [*spans[:EVIDENCE_AT_EACH_END], *spans[-EVIDENCE_AT_EACH_END:]]
