"""The built-in rules. To add one, write a module with a `RULE`, list it here and give it settings in `policy`."""

from collections.abc import Collection, Iterable, Iterator, Sequence

from loopwatch_alerts.config.policy import Policy
from loopwatch_alerts.rules import (
    cost_per_trace,
    duplicate_id,
    duplicate_response,
    duplicate_write,
    llm_calls_per_trace,
    rate_spike,
    service_quiet,
    step_limit,
    tool_loop,
)
from loopwatch_alerts.rules.rule import Context, Finding, Rule
from loopwatch_collector.model.run import Run

RULES: dict[str, Rule] = {
    module.RULE.name: module.RULE
    for module in (
        tool_loop,
        duplicate_id,
        duplicate_write,
        duplicate_response,
        step_limit,
        cost_per_trace,
        llm_calls_per_trace,
        rate_spike,
        service_quiet,
    )
}


def judge(
    runs: Sequence[Run], policy: Policy, more_rules: Iterable[Rule] = (), reusing_ids: Collection[str] | None = None
) -> Iterator[Finding]:
    """`reusing_ids` is for a caller that knows of more such services than these runs show, and includes theirs."""
    context = Context(policy, duplicate_id.reusing_ids(runs) if reusing_ids is None else reusing_ids)
    for rule in (*RULES.values(), *more_rules):
        yield from findings_of(rule, runs, context)


def findings_of(rule: Rule, runs: Sequence[Run], context: Context) -> Iterator[Finding]:
    return wanted(rule.judge(runs, context) if rule.judge else (), context.policy)


def wanted(findings: Iterable[Finding], policy: Policy) -> Iterator[Finding]:
    for finding in findings:
        tuning = policy.tuning(finding.service, finding.tool)
        if not tuning.ignore and tuning.of(finding.rule).enabled:
            yield finding
