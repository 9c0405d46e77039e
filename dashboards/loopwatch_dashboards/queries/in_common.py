"""What a problem's runs have in common, and healthy runs don't."""

from collections.abc import Sequence

from msgspec import Struct

from loopwatch_alerts.model.amounts import plural
from loopwatch_alerts.model.traits import MIN_HEALTHY_RUNS, MIN_RUNS, Contrast, Trait, TraitKind, telling_traits
from loopwatch_alerts.store.run_traits import Sample, SampledRun
from loopwatch_collector.extract.subjects import ALIASES
from loopwatch_collector.runs.summary import timestamp
from loopwatch_dashboards.queries.problems import RankedProblem
from loopwatch_dashboards.site import Site


class SharedTrait(Struct, frozen=True):
    """Something that far more of the problem's runs have than healthy ones."""

    kind: TraitKind
    value: str  # for a tool's error the tool's name, and for a system prompt its checksum
    runs: int
    of_runs: int
    share: float
    healthy_runs: int
    of_healthy_runs: int
    healthy_share: float
    trace_id: str  # one of the problem's that has it
    healthy_trace_id: str  # a healthy one that doesn't


class InCommon(Struct, frozen=True):
    """A problem's runs beside healthy ones. Where either are many, a random sample stands for them."""

    traits: list[SharedTrait]
    note: str  # why there are none
    runs: int
    healthy_runs: int
    from_at: str | None
    to_at: str | None


def in_common(site: Site, problem: RankedProblem) -> InCommon | None:
    """None for a problem that is not about runs, such as a spent budget."""
    latest = next(iter(site.stores.alerts.by_id([problem.summary.latest_alert_id]).values()), None)
    if not (latest and latest.trace_id):
        return None
    attributes = [each for each in site.alerting.setup.settings.budgeted if each not in ALIASES]
    sample = site.stores.run_traits.sample(latest, attributes)
    found = telling_traits(*([run.traits for run in side] for side in (sample.troubled, sample.healthy)))
    return InCommon(
        [_shared(contrast, sample) for contrast in found],
        "" if found else _why_none(sample),
        len(sample.troubled),
        len(sample.healthy),
        timestamp(sample.since),
        timestamp(min(sample.until, site.now)),
    )


def _shared(contrast: Contrast, sample: Sample) -> SharedTrait:
    trait, runs, of_runs, healthy, of_healthy = contrast
    examples = _example(sample.troubled, trait, has_it=True), _example(sample.healthy, trait, has_it=False)
    return SharedTrait(*trait, runs, of_runs, runs / of_runs, healthy, of_healthy, healthy / of_healthy, *examples)


def _example(runs: Sequence[SampledRun], trait: Trait, *, has_it: bool) -> str:
    return next(run.trace_id for run in runs if (trait in run.traits) == has_it)


def _why_none(sample: Sample) -> str:
    if len(sample.troubled) < MIN_RUNS:
        return f"It has too few runs to tell: {len(sample.troubled)}, and it takes at least {MIN_RUNS}."
    if len(sample.healthy) < MIN_HEALTHY_RUNS:
        return f"There are too few healthy runs to compare with: {plural(len(sample.healthy), 'run')}."
    return "No version, model, system prompt, tool error or customer clearly sets its runs apart from healthy ones."
