"""An alert: a finding with an id, a price and advice. Its JSON is stored, served and sent to webhooks."""

from collections.abc import Iterable, Mapping, Sequence
from hashlib import blake2b
from typing import Any, Literal

import msgspec
from msgspec import Struct

from loopwatch_alerts.policy import Policy, Severity
from loopwatch_alerts.rules import RULES
from loopwatch_alerts.rules.rule import Finding
from loopwatch_collector.facts import SpanFacts
from loopwatch_collector.runs.run import Run, Trace, total_cost
from loopwatch_collector.runs.summary import timestamp

State = Literal["open", "ended", "retracted"]
EVIDENCE_AT_EACH_END = 50  # the trace page marks all the calls; an alert keeps the first and the last


class SpanRef(Struct, frozen=True):
    trace_id: str
    span_id: str


class Evidence(Struct, frozen=True):
    spans: tuple[SpanRef, ...] = ()
    call_id: str | None = None
    conversation: str | None = None
    processes: tuple[str, ...] = ()


class Alert(Struct, frozen=True, kw_only=True):
    id: str
    rule: str
    severity: Severity
    state: State = "open"
    service: str
    environment: str = ""
    version: str = ""
    trace_id: str | None = None
    tool: str | None = None
    count: int | None = None
    cause: str | None = None
    summary: str
    advice: str
    cost_usd: float | None = None
    wasted_usd: float | None = None
    evidence: Evidence = Evidence()
    subject: str = ""
    merged: bool = False  # retracted because it turned out to be part of another alert
    created: float = 0.0  # Unix seconds
    updated: float = 0.0
    policy: str = ""  # a digest of the settings that it was judged by
    reports: int = 0  # how often channels were owed news of it
    reported_cost: float | None = None

    @property
    def title(self) -> str:
        return RULES[self.rule].title if self.rule in RULES else self.rule.replace("_", " ").capitalize()

    @property
    def trace_ids(self) -> list[str]:
        return list(dict.fromkeys(span.trace_id for span in self.evidence.spans))

    @property
    def fix_path(self) -> str | None:
        return f"/rules/{self.rule}{f'#{self.cause}' if self.cause else ''}" if self.rule in RULES else None

    def public(self, base_url: str | None) -> dict[str, Any]:
        """As the API, webhooks and `check` show it. The links follow the server's address of today."""
        fields: dict[str, Any] = msgspec.to_builtins(self)
        created, updated = fields.pop("created"), fields.pop("updated")
        for internal in ("policy", "reports", "reported_cost"):
            del fields[internal]
        return fields | {
            "url": f"{base_url}/alerts/{self.id}" if base_url else None,
            "fix_url": f"{base_url}{self.fix_path}" if base_url and self.fix_path else None,
            "created_at": timestamp(created),
            "updated_at": timestamp(updated),
        }


def stable_id(*parts: object) -> str:
    return blake2b(repr(parts).encode(), digest_size=10).hexdigest()


def tasks_by_trace(runs: Iterable[Run]) -> dict[str, list[Trace]]:
    return {trace.trace_id: task for run in runs for task in run.tasks() for trace in task}


def alert_of(finding: Finding, policy: Policy, tasks: Mapping[str, list[Trace]], now: float = 0.0) -> Alert:
    rule, spans = RULES.get(finding.rule), finding.evidence
    first = spans[0] if spans else None
    involved = {id(task): task for span in spans if (task := tasks.get(span.trace_id))}
    traces = [trace for task in involved.values() for trace in task]
    cost = finding.cost_usd if (spent := total_cost(traces)) is None else spent
    wasted = None if finding.wasted is None else total_cost(finding.wasted)
    if finding.wasted is not None and not finding.wasted and cost is not None:
        wasted = 0.0  # the repeats took no model call
    severity = policy.tuning(finding.service, finding.tool).of(finding.rule).severity or finding.severity
    advice = rule and (rule.causes[finding.cause].advice if finding.cause else rule.advice)
    identity = (first.trace_id, first.span_id, finding.tool) if first else (finding.service, finding.subject, now)
    return Alert(
        id=stable_id(kind_of(finding.rule, finding.cause), *identity),
        rule=finding.rule,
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
        wasted_usd=wasted,
        evidence=Evidence(
            tuple(SpanRef(span.trace_id, span.span_id) for span in _ends(spans)),
            finding.call_id,
            next(filter(None, (trace.conversation for trace in traces)), None),
            tuple(dict.fromkeys(span.process for span in _ends(spans) if span.process)),
        ),
        subject=finding.subject,
        created=now,
        updated=now,
        policy=policy.digest,
    )


def kind_of(rule: str, cause: str | None) -> str:
    """An alert's cause can change as its run grows, except that the two kinds of duplicate response are unrelated."""
    return f"{rule} {cause}" if rule == "duplicate_response" else rule


def _ends(spans: Sequence[SpanFacts]) -> list[SpanFacts]:
    if len(spans) <= 2 * EVIDENCE_AT_EACH_END:
        return list(spans)
    return [*spans[:EVIDENCE_AT_EACH_END], *spans[-EVIDENCE_AT_EACH_END:]]
