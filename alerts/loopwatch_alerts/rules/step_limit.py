"""A run ends on its framework's step, turn or recursion limit."""

from collections.abc import Iterator, Sequence

from loopwatch_alerts.rules.rule import Context, Finding, Rule
from loopwatch_collector.runs.run import Run


def judge(runs: Sequence[Run], context: Context) -> Iterator[Finding]:
    for run in runs:
        for task in run.tasks():
            stopped = [span for trace in task for span in trace.spans.values() if span.step_limit]
            if stopped:
                turns = sum(len(trace.turns) for trace in task)
                after = f" after {turns} model calls" if turns > 1 else ""
                summary = f"The run was stopped by its framework's step limit{after}."
                yield Finding(RULE.name, run.service, summary, stopped, count=turns or None)


RULE = Rule(
    "step_limit",
    "Step limit",
    "A run ends on its framework's step, turn or recursion limit.",
    "warning",
    judge,
    advice="The user got no finished answer. Read the last calls: raise the limit if they make progress, "
    "and otherwise give the agent a way to stop.",
)
