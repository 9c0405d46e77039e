"""The list price of a trace, or of the pieces of a split run since its last user message, passes a limit."""

from collections.abc import Iterator, Sequence

from loopwatch_alerts.amounts import dollars
from loopwatch_alerts.rules.rule import Context, Finding, Rule
from loopwatch_collector.runs.run import Run, total_cost


def judge(runs: Sequence[Run], context: Context) -> Iterator[Finding]:
    for run in runs:
        limit = context.policy.tuning(run.service).rules.cost_per_trace.usd
        for task in run.tasks():
            turns = [turn for trace in task for turn in trace.turns]
            cost = total_cost(turns)
            if cost is not None and cost > limit:
                at_least = "at least " if any(turn.unpriced for turn in turns) else ""
                calls = "1 model call" if len(turns) == 1 else f"{len(turns)} model calls"
                summary = f"One run has cost {at_least}{dollars(cost)} in {calls}, past the limit of {dollars(limit)}."
                yield Finding(RULE.name, run.service, summary, [turn.span for turn in turns], count=len(turns))


RULE = Rule(
    "cost_per_trace",
    "Costly run",
    "The list price of one run passes the limit.",
    "critical",
    judge,
    advice="See where the input tokens grow. Trim or cache the prompt, shorten tool results, or set a budget.",
)
