"""Catches bugs in rules. A bug then affects only its own rule, and only the runs that trigger it."""

from collections.abc import Iterable, Sequence

from loopwatch_alerts.engine.normals.samples import task_costs
from loopwatch_alerts.rules import RULES, findings_of
from loopwatch_alerts.rules.overlaps import join_overlaps
from loopwatch_alerts.rules.rule import Context, Finding, Rule
from loopwatch_collector.internal_errors import report_internal_error
from loopwatch_collector.model.run import Run
from loopwatch_collector.model.totals import CallRow, TotalsRow
from loopwatch_collector.runs.totals import totals_of


def rule_task(name: str) -> str:
    """What an internal error in this rule is reported under."""
    return f"run the rule {name}"


def judge_apart(
    runs: Sequence[Run], context: Context, custom: Iterable[Rule]
) -> tuple[list[Finding], set[tuple[str, str]]]:
    """The findings, and each rule and trace on which the rule failed."""
    every: list[Finding] = []
    failed: set[tuple[str, str]] = set()
    for rule in (*RULES.values(), *custom):
        found = _attempt(rule, runs, context)
        if found is None:
            alone = [(run, _attempt(rule, [run], context)) for run in runs]
            sound = [run for run, findings in alone if findings is not None]
            failing = [run for run, findings in alone if findings is None]
            found = _attempt(rule, sound, context)  # together again, as a duplicate can lie across two runs
            if found is None:
                found, failing = [finding for _, findings in alone for finding in findings or ()], list(runs)
            failed.update((rule.name, trace.trace_id) for run in failing for trace in run.traces)
        every += found
    try:
        return list(join_overlaps(every, runs, context.policy)), failed
    except Exception:
        report_internal_error("join a run's findings")
        return every, failed


def find_reusing_ids(runs: Sequence[Run]) -> set[str]:
    services: set[str] = set()
    for rule in RULES.values():
        try:
            services.update(rule.find_reusing_ids(runs) if rule.find_reusing_ids else ())
        except Exception:
            report_internal_error(rule_task(rule.name))
    return services


def totals_apart(run: Run, findings: Sequence[Finding]) -> list[tuple[TotalsRow, list[CallRow]]]:
    """`findings` are those on the run."""
    try:
        return list(totals_of(run, task_costs(run, findings)))
    except Exception:
        report_internal_error("total a run")
        return []


def _attempt(rule: Rule, runs: Sequence[Run], context: Context) -> list[Finding] | None:
    try:
        return list(findings_of(rule, runs, context))
    except Exception:
        report_internal_error(rule_task(rule.name))
        return None
