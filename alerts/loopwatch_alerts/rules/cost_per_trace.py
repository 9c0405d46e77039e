"""The list price of a trace, or of the pieces of a split run since its last user message, passes a limit."""

from collections.abc import Iterator, Sequence

from pydantic import Field

from loopwatch_alerts.model.amounts import dollars, plural
from loopwatch_alerts.rules.rule import Context, Finding, Rule
from loopwatch_alerts.rules.tuning import RuleSettings
from loopwatch_collector.model.run import Run


class CostSettings(RuleSettings):
    usd: float = Field(1.0, gt=0)


def judge(runs: Sequence[Run], context: Context) -> Iterator[Finding]:
    for run in runs:
        limit = context.policy.tuning(run.service).settings(RULE.name, CostSettings).usd
        for task in run.tasks:
            cost, count = task.counts.cost_usd, task.counts.llm_calls
            if cost is not None and cost > limit and (turns := task.turns):
                spent = f"{'at least ' if task.counts.unpriced_calls else ''}{dollars(cost)}"
                summary = (
                    f"One run has cost {spent} in {plural(count, 'model call')}, past the limit of {dollars(limit)}."
                )
                yield Finding(RULE.name, run.service, summary, [turn.span for turn in turns], count=count)


RULE = Rule(
    "cost_per_trace",
    "Costly run",
    "The list price of one run passes the limit.",
    "critical",
    judge,
    advice="See where the input tokens grow. Trim or cache the prompt, shorten tool results, or set a budget.",
    settings=CostSettings,
    count_label="Model calls",
)
