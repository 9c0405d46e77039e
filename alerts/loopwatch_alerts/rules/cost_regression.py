"""A version's typical run costs much more than the version before. With one version, the last hour is compared."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from operator import attrgetter
from typing import NamedTuple

from pydantic import Field

from loopwatch_alerts.model.amounts import dollars
from loopwatch_alerts.model.normals import MIN_RUNS, WEEK
from loopwatch_alerts.patterns.overspend import reason_for_runs
from loopwatch_alerts.rules.limits import COST_CAUSES, times
from loopwatch_alerts.rules.rule import Finding, PeriodicContext, PeriodicRule, Rule
from loopwatch_alerts.rules.tuning import RuleSettings
from loopwatch_collector.model.cost_profile import CostProfile
from loopwatch_collector.store.upkeep import DAY

HOUR = 3600
# Standard errors. Costs have long tails and the rule looks again and again, so a doubled median alone is often chance.
MIN_CERTAINTY = 5
STAYS_OPEN = 0.5  # an open alert lasts while this share of the rise that opens one is left
MAX_UNPRICED_GAP = 0.1  # a price that was missing before is no rise


class CostRegressionSettings(RuleSettings):
    factor: float = Field(2.0, gt=1)


class Step(NamedTuple):
    """A stage, and the last one before it that has enough runs to compare with."""

    stage: CostProfile
    before: CostProfile
    is_replaced: bool  # only other versions have run for an hour

    @property
    def ratio(self) -> float:
        return self.stage.usd.median / self.before.usd.median

    @property
    def extra_usd(self) -> float:
        return self.stage.total.usd - self.stage.runs * self.before.total.usd / self.before.runs


def steps_of(stages: Iterable[CostProfile]) -> Iterator[Step]:
    """A shift of work from a cheap agent to a costly one is no regression, so each agent is compared with itself."""
    places: dict[tuple[str, str], dict[str, list[CostProfile]]] = defaultdict(lambda: defaultdict(list))
    for stage in sorted(stages, key=attrgetter("first")):
        places[stage.service, stage.environment][stage.agent].append(stage)
    for by_agent in places.values():
        agents = [own for agent, own in by_agent.items() if agent and sum([each.runs for each in own]) >= MIN_RUNS]
        for own in agents or [by_agent[""]]:
            before, last = None, max([stage.last for stage in own], default=0)
            for stage in own:
                if before and stage.usd.runs:
                    yield Step(stage, before, last > stage.last + HOUR)
                before = stage if stage.usd.runs >= MIN_RUNS else before


def judge(moment: PeriodicContext) -> Iterator[Finding]:
    rises = defaultdict(list)
    for step in steps_of(moment.history.cost_stages()):
        if not step.is_replaced and _is_a_rise(step, moment):
            rises[_subject(step.stage)].append(step)
    for of_agents in rises.values():
        yield _finding(*max(of_agents, key=attrgetter("extra_usd"))[:2])


def _subject(stage: CostProfile) -> str:
    return json.dumps([stage.service, stage.environment, stage.version], ensure_ascii=False)


def _is_a_rise(step: Step, moment: PeriodicContext) -> bool:
    settings = moment.policy.tuning(step.stage.service).settings(RULE.name, CostRegressionSettings)
    has_enough = step.stage.usd.runs >= MIN_RUNS
    if moment.open_since and _subject(step.stage) in moment.open_since:
        return step.ratio - 1 >= STAYS_OPEN * (settings.factor - 1) or not has_enough
    return has_enough and step.ratio >= settings.factor and _is_news(step.stage, step.before, settings, moment)


def _is_news(
    stage: CostProfile, before: CostProfile, settings: CostRegressionSettings, moment: PeriodicContext
) -> bool:
    if stage.is_recent and (stage.last < moment.now - DAY or stage.usd.median < settings.factor * before.same_hour_usd):
        return False  # it is past, or it is a batch that runs at this time every day
    if stage.first < moment.now - WEEK + DAY:
        return False  # both versions may be older than the week, which then doesn't show their order
    if before.unpriced_runs / before.runs > stage.unpriced_runs / stage.runs + MAX_UNPRICED_GAP:
        return False
    # The variance of both together, since a few runs can be alike by chance.
    runs, runs_before = stage.usd.runs, before.usd.runs
    variance = (runs * stage.log_variance + runs_before * before.log_variance) / (runs + runs_before)
    return stage.log_mean - before.log_mean > MIN_CERTAINTY * math.sqrt(variance * (1 / runs + 1 / runs_before))


def _finding(stage: CostProfile, before: CostProfile) -> Finding:
    ratio, of_agent = times(stage.usd.median / before.usd.median), f" of {stage.agent}" if stage.agent else ""
    if stage.is_recent:
        rise = f"In the last hour, a run{of_agent} costs {ratio} as much as before"
    else:
        new, old = (
            _named(stage.version) or "The release with no version",
            _named(before.version) or "the release before",
        )
        rise = f"{new} costs {ratio} as much a run{of_agent} as {old}"
    reason = reason_for_runs(stage, before)
    return Finding(
        RULE.name,
        stage.service,
        f"{rise} ({dollars(stage.usd.median)} against {dollars(before.usd.median)}). {reason.sentence}",
        count=stage.runs,
        cause=reason.cause,
        subject=_subject(stage),
        version=stage.version,
        environment=stage.environment,
    )


def _named(version: str) -> str:
    return f"v{version}" if version[:1].isdigit() and "." in version else version


RULE = Rule(
    "cost_regression",
    "Cost regression",
    "A version's typical run costs at least twice as much as that of the version before.",
    "warning",
    periodic=PeriodicRule(judge, every=10),
    advice="Compare a run of each version. Roll back, or see whether the provider or the instrumentor has changed.",
    causes=COST_CAUSES,
    settings=CostRegressionSettings,
    count_label="Runs",
)
