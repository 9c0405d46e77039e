"""The list price of a trace, or of the pieces of a split run since its last user message, passes a limit."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Literal

from pydantic import PositiveFloat

from loopwatch_alerts.model.amounts import dollars, dollars_beside, plural
from loopwatch_alerts.model.normals import USD
from loopwatch_alerts.patterns.overspend import reason_for_run
from loopwatch_alerts.rules.limits import COST_CAUSES, LimitSettings, or_auto, tasks_over, times
from loopwatch_alerts.rules.rule import Context, Finding, Rule
from loopwatch_collector.model.run import Run
from loopwatch_collector.runs.task_costs import TaskCosts


class CostSettings(LimitSettings):
    measure = USD
    usd: Annotated[PositiveFloat | Literal["auto"], or_auto("dollars above 0")] = "auto"


def judge(runs: Sequence[Run], context: Context) -> Iterator[Finding]:
    costs: dict[Run, TaskCosts] = {}
    for run, task, in_force in tasks_over(CostSettings, runs, context):
        if not (turns := task.turns):
            continue
        usd, count = task.counts.usd, task.counts.llm_calls
        usual = in_force.normal.usual if in_force.normal and in_force.normal.limits[USD.key].is_learned else None
        spent = f"{'at least ' if task.counts.unpriced_calls else ''}{dollars_beside(usd, in_force.limit.value)}"
        compared = f", {times(usd / usual.usd.median)} the usual {dollars(usual.usd.median)} and" if usual else ","
        limit = f"{'learned ' if in_force.limit.is_learned else ''}limit of {dollars(in_force.limit.value)}"
        summary = f"One run has cost {spent} in {plural(count, 'model call')}{compared} past the {limit}."
        cost = (costs.get(run) or costs.setdefault(run, TaskCosts(run))).of(task)
        reason = reason_for_run(cost, usual) if cost.calls else None  # it may only have made embeddings
        yield Finding(
            RULE.name,
            run.service,
            f"{summary} {reason.sentence}" if reason else summary,
            [turn.span for turn in turns],
            count=count,
            cause=reason.cause if reason else None,
            limit=in_force.passed(USD, usd),
        )


RULE = Rule(
    USD.rule,
    "Costly run",
    "The list price of one run passes a limit, which is learned from its service's runs.",
    "critical",
    judge,
    advice="See where the input tokens grow. Trim or cache the prompt, shorten tool results, or set a budget.",
    causes=COST_CAUSES,
    settings=CostSettings,
    count_label="Model calls",
)
