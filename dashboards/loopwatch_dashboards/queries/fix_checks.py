"""Whether a fix worked: how often runs had a problem before it was resolved, and how often since."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from msgspec import Struct

from loopwatch_alerts.model.alert import Alert
from loopwatch_alerts.model.amounts import plural
from loopwatch_alerts.model.problems import ProblemStatus
from loopwatch_alerts.rules import RULES, cost_per_trace
from loopwatch_alerts.store.problem_runs import VersionRuns
from loopwatch_collector.runs.blind_spots import OF_TOOL_CALLS
from loopwatch_collector.runs.summary import rfc3339
from loopwatch_collector.store.upkeep import DAY
from loopwatch_dashboards.queries.alerts import find_alert
from loopwatch_dashboards.queries.overview import coverage_of
from loopwatch_dashboards.queries.problems import RankedProblem
from loopwatch_dashboards.queries.scope import QueryScope
from loopwatch_dashboards.queries.significance import clean_runs_needed
from loopwatch_dashboards.site import Site

Verdict = Literal[
    "fixed", "too_few_runs", "came_back", "moved", "tool_not_called", "blind", "settings", "no_earlier_runs", "no_rate"
]
TITLES: dict[Verdict, str] = {
    "fixed": "The fix holds",
    "too_few_runs": "Too few runs to tell",
    "came_back": "It came back",
    "moved": "It may have taken another form",
    "tool_not_called": "The tool is no longer called",
    "blind": "A new blind spot may hide it",
    "settings": "Quiet because of the settings",
    "no_earlier_runs": "Nothing to compare with",
    "no_rate": "It has no rate",
}
# Counting from the first alert instead would make a problem that happened once look common.
LOOK_BACK = 7 * DAY  # from the last alert before the resolution
MAX_NAMED_VERSIONS = 3
HIDING_COST = "no_usage", "no_price", "no_model_spans", "unread_model_spans"


class Rate(Struct, frozen=True):
    """Of the `runs` that could have had the problem, `affected` did."""

    affected: int = 0
    runs: int = 0
    versions: list[str] = []


class FixCheck(Struct, frozen=True):
    """What the runs since a problem's resolution show."""

    verdict: Verdict
    title: str
    summary: str
    caveats: list[str] = []
    tool: str | None = None  # where only the runs that called it are counted
    before: Rate = Rate()
    since: Rate = Rate()
    more_runs_needed: int | None = None


@dataclass(frozen=True)
class _Sides:
    """The runs that are compared, by version."""

    before: list[VersionRuns]  # of the versions that had the problem
    since: list[VersionRuns]  # of later versions, if any has run
    outdated: list[VersionRuns]  # since, of versions that were not given the fix
    has_new_version: bool


def fix_check(site: Site, problem: RankedProblem) -> FixCheck | None:
    """None unless the problem is resolved, or has come back."""
    status = problem.status
    if not status.resolution or not (status.state == "resolved" or status.regression):
        return None
    alert = find_alert(site, problem.summary.latest_alert_id)
    if not alert.trace_id:
        return FixCheck("no_rate", TITLES["no_rate"], "This problem is about a service over time, and not single runs.")
    store, resolved_at = site.stores.problem_runs, status.resolution.at
    earlier = store.earlier_alerts(alert.problem_id, resolved_at)
    wanted_from = (earlier.last_began or resolved_at) - LOOK_BACK
    # Runs outlast their alerts by up to a day, and would then pass for healthy ones.
    kept_from = max(site.size_limit.cut_at("facts"), site.now - site.facts_days * DAY)
    counted_from = max(wanted_from, kept_from)
    counted = store.by_version(alert, _rules_like(alert.rule), counted_from, resolved_at, site.now)
    sides = _sides(counted, earlier.versions)
    # A call of an unknown tool never runs, so nothing tells which runs could have made it.
    is_by_tool = 2 * sum(each.affected_callers for each in counted) >= sum(each.affected for each in counted)
    tool = alert.tool if is_by_tool else None
    before, since = _rate(sides.before, tool), _rate(sides.since, tool)
    needed = clean_runs_needed(before.affected, before.runs) if before.affected else 0
    why_quiet = _why_settings_keep_it_quiet(site, status, alert)
    # In an old version alone, a regression says nothing against the fix.
    is_back = since.affected or (status.regression and not any(each.affected for each in sides.outdated))
    verdict: Verdict = "came_back" if is_back else "settings" if why_quiet else _verdict(sides, before, since, needed)
    hiding = _new_blind_spots(site, alert, counted_from, resolved_at) if verdict == "fixed" else []
    verdict = "blind" if hiding else verdict
    more = needed - since.runs if verdict == "too_few_runs" else None
    caveats = [*filter(None, [why_quiet]), *hiding, *_caveats(sides, tool)]
    if not why_quiet and not site.alerting.setup.policy.judges_as(alert.policy):
        caveats.append("The settings have changed since its last alert, which may also keep it quiet.")
    if kept_from > wanted_from:
        caveats.append(f"Runs from before {rfc3339(int(kept_from) * 10**9)[:10]} are no longer kept.")
    summary = _summary(verdict, sides, before, since, tool) + (f" It needs about {more:,} more." if more else "")
    return FixCheck(verdict, TITLES[verdict], summary, caveats, tool, before, since, more)


def _rules_like(name: str) -> list[str]:
    """A loop that is reworded is another rule's loop, and no fix."""
    chart = name in RULES and RULES[name].chart
    return [other for other, rule in RULES.items() if rule.chart == chart] if chart else [name]


