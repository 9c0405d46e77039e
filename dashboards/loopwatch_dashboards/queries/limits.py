"""The limits on one run that are in force for each service, and what they were learned from."""

from typing import Literal

from msgspec import Struct

from loopwatch_alerts.model.amounts import dollars
from loopwatch_alerts.model.normals import USD, Normal, Normals, ServiceNormals
from loopwatch_alerts.rules.cost_per_trace import CostSettings
from loopwatch_alerts.rules.limits import LimitSettings, limit_in_force
from loopwatch_alerts.rules.llm_calls_per_trace import ModelCallSettings
from loopwatch_collector.model.cost_profile import MIN_RUNS
from loopwatch_collector.runs.summary import timestamp
from loopwatch_collector.store.cost_profiles import Place
from loopwatch_dashboards.queries.scope import PAGE_SIZE
from loopwatch_dashboards.site import Site

MAX_AGENTS = 20  # of one service; those with most runs
Source = Literal["learned", "default", "fixed", "off"]


class UsualRuns(Struct, frozen=True):
    """The runs that a normal has been learned from, so far. Amounts are in their limit's unit."""

    runs: int
    first_run_at: str | None
    last_run_at: str | None
    typical: float
    p95: float


class LimitRow(Struct, frozen=True):
    """One rule's limit for a service, or for one of its root agents."""

    rule: str
    unit: Literal["usd", "calls"]
    agent: str | None  # None: any, or where others are named, a run whose root span has not come yet
    value: float | None  # None where the rule is off
    source: Source
    is_held_back: bool
    told_once_below: float | None
    stops_at: float | None
    note: str
    usual: UsualRuns | None


class ServiceLimits(Struct, frozen=True):
    service: str
    environment: str
    restarted_at: str | None  # when someone last had it learned anew
    limits: list[LimitRow]


class LimitPage(Struct, frozen=True):
    """Services that keep passing a learned limit come first."""

    limits: list[ServiceLimits]
    limit_count: int  # services, once for each environment


def known_places(site: Site, normals: Normals) -> set[Place]:
    """A service has no normal until one of its runs has finished without a loop."""
    return {*normals.by_place, *((row["service"], row["environment"]) for row in site.stores.browse.services())}


def page_of_limits(
    site: Site, service: str = "", environment: str = "", offset: int = 0, limit: int = PAGE_SIZE
) -> LimitPage:
    normals, restarts = site.stores.normals.all(), site.stores.normals.restarts()
    places = [each for each in known_places(site, normals) if service in ("", each[0]) and environment in ("", each[1])]
    places.sort(key=lambda place: (not _is_outgrown(normals.by_place.get(place)), place not in normals.by_place, place))
    shown = [
        ServiceLimits(*place, timestamp(restarts.get(place, 0)), _limits_of(site, normals, place))
        for place in places[offset : offset + limit]
    ]
    return LimitPage(shown, len(places))


def _is_outgrown(stored: ServiceNormals | None) -> bool:
    limits = (limit for normal in (stored.by_agent.values() if stored else ()) for limit in normal.limits.values())
    return any(limit.is_learned and (limit.is_held_back or limit.told_once_below) for limit in limits)


def _limits_of(site: Site, normals: Normals, place: Place) -> list[LimitRow]:
    by_agent = normals.by_place.get(place, ServiceNormals(*place)).by_agent
    agents = sorted(filter(None, by_agent), key=lambda agent: -by_agent[agent].usual.runs)[:MAX_AGENTS]
    tuning, rows = site.alerting.setup.policy.tuning(place[0]), []
    for agent in (*sorted(agents), ""):
        for kind in (CostSettings, ModelCallSettings):
            settings: LimitSettings = tuning.settings(kind.measure.rule, kind)
            rows.append(_row(settings, tuning.is_on(kind.measure.rule), normals, place, agent, by_agent.get(agent)))
    return rows


def _row(
    settings: LimitSettings, is_on: bool, normals: Normals, place: Place, agent: str, own: Normal | None
) -> LimitRow:
    measure, (limit, normal, stops_at) = settings.measure, limit_in_force(settings, normals, *place, agent)
    about = measure.rule, measure.key, agent or None
    if not is_on:
        return LimitRow(*about, None, "off", False, None, None, "", None)

    def amount(value: float) -> str:
        return dollars(value) if measure is USD else f"{value:,.0f} calls"

    source: Source = "fixed" if settings.fixed else "learned" if limit.is_learned else "default"
    notes = []
    if source == "default" and normal and normal.limits[measure.key].is_learned:
        source = "fixed"
        notes.append(f"stop: true keeps the default. To use the learned limit, write {measure.key}: auto.")
    elif source == "default":
        notes.append(f"It holds until {MIN_RUNS} runs have finished{' with a price' if measure is USD else ''}.")
    if limit.is_held_back:
        notes.append("It is held back: the runs call for a higher limit, but one at most doubles in four weeks.")
    if limit.told_once_below > limit.value:
        notes.append(f"Of the runs between this and {amount(limit.told_once_below)}, one a week tells a channel.")
    stop = max(stops_at or 0, limit.value) if settings.stop else None
    if stop:
        notes.append(f"A run is stopped at {amount(stop)}.")
    usual = None
    if (basis := normal or own) and (spread := measure.spread(basis.usual)).runs:
        times = timestamp(basis.usual.first), timestamp(basis.usual.last)
        usual = UsualRuns(spread.runs, *times, spread.median, spread.p95)
    told_once_below = limit.told_once_below if limit.told_once_below > limit.value else None
    return LimitRow(*about, limit.value, source, limit.is_held_back, told_once_below, stop, " ".join(notes), usual)
