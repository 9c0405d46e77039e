"""How much of each budget is used."""

from collections.abc import Mapping
from typing import Literal

from msgspec import Struct

from loopwatch_alerts.engine.periodic.spending import filter_of
from loopwatch_alerts.model.matchers import matches
from loopwatch_alerts.rules.budget import Budget
from loopwatch_alerts.rules.history import Spend
from loopwatch_collector.model.run import IDLE
from loopwatch_collector.runs.summary import timestamp
from loopwatch_collector.store.spend import spend_rows
from loopwatch_collector.store.totals import BUCKET
from loopwatch_dashboards.queries.pauses import obeys_orders
from loopwatch_dashboards.site import Site

BudgetState = Literal["within", "near_limit", "over", "stopped"]
GRACE = 60  # seconds after a stop order during which calls already in flight may still arrive


class SubjectUsage(Struct, frozen=True):
    """What one subject of a budget, such as one user, has spent in the current period."""

    subject: str  # empty for calls with no subject
    spend_usd: float | None  # None where no call has a price
    limit_usd: float | None
    share: float | None
    llm_calls: int
    unpriced_calls: int
    state: BudgetState


class BudgetUsage(Struct, frozen=True):
    """One budget and its subjects' spend in the current period."""

    name: str
    spend_by: str
    window: str
    since: str | None
    resets_at: str | None  # None for a window that slides
    stop: bool
    subject_count: int
    subjects: list[SubjectUsage]  # those nearest their limit first
    no_subject: SubjectUsage | None


class Budgets(Struct, frozen=True):
    budgets: list[BudgetUsage]


def budgets(site: Site, max_subjects: int, service: str = "", environment: str = "") -> Budgets:
    """`service` and `environment` select the budgets that cover them. They don't filter a budget's spend."""
    return Budgets(
        [
            _budget_usage(site, budget, max_subjects)
            for rule in site.alerting.setup.settings.custom_rules
            if (budget := rule.budget)
            if not service or matches(budget.services, service)
            if not environment or matches(budget.environments, environment)
        ]
    )


def _budget_usage(site: Site, budget: Budget, max_subjects: int) -> BudgetUsage:
    now, period = site.now, budget.period
    spending = site.alerting.spending.of(budget.query)
    spends = {key: Spend(key, name) for key, name in spending.subjects.known.items()}
    spends |= {spend.key: spend for spend in spending.at(now)}
    unattributed = spends.pop("", None)
    stopped = _stopped_keys(site, budget, spends)
    usages = [_subject_usage(budget, spend, spend.key in stopped) for spend in spends.values()]
    usages.sort(
        key=lambda usage: (usage.state == "within", -(usage.share or 0), -(usage.spend_usd or 0), usage.subject)
    )
    return BudgetUsage(
        name=budget.name,
        spend_by=budget.by,
        window=period.words,
        since=timestamp(period.start(now)),
        resets_at=None if period.slides else timestamp(period.end(now)),
        stop=budget.stops,
        subject_count=len(usages),
        subjects=usages[:max_subjects],
        no_subject=_without_limit(unattributed) if unattributed else None,
    )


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
        round(usd / limit, 6) if limit and usd is not None else None,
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
