"""What a run costs in each version of a service, and what could be saved."""

from typing import Literal

from msgspec import Struct

from loopwatch_alerts.model.amounts import dollars, plural
from loopwatch_alerts.rules.limits import COST_CAUSES
from loopwatch_collector.identity.prefixes import describe_change
from loopwatch_collector.runs.summary import timestamp
from loopwatch_collector.runs.task_costs import LARGE_RESULT
from loopwatch_collector.store import run_costs as stored
from loopwatch_collector.store.database import Row
from loopwatch_dashboards.queries.cost import hit_rate_of
from loopwatch_dashboards.queries.scope import PAGE_SIZE, QueryScope
from loopwatch_dashboards.queries.series import Totals
from loopwatch_dashboards.site import Site

VERSIONS_OF_SERVICE, MAX_SOURCES = 5, 5
MIN_UNEXAMINED = 0.00005  # dollars; less is rounding
Kind = Literal["cache_miss", "large_result", "loop"]
# Each kind's title, how it is worked out, and the change to make.
TEXTS: dict[Kind, tuple[str, str, str]] = {
    "cache_miss": (
        "Prefixes that missed the cache",
        "The tokens that a call repeated from the call before and the cache did not serve, at what they cost above "
        "the cached price. Large results and wasted calls are left out.",
        COST_CAUSES["cache_miss"].advice,
    ),
    "large_result": (
        "Large results that were sent again",
        f"What results of about {LARGE_RESULT:,} tokens or more cost in each prompt after the first that held them, "
        "estimated from how the prompt grew. Wasted calls are left out.",
        COST_CAUSES["large_result"].advice,
    ),
    "loop": (
        "Loops and duplicates",
        "The model calls that an alert names as spent on repeats, each once. This is the figure for Wasted.",
        "Make the change that each problem names, or add the guard, which ends a loop as it begins.",
    ),
}


class RunFigures(Struct, frozen=True):
    """What the runs of one version cost."""

    version: str
    runs: int  # that have finished
    unpriced_runs: int  # with at least one call that has no price
    typical_usd: float | None  # the median
    costly_usd: float | None  # the 95th percentile
    cache_hit_rate: float | None
    first_run_at: str | None
    last_run_at: str | None


class VersionCost(Struct, frozen=True):
    """One row of the cost page's table of versions."""

    service: str
    environment: str
    figures: RunFigures


class ExampleRun(Struct, frozen=True):
    trace_id: str
    usd: float


class SavingSource(Struct, frozen=True):
    """One service's part of a saving, at one tool or at one place where its prompt changes."""

    service: str
    tool: str | None
    prefix_change: str | None
    problem_id: str | None
    usd: float
    runs: int
    examples: list[ExampleRun]  # the one that would save most and the latest, with what each would save


class Saving(Struct, frozen=True):
    cause: Kind
    title: str
    usd: float | None  # None where nothing could be examined
    method: str
    advice: str
    unknown: list[str]  # what the figure leaves out
    sources: list[SavingSource]  # the largest


class RunCosts(Struct, frozen=True):
    """Of the runs that lie wholly within a range. No dollar is in two savings."""

    versions: list[VersionCost]
    version_count: int
    savings: list[Saving]
    savings_usd: float | None


def run_costs(site: Site, scope: QueryScope, totals: Totals) -> RunCosts:
    """`totals` are those of the same scope."""
    rows = stored.by_version(site.stores.database, scope.traces, site.now, VERSIONS_OF_SERVICE, PAGE_SIZE)
    names = "runs", "unreported", "unpriced", "examined_usd", "first_miss_usd"
    sums = {name: rows[0][f"all_{name}"] if rows else 0 for name in names}
    unknown = _unknown(sums, totals)
    unreported = [f"{plural(sums['unreported'], 'run')} with no cache figure"] if sums["unreported"] else []
    if sums["first_miss_usd"] >= MIN_UNEXAMINED:
        unreported.append(
            f"the first call of each run, where up to {dollars(sums['first_miss_usd'])} more could be saved if runs "
            "follow each other within minutes and begin with the same text"
        )
    is_priced = sums["examined_usd"] > 0
    savings = [
        _of_prompts(site, scope, "cache_miss", is_priced and sums["unreported"] < sums["runs"], unreported + unknown),
        _of_prompts(site, scope, "large_result", is_priced, unknown),
        _of_loops(site, scope, totals),
    ]
    known = [saving.usd for saving in savings if saving.usd is not None]
    return RunCosts(
        [VersionCost(row["service"], row["environment"], run_figures(row)) for row in rows],
        rows[0]["all_versions"] if rows else 0,
        savings,
        round(sum(known), 10) if known else None,
    )


def run_figures(row: Row) -> RunFigures:
    typical, costly = row["spread"] if row["priced_runs"] else (None, None)
    times = timestamp(row["first"]), timestamp(row["last"])
    return RunFigures(row["version"], row["runs"], row["unpriced_runs"], typical, costly, hit_rate_of(row), *times)


def _unknown(sums: Row, totals: Totals) -> list[str]:
    unknown = [f"{plural(sums['unpriced'], 'run')} with calls that have no price"] if sums["unpriced"] else []
    if (rest := (totals.spend_usd or 0) - sums["examined_usd"]) >= MIN_UNEXAMINED:
        unknown.append(
            f"{dollars(rest)} of the spend, which is in runs that reach outside this range or filter, are still being "
            "judged, only made embeddings, or were stored by an earlier release"
        )
    return unknown


def _of_prompts(site: Site, scope: QueryScope, kind: Kind, is_known: bool, unknown: list[str]) -> Saving:
    if not is_known:
        return _saving(kind, None, unknown, [])
    rows = stored.savings(site.stores.database, scope.traces, kind, MAX_SOURCES)
    sources = [
        _source(row, tool=row["what"])
        if kind == "large_result"
        else _source(row, change=describe_change(row["what"]) if row["what"] else None)
        for row in rows
    ]
    return _saving(kind, round(rows[0]["all_usd"], 10) if rows else 0.0, unknown, sources)


def _of_loops(site: Site, scope: QueryScope, totals: Totals) -> Saving:
    wasteful = site.stores.waste.by_problem(scope.traces, MAX_SOURCES) if totals.wasted_usd else []
    sources = [_source(row, tool=row["what"] or None, problem_id=row["problem_id"]) for row in wasteful]
    unknown = [f"{plural(totals.unpriced_wasted, 'wasted call')} with no price"] if totals.unpriced_wasted else []
    return _saving("loop", None if totals.spend_usd is None else totals.wasted_usd, unknown, sources)


def _saving(kind: Kind, usd: float | None, unknown: list[str], sources: list[SavingSource]) -> Saving:
    title, method, advice = TEXTS[kind]
    return Saving(kind, title, usd, method, advice, unknown, sources)


def _source(
    row: Row, tool: str | None = None, change: str | None = None, problem_id: str | None = None
) -> SavingSource:
    examples = [ExampleRun(trace_id, round(usd, 10)) for trace_id, usd in dict(row["examples"]).items()]
    return SavingSource(row["service"], tool, change, problem_id, round(row["usd"], 10), row["runs"], examples)
