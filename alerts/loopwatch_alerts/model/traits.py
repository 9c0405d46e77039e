"""What sets a problem's runs apart from healthy ones, and whether chance could explain it."""

from collections import Counter
from collections.abc import Collection, Sequence
from math import comb
from typing import Literal, NamedTuple

TraitKind = Literal["version", "model", "system_prompt", "tool_error", "customer"]
FALSE_CLAIM_RATE = 0.01  # at most this share of problems name any trait by chance, however many are tried
MIN_DIFFERENCE = 0.3  # between the two shares; with many runs, even a trivial difference is beyond chance
MIN_RUNS = 3
MIN_HEALTHY_RUNS = 10
# Every run has these, so one that shows none is only badly traced, and says nothing either way.
ALWAYS_PRESENT: Sequence[TraitKind] = "model", "system_prompt"


class Trait(NamedTuple):
    kind: TraitKind
    value: str


class Contrast(NamedTuple):
    """How many runs have a trait, on each side."""

    trait: Trait
    runs: int
    of_runs: int
    healthy_runs: int
    of_healthy_runs: int

    @property
    def difference(self) -> float:
        return self.runs / self.of_runs - self.healthy_runs / self.of_healthy_runs

    @property
    def chance(self) -> float:
        """Of so many of the problem's runs having it, were it unrelated: Fisher's exact test, one-sided."""
        having = self.runs + self.healthy_runs
        as_many = range(self.runs, min(having, self.of_runs) + 1)
        ways = sum(comb(self.of_runs, count) * comb(self.of_healthy_runs, having - count) for count in as_many)
        return ways / comb(self.of_runs + self.of_healthy_runs, having)


def telling_traits(troubled: Sequence[Collection[Trait]], healthy: Sequence[Collection[Trait]]) -> list[Contrast]:
    """Takes each run's traits, and returns the largest difference first."""
    ours, theirs = (Counter(trait for run in side for trait in run) for side in (troubled, healthy))
    # Bonferroni's correction. A rarer value could never be named, so it counts as no try.
    tried = [trait for trait, count in (ours + theirs).items() if count >= MIN_RUNS]
    totals = {kind: (_known(kind, troubled), _known(kind, healthy)) for kind in {trait.kind for trait in tried}}
    contrasts = (
        Contrast(trait, ours[trait], of_ours, theirs[trait], of_theirs)
        for trait in tried
        for of_ours, of_theirs in [totals[trait.kind]]
        if ours[trait] >= MIN_RUNS and of_theirs >= MIN_HEALTHY_RUNS
    )
    real = (each for each in contrasts if each.difference >= MIN_DIFFERENCE)
    telling = (each for each in real if each.chance * len(tried) <= FALSE_CLAIM_RATE)
    return sorted(telling, key=lambda each: (-each.difference, each.trait))


def _known(kind: TraitKind, runs: Sequence[Collection[Trait]]) -> int:
    return sum(any(trait.kind == kind for trait in run) for run in runs) if kind in ALWAYS_PRESENT else len(runs)
