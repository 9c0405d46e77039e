"""A version's typical run costs much more than the version before. With one version, the last hour is compared."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple

from pydantic import Field

from loopwatch_alerts.model.amounts import dollars
from loopwatch_alerts.model.normals import DAY, WEEK
from loopwatch_alerts.patterns.overspend import reason_for_runs
from loopwatch_alerts.rules.limits import COST_CAUSES, times
from loopwatch_alerts.rules.rule import Finding, PeriodicContext, PeriodicRule, Rule
from loopwatch_alerts.rules.tuning import RuleSettings
from loopwatch_collector.model.cost_profile import MIN_RUNS, CostProfile

HOUR = 3600
# Standard errors. Costs have long tails and the rule looks again and again, so a doubled median alone is often chance.
MIN_CERTAINTY, MIN_CERTAINTY_OF_RECENT = 4.3, 5
MIN_CONVERSATIONS = 3
STAYS_OPEN = 0.5  # an open alert lasts while this share of the rise that opens one is left
MAX_UNPRICED_GAP = 0.1  # a price that was missing before is no rise


class CostRegressionSettings(RuleSettings):
    factor: float = Field(2.0, gt=1)


class Step(NamedTuple):
    """A stage, and the one that it is compared with."""

    stage: CostProfile
    before: CostProfile
    latest: CostProfile  # the stage that has run last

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
        of_agents = [step for own in agents for step in _steps(own)]
        yield from of_agents
        # A version that has renamed its agents can only be compared as a whole.
        compared = {step.stage.version for step in of_agents if not step.stage.is_recent}
        whole = _steps(by_agent[""])
        yield from (step for step in whole if not (agents and (step.stage.is_recent or step.stage.version in compared)))


def _steps(stages: Sequence[CostProfile]) -> Iterator[Step]:
    """Recent runs are compared with the earlier ones of their version, and those with the version before."""
    earlier: dict[str, CostProfile] = {}
    for stage in stages:
        before = earlier.get(stage.version) if stage.is_recent else next(reversed(earlier.values()), None)
        if before and stage.usd.runs:
            yield Step(stage, before, max(stages, key=attrgetter("last")))
        if stage.usd.runs >= MIN_RUNS and not stage.is_recent:
            earlier[stage.version] = stage


def judge(moment: PeriodicContext) -> Iterator[Finding]:
    rises = defaultdict(list)
    for step in steps_of(moment.history.cost_stages()):
        if _is_a_rise(step, moment):
            rises[_subject(step.stage)].append(step)
    for of_version in rises.values():
        yield _finding(*max(of_version, key=attrgetter("extra_usd"))[:2])


def _subject(stage: CostProfile) -> str:
    return json.dumps([stage.service, stage.environment, stage.version], ensure_ascii=False)


def _is_a_rise(step: Step, moment: PeriodicContext) -> bool:
    stage, before, latest = step
    settings = moment.policy.tuning(stage.service).settings(RULE.name, CostRegressionSettings)
    is_running = latest.version == stage.version or latest.last <= stage.last + HOUR
    if moment.open_since and _subject(stage) in moment.open_since:
        # It lasts while the runs are costly, under whichever version.
        lately = stage if is_running else latest
        return lately.usd.median / before.usd.median - 1 >= STAYS_OPEN * (settings.factor - 1)
    has_enough = stage.usd.runs >= MIN_RUNS and stage.conversations >= MIN_CONVERSATIONS
    return is_running and has_enough and step.ratio >= settings.factor and _is_news(stage, before, settings, moment)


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
    error = math.sqrt(variance * (1 / stage.conversations + 1 / before.conversations))
    return stage.log_mean - before.log_mean > error * (MIN_CERTAINTY_OF_RECENT if stage.is_recent else MIN_CERTAINTY)


def _finding(stage: CostProfile, before: CostProfile) -> Finding:
    ratio, of_agent = times(stage.usd.median / before.usd.median), f" of {stage.agent}" if stage.agent else ""
    if stage.is_recent:
        time = "the last hour" if stage.last - stage.first <= HOUR else f"the last {stage.runs} runs"
        rise = f"In {time}, a run{of_agent} costs {ratio} as much as before"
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
    return f"v{version}" if re.fullmatch(r"\d+|\d+\..*", version) else version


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
