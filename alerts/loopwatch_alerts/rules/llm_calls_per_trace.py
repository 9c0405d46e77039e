"""A run makes very many model calls."""

from collections.abc import Iterator, Sequence

from loopwatch_alerts.rules.rule import Context, Finding, Rule
from loopwatch_collector.runs.run import Run


def judge(runs: Sequence[Run], context: Context) -> Iterator[Finding]:
    for run in runs:
        limit = context.policy.tuning(run.service).rules.llm_calls_per_trace.calls
        for task in run.tasks() if len(run.turns) >= limit else ():
            spans = [turn.span for trace in task for turn in trace.turns]
            if len(spans) >= limit:
                summary = f"One run has made {len(spans):,} model calls; the limit is {limit:,}."
                yield Finding(RULE.name, run.service, summary, spans, count=len(spans))


RULE = Rule(
    "llm_calls_per_trace",
    "Many model calls",
    "One run reaches the limit on model calls.",
    "warning",
    judge,
    advice="Give the agent a step limit and a clear definition of done, or split the task.",
)
