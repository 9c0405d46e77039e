"""The built-in rules. To add one, write a module with a `RULE` and list it here."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from importlib import import_module

from loopwatch_alerts.model.normals import Normals
from loopwatch_alerts.rules.overlaps import join_overlaps
from loopwatch_alerts.rules.rule import Context, Finding, IsCompared, PeriodicContext, PeriodicRule, Rule
from loopwatch_alerts.rules.tuning import Tunings
from loopwatch_collector.model.run import Run

# Stored alerts carry a digest of the settings, which follows this order. Add rules anywhere, but don't swap any.
_MODULES = (
    "tool_loop",
    "agent_loop",
    "duplicate_id",
    "duplicate_call",
    "duplicate_write",
    "duplicate_response",
    "step_limit",
    "stalled_call",
    "cost_per_trace",
    "llm_calls_per_trace",
    "cost_regression",
    "rate_spike",
    "service_quiet",
)
RULES: dict[str, Rule] = {rule.name: rule for rule in (import_module(f"{__name__}.{name}").RULE for name in _MODULES)}


def judge(
    runs: Sequence[Run],
    policy: Tunings,
    more_rules: Iterable[Rule] = (),
    reusing_ids: Collection[str] = (),
    is_compared: IsCompared = Context.is_compared,
    normals: Normals | None = None,
) -> Iterator[Finding]:
    """`reusing_ids` is for a caller that knows of more such services than these runs show."""
    shown = (rule.find_reusing_ids(runs) for rule in RULES.values() if rule.find_reusing_ids)
    context = Context(policy, set(reusing_ids).union(*shown), is_compared, normals)
    found = (finding for rule in (*RULES.values(), *more_rules) for finding in findings_of(rule, runs, context))
    return join_overlaps(found, runs, policy)


def findings_of(rule: Rule, runs: Sequence[Run], context: Context) -> Iterator[Finding]:
    return _wanted(rule.judge(runs, context) if rule.judge else (), context.policy)


def periodic_rules_of(more_rules: Iterable[Rule]) -> dict[str, PeriodicRule]:
    """The rules over time, by name."""
    return {rule.name: rule.periodic for rule in (*RULES.values(), *more_rules) if rule.periodic}


def findings_at(periodic: PeriodicRule, moment: PeriodicContext) -> Iterator[Finding]:
    return _wanted(periodic.judge(moment), moment.policy)


def _wanted(findings: Iterable[Finding], policy: Tunings) -> Iterator[Finding]:
    return (finding for finding in findings if policy.tuning(finding.service, finding.tool).is_on(finding.rule))
