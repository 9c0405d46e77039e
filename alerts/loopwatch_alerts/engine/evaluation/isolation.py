"""Catches bugs in rules. A bug then affects only its own rule, and only the runs that trigger it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from loopwatch_alerts.model.alert import Alert
from loopwatch_alerts.rules import RULES, findings_of
from loopwatch_alerts.rules.rule import Context, Finding, Rule
from loopwatch_collector.internal_errors import report_internal_error
from loopwatch_collector.model.run import Run
from loopwatch_collector.model.totals import CallRow, TotalsRow
from loopwatch_collector.runs.totals import totals_of


@dataclass
class Judged:
    findings: list[Finding] = field(default_factory=list)
    failed: set[tuple[str, str]] = field(default_factory=set)  # (rule, trace)

    def has_verdict_on(self, alert: Alert) -> bool:
        """False if the alert's rule failed on its run, so that the alert is not retracted."""
        return not any((alert.rule, trace_id) in self.failed for trace_id in alert.trace_ids)


def rule_task(name: str) -> str:
    """What an internal error in this rule is reported under."""
    return f"run the rule {name}"


def judge_apart(runs: Sequence[Run], context: Context, custom: Iterable[Rule]) -> Judged:
    judged = Judged()
    for rule in (*RULES.values(), *custom):
        found = _attempt(rule, runs, context)
        if found is None:
            alone = [(run, _attempt(rule, [run], context)) for run in runs]
            sound = [run for run, findings in alone if findings is not None]
            failing = [run for run, findings in alone if findings is None]
            found = _attempt(rule, sound, context)  # together again, as a duplicate can lie across two runs
            if found is None:
                found, failing = [finding for _, findings in alone for finding in findings or ()], list(runs)
            judged.failed.update((rule.name, trace.trace_id) for run in failing for trace in run.traces)
        judged.findings += found
    return judged


def find_reusing_ids(runs: Sequence[Run]) -> set[str]:
    services: set[str] = set()
    for rule in RULES.values():
        try:
            services.update(rule.find_reusing_ids(runs) if rule.find_reusing_ids else ())
        except Exception:
            report_internal_error(rule_task(rule.name))
    return services


def totals_apart(run: Run) -> list[tuple[TotalsRow, list[CallRow]]]:
    try:
        return list(totals_of(run))
    except Exception:
        report_internal_error("total a run")
        return []


def _attempt(rule: Rule, runs: Sequence[Run], context: Context) -> list[Finding] | None:
    try:
        return list(findings_of(rule, runs, context))
    except Exception:
        report_internal_error(rule_task(rule.name))
        return None
