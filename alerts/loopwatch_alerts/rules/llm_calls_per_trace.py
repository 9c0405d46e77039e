"""A run makes very many model calls."""

from collections.abc import Iterator, Sequence

from pydantic import Field

from loopwatch_alerts.rules.rule import Context, Finding, Rule
from loopwatch_alerts.rules.tuning import RuleSettings
from loopwatch_collector.model.run import Run


class ModelCallSettings(RuleSettings):
    calls: int = Field(100, ge=1)


def judge(runs: Sequence[Run], context: Context) -> Iterator[Finding]:
    for run in runs:
        limit = context.policy.tuning(run.service).settings(RULE.name, ModelCallSettings).calls
        for task in run.tasks:
            count = task.counts.llm_calls - task.counts.embedding_calls  # indexing is no step of an agent
            if count >= limit and (turns := [turn for turn in task.turns if not turn.model.embeds]):
                summary = f"One run has made {count:,} model calls; the limit is {limit:,}."
                yield Finding(RULE.name, run.service, summary, [turn.span for turn in turns], count=count)


RULE = Rule(
    "llm_calls_per_trace",
    "Many model calls",
    "One run reaches the limit on model calls.",
    "warning",
    judge,
    advice="Give the agent a step limit and a clear definition of done, or split the task.",
    settings=ModelCallSettings,
    count_label="Model calls",
)