def _sides(counted: Sequence[VersionRuns], troubled: set[str]) -> _Sides:
    """A version is old if it had the problem, or was running before one that did."""
    in_order = list(dict.fromkeys(each.version for each in counted))
    last_troubled = max((place for place, version in enumerate(in_order) if version in troubled), default=0)
    running_before = {each.version for each in counted if not each.is_since}
    old = troubled | running_before.intersection(in_order[:last_troubled])
    before = [each for each in counted if not each.is_since and each.version in troubled]
    since = [each for each in counted if each.is_since]
    if new := [each for each in since if each.version not in old]:
        return _Sides(before, new, [each for each in since if each.version in old], has_new_version=bool(troubled))
    return _Sides(before, since, [], has_new_version=False)


def _rate(counted: Sequence[VersionRuns], tool: str | None) -> Rate:
    runs = sum(each.callers + each.affected - each.affected_callers if tool else each.runs for each in counted)
    return Rate(sum(each.affected for each in counted), runs, _versions(counted))


def _versions(counted: Sequence[VersionRuns]) -> list[str]:
    return [each.version for each in counted if each.version]


def _why_settings_keep_it_quiet(site: Site, status: ProblemStatus, alert: Alert) -> str:
    setup = site.alerting.setup
    if alert.rule not in setup.rules or not setup.policy.tuning(alert.service, alert.tool).is_on(alert.rule):
        return "Its rule is now off, so no run can have it."
    if status.clearing:
        return "A change of settings cleared it. The agent may still do the same, so quiet runs show no fix."
    return ""


def _new_blind_spots(site: Site, alert: Alert, since: float, resolved_at: float) -> list[str]:
    """Those that could hide this problem. One that was there before did not."""
    is_about_repeats = alert.rule in RULES and RULES[alert.rule].chart
    kinds = OF_TOOL_CALLS if is_about_repeats else HIDING_COST if alert.rule == cost_per_trace.RULE.name else ()
    after = QueryScope(alert.service, alert.environment, resolved_at, site.now)
    if not (spots := [spot for spot in coverage_of(site, after).blind_spots if spot.kind in kinds]):
        return []
    before = QueryScope(alert.service, alert.environment, since, resolved_at, is_fixed=True)
    known = {(spot.kind, spot.models) for spot in coverage_of(site, before).blind_spots}
    return [spot.problem for spot in spots if (spot.kind, spot.models) not in known]


def _verdict(sides: _Sides, before: Rate, since: Rate, needed: int) -> Verdict:
    if not before.affected:
        return "no_earlier_runs"
    if since.runs >= needed:
        return "moved" if _has_moved(sides) else "fixed"
    runs_before, runs_since = _rate(sides.before, None).runs, _rate(sides.since, None).runs
    is_unused = not since.runs and runs_since >= clean_runs_needed(before.runs, runs_before)
    return "tool_not_called" if is_unused else "too_few_runs"


def _has_moved(sides: _Sides) -> bool:
    """Whether like alerts have gained at least half of the share of runs that the problem had."""
    before, since = _rate(sides.before, None), _rate(sides.since, None)
    earlier, later = (sum(each.with_other_cause for each in side) for side in (sides.before, sides.since))
    return later / since.runs - earlier / before.runs >= before.affected / before.runs / 2


def _summary(verdict: Verdict, sides: _Sides, before: Rate, since: Rate, tool: str | None) -> str:
    when = f"since {since.versions[0]}" if sides.has_new_version and since.versions else "since it was resolved"
    if verdict == "tool_not_called":
        runs_before, runs_since = _rate(sides.before, None).runs, _rate(sides.since, None).runs
        return (
            f"0 of {plural(runs_since, 'run')} {when} called `{tool}`, against {_percent(before.runs, runs_before)}. "
            "If you did not remove the tool, the problem has not been put to the test."
        )
    counted = f"{_share(since, tool)} {when}"
    if not before.affected:
        return f"{counted}. No earlier run with the problem is kept."
    return f"{counted}, against {_percent(before.affected, before.runs)} ({before.affected:,} of {before.runs:,})."


def _caveats(sides: _Sides, tool: str | None) -> Iterator[str]:
    if sides.outdated:
        outdated = _rate(sides.outdated, tool)
        yield (
            f"Older versions have also run since ({_listed(outdated.versions)}), and are counted apart: "
            f"{_share(outdated, tool)} had the problem."
        )
    elif not sides.has_new_version and sides.before and (versions := _versions(sides.since)):
        yield f"No new version has run since: these runs are of {_listed(versions)}."
    if others := sum(each.with_other_cause for each in sides.since):
        yield f"{plural(others, 'run')} since raised an alert of the same kind, with another cause."
    if running := sum(each.running for each in sides.since):
        yield f"Not counted yet: {plural(running, 'run')} that may still be going."


def _share(rate: Rate, tool: str | None) -> str:
    return f"{rate.affected:,} of {plural(rate.runs, 'run')}" + (f" that called `{tool}`" if tool else "")


def _percent(part: int, whole: int) -> str:
    percent = 100 * part / whole
    if percent < 0.01:
        return "under 0.01%"
    return "over 99%" if 99 < percent < 100 else f"{percent:.0f}%" if percent >= 10 else f"{percent:.2g}%"


def _listed(versions: Sequence[str]) -> str:
    more = len(versions) - MAX_NAMED_VERSIONS
    return (", ".join(versions[:MAX_NAMED_VERSIONS]) or "unnamed") + (f" and {more:,} more" if more > 0 else "")
