"""How much of each budget is used."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Literal, get_args

from msgspec import Struct

from loopwatch_alerts.engine.periodic.spending import filter_of
from loopwatch_alerts.model.matchers import matches
from loopwatch_alerts.rules.budget import Budget
from loopwatch_alerts.rules.history import Spend
from loopwatch_collector.model.run import IDLE
from loopwatch_collector.runs.summary import timestamp
from loopwatch_collector.store.database import Row
from loopwatch_collector.store.run_list import Subquery
from loopwatch_collector.store.spend import NAMES, first_call_with, spend_rows, traces_of_subject
from loopwatch_collector.store.totals import BUCKET
from loopwatch_dashboards.queries.errors import NotFound
from loopwatch_dashboards.queries.pauses import obeys_orders
from loopwatch_dashboards.queries.scope import QueryScope
from loopwatch_dashboards.site import Site

BudgetState = Literal["within", "near_limit", "over", "stopped"]
GRACE = 60  # seconds after a stop order during which calls already in flight may still arrive


class SubjectUsage(Struct, frozen=True):
    """What one subject of a budget, such as one user, has spent in a period."""

    subject: str  # empty for calls with no subject
    spend_usd: float | None  # None where no call has a price
    limit_usd: float | None
    share: float | None
    llm_calls: int
    unpriced_calls: int
    state: BudgetState


class BudgetUsage(Struct, frozen=True):
    """One budget and its subjects' spend in one period, under today's limits."""

    name: str
    spend_by: str
    window: str
    services: tuple[str, ...]  # the patterns that it covers; none means all
    environments: tuple[str, ...]
    since: str | None
    until: str | None  # None for now
    counted_since: str | None  # where earlier calls of the period may have come before the budget did
    resets_at: str | None  # None for a window that slides
    warn_at: float
    stop: bool
    subject_count: int
    subjects_by_state: dict[BudgetState, int]
    subjects: list[SubjectUsage]  # those nearest their limit first
    no_subject: SubjectUsage | None


class Budgets(Struct, frozen=True):
    budgets: list[BudgetUsage]


def budgets(site: Site, scope: QueryScope, limit: int, offset: int = 0) -> Budgets:
    """The budgets that cover the scope's service and environment, which don't filter a budget's spend."""
    return Budgets(
        [
            budget_usage(site, scope, budget, limit, offset)
            for budget in _all_budgets(site)
            if not scope.service or matches(budget.services, scope.service)
            if not scope.environment or matches(budget.environments, scope.environment)
        ]
    )


def find_budget(site: Site, name: str) -> Budget:
    if budget := next((budget for budget in _all_budgets(site) if budget.name == name), None):
        return budget
    raise NotFound("The settings have no such budget.")


def budget_usage(site: Site, scope: QueryScope, budget: Budget, limit: int, offset: int = 0) -> BudgetUsage:
    """As it stood at the end of the range."""
    period, is_past, at = budget.period, scope.until < site.now, min(site.now, scope.until)
    since, spending = period.start(at), site.alerting.spending.of(budget.query)
    spends = {key: Spend(key, name) for key, name in spending.subjects.known.items()}
    if is_past:
        spends |= {spend.key: spend for spend, _ in _read_spends(site, budget, since, at)}
    else:
        spends |= {spend.key: spend for spend in spending.at(at)}
    unattributed = spends.pop("", None)
    stopped = set() if is_past else _stopped_keys(site, budget, spends)
    usages = [_subject_usage(budget, spend, spend.key in stopped) for spend in spends.values()]
    usages.sort(
        key=lambda usage: (usage.state == "within", -(usage.share or 0), -(usage.spend_usd or 0), usage.subject)
    )
    states = Counter(usage.state for usage in usages)
    return BudgetUsage(
        name=budget.name,
        spend_by=budget.by,
        window=period.words,
        services=budget.services,
        environments=budget.environments,
        since=timestamp(since),
        until=timestamp(scope.end) if is_past else None,
        counted_since=_counted_since(site, budget, since) if unattributed else None,
        resets_at=None if period.slides else timestamp(period.end(at)),
        warn_at=budget.warn_at,
        stop=budget.stops,
        subject_count=len(usages),
        subjects_by_state={state: states[state] for state in get_args(BudgetState)},
        subjects=usages[offset : offset + limit],
        no_subject=_without_limit(unattributed) if unattributed else None,
    )


def subjects_traces(site: Site, scope: QueryScope, name: str, subject: str) -> Subquery:
    """The traces that spent for one subject of a budget, also where only a digest of its name is stored."""
    budget = find_budget(site, name)
    spends = _read_spends(site, budget, scope.since, scope.until)
    own = [row for spend, rows in spends if budget.name_of(spend) == subject for row in rows]
    return traces_of_subject(filter_of(budget.query), own)


def _all_budgets(site: Site) -> list[Budget]:
    return [budget for rule in site.alerting.setup.settings.custom_rules if (budget := rule.budget)]


def _read_spends(site: Site, budget: Budget, since: float, until: float) -> Iterable[tuple[Spend, list[Row]]]:
    """Each subject's spend with its rows, for a time other than the present period, whose sums are kept."""
    subjects = site.alerting.spending.of(budget.query).subjects
    by_key: dict[str, list[Row]] = defaultdict(list)
    for row in spend_rows(site.stores.database, filter_of(budget.query), since, until, "slice"):
        by_key[subjects.key_in(row)].append(row)
    return [(subjects.added_up(key, rows), rows) for key, rows in by_key.items()]


def _counted_since(site: Site, budget: Budget, since: float) -> str | None:
    """An attribute is read from spans only once a budget names it."""
    if budget.by in NAMES:
        return None
    first = first_call_with(site.stores.database, budget.by) or site.now
    return timestamp(first) if first > since else None


def _stopped_keys(site: Site, budget: Budget, spends: Mapping[str, Spend]) -> set[str]:
    """The subjects that have really stopped: they have an order, a guard that obeys it, and no new spend."""
    now, own = site.now, ("budget", budget.name)
    orders = (order for order in site.stores.orders.in_force(now) if (order.kind, order.by) == own)
    ordered_at = {key: order.created for order in orders for key in order.keys if key in spends}
    if not ordered_at:
        return set()
    obeys, subjects = obeys_orders(site, min(ordered_at.values())), site.alerting.spending.of(budget.query).subjects
    recent = spend_rows(site.stores.database, filter_of(budget.query), now - IDLE, now + BUCKET, "minute")
    latest = {subjects.key_in(row): row["first"] for row in sorted(recent, key=lambda row: row["first"])}
    return {key for key, at in ordered_at.items() if obeys(spends[key].service) and latest.get(key, 0) < at + GRACE}


def _subject_usage(budget: Budget, spend: Spend, is_stopped: bool) -> SubjectUsage:
    usd, limit = _known_usd(spend), budget.limit_of(spend)
    return SubjectUsage(
        budget.name_of(spend),
        usd,
        limit,
        round(usd / limit, 10) if limit and usd is not None else None,
        spend.calls,
        spend.unpriced,
        "stopped" if is_stopped else _state(budget, spend),
    )


def _state(budget: Budget, spend: Spend) -> BudgetState:
    if budget.is_over(spend):
        return "over"
    return "near_limit" if budget.is_near(spend) else "within"


def _without_limit(spend: Spend) -> SubjectUsage:
    return SubjectUsage("", _known_usd(spend), None, None, spend.calls, spend.unpriced, "within")


def _known_usd(spend: Spend) -> float | None:
    return None if spend.unpriced and not spend.usd else spend.usd
