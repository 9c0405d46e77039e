"""Matches findings to the alerts that they already are, so that one incident keeps one id."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from msgspec.structs import replace

from loopwatch_alerts.config.policy import Policy
from loopwatch_alerts.diagnosis.clues import Diagnoser
from loopwatch_alerts.engine.evaluation.isolation import rule_task
from loopwatch_alerts.engine.evaluation.verdict import Verdict
from loopwatch_alerts.engine.lifecycle.alerts import alert_of, family_of
from loopwatch_alerts.model.alert import Alert, stable_id
from loopwatch_alerts.model.normals import MEASURES
from loopwatch_alerts.notify.outbox import Change
from loopwatch_alerts.rules.rule import Finding
from loopwatch_collector.internal_errors import report_internal_error
from loopwatch_collector.model.facts import SpanFacts
from loopwatch_collector.model.run import IDLE, Task

REFRESH = 60  # seconds; an open alert that doesn't change is stored this often while its run goes on


def match(found: Iterable[Finding], stored: Sequence[Alert]) -> list[tuple[Finding, Alert | None]]:
    """Pairs each finding with the oldest stored alert of its family that shares a span with it, of its rule if it can.

    An alert that was raised before the tool spans came has the model calls that asked for them as its evidence.
    """
    findings = list(found)
    by_span: dict[tuple[str, str, str], list[Alert]] = {}
    for alert in stored:
        for ref in alert.evidence.spans:
            by_span.setdefault((family_of(alert.rule, alert.cause), ref.trace_id, ref.span_id), []).append(alert)

    def sharing(finding: Finding, spans: Iterable[SpanFacts]) -> Iterator[Alert]:
        family = family_of(finding.rule, finding.cause)
        return (alert for span in spans for alert in by_span.get((family, span.trace_id, span.span_id), ()))

    def choices(finding: Finding) -> Iterator[tuple[tuple[object, ...], Alert]]:
        requests = sharing(finding, (turn.span for turn in finding.wasted or ()))
        by_request = {alert.id: alert for alert in requests if alert.tool == finding.tool}
        by_evidence = {alert.id: alert for part in finding.parts for alert in sharing(finding, part.evidence)}
        for alert in (by_request | by_evidence).values():
            is_of_other_rule = all(alert.rule != part.rule for part in finding.parts)
            yield (alert.state == "retracted", is_of_other_rule, alert.id not in by_evidence, alert.created), alert

    pairs = sorted((rank, a.id, at) for at, each in enumerate(findings) if stored for rank, a in choices(each))
    free, known = {alert.id: alert for alert in stored}, dict[int, Alert]()
    for _, alert_id, at in pairs:
        if at not in known and alert_id in free:
            known[at] = free.pop(alert_id)
    return [(finding, known.get(at)) for at, finding in enumerate(findings)]


def alerts_of(
    matched: Sequence[tuple[Finding, Alert | None]],
    stored: Sequence[Alert],
    verdict: Verdict,
    policy: Policy,
    now: float,
) -> Iterator[tuple[Finding, Alert | None, Alert]]:
    """Each finding, with its alert as it was and as it is now."""
    ids, tasks, diagnoser = {alert.id for alert in stored}, verdict.tasks, Diagnoser(verdict.runs)
    for finding, known in matched:
        try:
            alert = diagnoser.diagnosed(alert_of(finding, policy, tasks, now), finding)
        except Exception:
            report_internal_error(rule_task(finding.rule))
            continue
        while not known and alert.id in ids:  # an incident split in two, and the other half kept the id
            alert = replace(alert, id=stable_id(alert.id))
        ids.add(alert.id)
        alert = replace(alert, state="ended" if _is_over(finding, alert, tasks, now) else "open")
        yield finding, known, replace(alert, id=known.id) if known else alert


def not_found_again(
    matched: Sequence[tuple[Finding, Alert | None]],
    stored: Sequence[Alert],
    verdict: Verdict,
    policy: Policy,
    now: float,
) -> Iterator[Change]:
    kept = {known.id for _, known in matched if known}
    parts = (part for finding, _ in matched for part in finding.parts if stored)
    covered = {(family_of(p.rule, p.cause), span.trace_id, span.span_id) for p in parts for span in p.evidence}
    for alert in stored:
        if (
            alert.id in kept
            or alert.state == "retracted"
            or not (verdict.has_run_rule_of(alert) and is_wholly_seen(alert, verdict.tasks))
        ):
            continue
        # Changed settings don't make it a false alarm, and nor does a limit that has been learned since.
        if not policy.judges_as(alert.policy) or has_passed_its_limit(alert, verdict.tasks):
            if alert.state == "open":
                yield alert, replace(alert, state="ended", updated=now)
            continue
        family = family_of(alert.rule, alert.cause)
        merged = any((family, ref.trace_id, ref.span_id) in covered for ref in alert.evidence.spans)
        yield alert, replace(alert, state="retracted", merged=merged, updated=now)


def updated(known: Alert | None, alert: Alert, now: float) -> Change | None:
    if known is None or (known.imported and not alert.imported):  # an imported run that goes on live is news
        return None, alert
    if alert.imported:
        return None if alert == known else (known, alert)
    history = {name: getattr(known, name) for name in ("id", "created", "updated", "began", "reported_cost", "reports")}
    alert = replace(alert, **history, is_stoppable=known.is_stoppable)
    if alert == known and (alert.state != "open" or abs(now - known.updated) < REFRESH):
        return None
    return known, replace(alert, updated=now)


def _is_over(finding: Finding, alert: Alert, tasks: Mapping[str, Task], now: float) -> bool:
    traces = [trace for trace_id in alert.trace_ids if trace_id in tasks for trace in tasks[trace_id].traces]
    last = max(traces, key=lambda trace: trace.end)
    if alert.imported or now - last.last_received > IDLE:
        return True
    if finding.is_over is not None:
        return finding.is_over
    return last.looks_finished(at_step_limit=alert.rule == "step_limit")


def has_passed_its_limit(alert: Alert, tasks: Mapping[str, Task]) -> bool:
    measure = next((each for each in MEASURES if each.rule == alert.rule), None)
    if measure is None or alert.limit is None:
        return False
    return any(measure.is_passed(tasks[trace_id].counts, alert.limit) for trace_id in alert.trace_ids)


def is_wholly_seen(alert: Alert, tasks: Mapping[str, Task]) -> bool:
    """An alert can't be retracted if some of its spans have expired or were not loaded."""
    involved = {tasks[trace_id] for trace_id in alert.trace_ids if trace_id in tasks}
    traces = {trace.trace_id: trace for task in involved for trace in task.traces}
    return all(ref.trace_id in traces and ref.span_id in traces[ref.trace_id].spans for ref in alert.evidence.spans)
