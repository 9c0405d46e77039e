"""A run makes very many model calls."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Literal

from pydantic import PositiveInt

from loopwatch_alerts.model.normals import CALLS
from loopwatch_alerts.rules.limits import LimitSettings, or_auto, tasks_over
from loopwatch_alerts.rules.rule import Context, Finding, Rule
from loopwatch_collector.model.run import Run


class ModelCallSettings(LimitSettings):
    measure = CALLS
    calls: Annotated[PositiveInt | Literal["auto"], or_auto("a whole number above 0")] = "auto"


def judge(runs: Sequence[Run], context: Context) -> Iterator[Finding]:
    for run, task, in_force in tasks_over(ModelCallSettings, runs, context):
        if turns := [turn for turn in task.turns if not turn.model.embeds]:
            count, limit = int(CALLS.amount(task.counts)), in_force.limit
            compared = f", against the usual {in_force.normal.usual.calls.median:,.0f}" if in_force.normal else ""
            named = "learned limit" if limit.is_learned else "limit"
            summary = f"One run has made {count:,} model calls{compared}; the {named} is {limit.value:,.0f}."
            spans = [turn.span for turn in turns]
            yield Finding(RULE.name, run.service, summary, spans, count=count, limit=in_force.passed(CALLS, count))


RULE = Rule(
    CALLS.rule,
    "Many model calls",
    "One run reaches a limit on model calls, which is learned from its service's runs.",
    "warning",
    judge,
    advice="Give the agent a step limit and a clear definition of done, or split the task.",
    settings=ModelCallSettings,
    count_label="Model calls",
)
