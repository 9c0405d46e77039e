"""A service's share of runs with a loop, a duplicate or a step limit jumps against the day before."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from pydantic import Field

from loopwatch_alerts.rules.history import RunCounts
from loopwatch_alerts.rules.rule import Finding, PeriodicContext, PeriodicRule, Rule
from loopwatch_alerts.rules.tuning import RuleSettings

WINDOW = 30 * 60  # seconds
BASELINE = 24 * 3600
MIN_BASELINE_RUNS = 20  # with fewer, the usual share is unknown


class RateSpikeSettings(RuleSettings):
    factor: float = Field(3.0, gt=1)
    min_runs: int = Field(5, ge=1)  # fewer troubled runs than this is chance
    min_share: float = Field(0.05, gt=0, le=1)


def judge(moment: PeriodicContext) -> Iterator[Finding]:
    if not moment.open_since and not moment.after_trouble:
        return  # a spike can only begin with new trouble, and a day of tallies is costly to read
    active = moment.history.last_heard(WINDOW)
    by_service = defaultdict(list)
    for tally in moment.history.tallies(WINDOW + BASELINE):
        if tally.service in active:
            by_service[tally.service, tally.environment].append(tally)
    for (service, environment), history in by_service.items():
        settings = moment.policy.tuning(service).settings(RULE.name, RateSpikeSettings)
        cut = max(tally.at for tally in history) - WINDOW
        recent = [tally for tally in history if tally.at > cut]
        before = [tally for tally in history if cut - BASELINE < tally.at <= cut]
        (runs, troubled), (usual_runs, usual_troubled) = _totals(recent), _totals(before)
        if troubled < settings.min_runs or usual_runs < MIN_BASELINE_RUNS:
            continue
        share, usual = troubled / runs, usual_troubled / usual_runs
        if share >= settings.min_share and share >= settings.factor * usual:
            version = _new_version(recent, before)
            summary = (
                f"{troubled} of {runs} runs ({share:.0%}) looped, ran a call twice or hit a step limit in 30 minutes, "
                f"against {usual:.1%} the day before{f'; version {version} is new' if version else ''}."
            )
            yield Finding(
                RULE.name,
                service,
                summary,
                count=troubled,
                subject=f"{service} {environment}",
                version=version,
                environment=environment,
            )


def _totals(tallies: list[RunCounts]) -> tuple[int, int]:
    return sum(tally.runs for tally in tallies), sum(tally.troubled for tally in tallies)


def _new_version(recent: list[RunCounts], before: list[RunCounts]) -> str:
    """The most troubled version, unless it already ran most of the day."""
    troubled: Counter[str] = Counter()
    for tally in recent:
        troubled[tally.version] += tally.troubled
    version = troubled.most_common(1)[0][0]
    earlier_runs = _totals([tally for tally in before if tally.version == version])[0]
    return version if 2 * earlier_runs < _totals(before)[0] else ""


RULE = Rule(
    "rate_spike",
    "Rate spike",
    "A service's share of troubled runs jumps against the day before.",
    "critical",
    periodic=PeriodicRule(judge, every=15),
    advice="Something changed: a deploy, a prompt, a model or a tool's backend. Roll back a new version.",
    settings=RateSpikeSettings,
    count_label="Troubled runs",
)
