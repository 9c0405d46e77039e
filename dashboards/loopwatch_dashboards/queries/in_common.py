"""What a problem's runs have in common, and healthy runs don't."""

from collections.abc import Sequence

from msgspec import Struct

from loopwatch_alerts.diagnosis.quotes import system_prompt_change
from loopwatch_alerts.model.amounts import plural
from loopwatch_alerts.model.traits import MIN_HEALTHY_RUNS, MIN_RUNS, Contrast, Trait, TraitKind, telling_traits
from loopwatch_alerts.store.run_traits import Sample, SampledRun
from loopwatch_collector.extract.messages import Message
from loopwatch_collector.extract.subjects import ALIASES
from loopwatch_collector.runs.content import RunContent
from loopwatch_collector.runs.summary import timestamp
from loopwatch_dashboards.queries.problems import RankedProblem
from loopwatch_dashboards.site import Site

MAX_RUN_SPANS = 2000  # a longer run is not loaded for its prompt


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
    change: str | None = None  # how its system prompt differs from that healthy run's, while both are stored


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
        [_shared(site, contrast, sample) for contrast in found],
        "" if found else _why_none(sample),
        len(sample.troubled),
        len(sample.healthy),
        timestamp(sample.since),
        timestamp(min(sample.until, site.now)),
    )


def _shared(site: Site, contrast: Contrast, sample: Sample) -> SharedTrait:
    trait, runs, of_runs, healthy, of_healthy = contrast
    examples = _example(sample.troubled, trait, has_it=True), _example(sample.healthy, trait, has_it=False)
    share, healthy_share = runs / of_runs, healthy / of_healthy
    change = _prompt_change(site, trait.value, *examples) if trait.kind == "system_prompt" else None
    return SharedTrait(*trait, runs, of_runs, share, healthy, of_healthy, healthy_share, *examples, change)


def _prompt_change(site: Site, checksum: str, trace_id: str, healthy_trace_id: str) -> str | None:
    """A checksum says nothing to a reader."""
    before, after = _first_prompt(site, healthy_trace_id), _first_prompt(site, trace_id, checksum)
    return system_prompt_change(before, after) if before and after else None


def _first_prompt(site: Site, trace_id: str, checksum: str | None = None) -> list[Message] | None:
    for run in site.stores.runs.load([trace_id], site.alerting.setup.prices, MAX_RUN_SPANS).runs:
        is_wanted = any(trace.trace_id == trace_id for trace in run.traces)
        for turn in run.turns if is_wanted else ():
            if turn.model.prefix and checksum in (None, turn.model.prefix.system_checksum):
                return RunContent(run, site.stores.spans.content_of).input(turn)
    return None


def _example(runs: Sequence[SampledRun], trait: Trait, *, has_it: bool) -> str:
    return next(run.trace_id for run in runs if (trait in run.traits) == has_it)


def _why_none(sample: Sample) -> str:
    if len(sample.troubled) < MIN_RUNS:
        return f"It has too few runs to tell: {len(sample.troubled)}, and it takes at least {MIN_RUNS}."
    if len(sample.healthy) < MIN_HEALTHY_RUNS:
        return f"There are too few healthy runs to compare with: {plural(len(sample.healthy), 'run')}."
    return "No version, model, system prompt, tool error or customer clearly sets its runs apart from healthy ones."
