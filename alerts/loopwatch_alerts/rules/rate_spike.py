"""A service's share of runs with a loop, a duplicate or a step limit jumps against the day before."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from loopwatch_alerts.config.policy import Policy
from loopwatch_alerts.rules.rule import Finding, Rule

TROUBLE = ("tool_loop", "duplicate_id", "duplicate_write", "step_limit")
WINDOW = 30 * 60
BASELINE = 24 * 3600
SMALLEST_BASELINE = 20  # runs; with fewer, the usual share is unknown


@dataclass(frozen=True)
class Tally:
    """The runs of one version that ended at about one time."""

    service: str
    version: str
    at: int  # Unix seconds
    runs: int
    troubled: int
    environment: str = ""


def judge_tallies(tallies: Iterable[Tally], policy: Policy) -> Iterator[Finding]:
    by_service = defaultdict(list)
    for tally in tallies:
        by_service[tally.service, tally.environment].append(tally)
    for (service, environment), history in by_service.items():
        settings = policy.tuning(service).rules.rate_spike
        cut = max(tally.at for tally in history) - WINDOW
        recent = [tally for tally in history if tally.at > cut]
        before = [tally for tally in history if cut - BASELINE < tally.at <= cut]
        (runs, troubled), (usual_runs, usual_troubled) = _totals(recent), _totals(before)
        if troubled < settings.min_runs or usual_runs < SMALLEST_BASELINE:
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


def _totals(tallies: list[Tally]) -> tuple[int, int]:
    return sum(tally.runs for tally in tallies), sum(tally.troubled for tally in tallies)


def _new_version(recent: list[Tally], before: list[Tally]) -> str:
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
    None,
    advice="Something changed: a deploy, a prompt, a model or a tool's backend. Roll back a new version.",
)
