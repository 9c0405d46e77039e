"""How much of each budget is used."""

from collections.abc import Mapping
from typing import Literal

from msgspec import Struct

from loopwatch_alerts.engine.lifecycle.incidents import IDLE
from loopwatch_alerts.engine.periodic.spending import filter_of
from loopwatch_alerts.model.matchers import matches
from loopwatch_alerts.rules.budget import Budget
from loopwatch_alerts.rules.history import Spend
from loopwatch_collector.runs.summary import timestamp
from loopwatch_collector.store.spend import spend_rows
from loopwatch_collector.store.totals import BUCKET
from loopwatch_dashboards.queries.pauses import obeys_orders
from loopwatch_dashboards.site import Site

State = Literal["within", "near_limit", "over", "stopped"]
OVERSHOOT = 60  # seconds after an order in which the calls that were under way may still arrive


class Use(Struct, frozen=True):
    subject: str  # empty for the calls that have none
    spend_usd: float | None  # None where no call has a price
    limit_usd: float | None
    share: float | None
    llm_calls: int
    unpriced_calls: int
    state: State


class BudgetUse(Struct, frozen=True):
    name: str
    spend_by: str
    window: str
    since: str | None
    resets_at: str | None  # None for a window that slides
    stop: bool
    subject_count: int
    subjects: list[Use]  # those nearest their limit first
    no_subject: Use | None


class Budgets(Struct, frozen=True):
    budgets: list[BudgetUse]


def budgets(site: Site, most_subjects: int, service: str = "", environment: str = "") -> Budgets:
    """A service or an environment chooses the budgets that cover it. Each is still shown whole."""
    return Budgets(
        [
            _use_of(site, budget, most_subjects)
            for rule in site.alerting.setup.settings.custom_rules
            if (budget := rule.budget)
            if not service or matches(budget.services, service)
            if not environment or matches(budget.environments, environment)
        ]
    )


def _use_of(site: Site, budget: Budget, most_subjects: int) -> BudgetUse:
    now, period = site.now, budget.period
    spending = site.alerting.spending.of(budget.query)
    spends = {key: Spend(key, name) for key, name in spending.subjects.known.items()}
    spends |= {spend.key: spend for spend in spending.at(now)}
    nobody = spends.pop("", None)
    stopped = _stopped(site, budget, spends)
    uses = [_use(budget, spend, spend.key in stopped) for spend in spends.values()]
    uses.sort(key=lambda use: (use.state == "within", -(use.share or 0), -(use.spend_usd or 0), use.subject))
    return BudgetUse(
        name=budget.name,
        spend_by=budget.by,
        window=period.words,
        since=timestamp(period.start(now)),
        resets_at=None if period.slides else timestamp(period.end(now)),
        stop=budget.stops,
        subject_count=len(uses),
        subjects=uses[:most_subjects],
        no_subject=_without_limit(nobody) if nobody else None,
    )


def _stopped(site: Site, budget: Budget, spends: Mapping[str, Spend]) -> set[str]:
    """The keys of the subjects that are under an order, have a guard to obey it, and are not still spending."""
    now, own = site.now, ("budget", budget.name)
    orders = (order for order in site.stores.orders.in_force(now) if (order.kind, order.by) == own)
    ordered_at = {key: order.created for order in orders for key in order.keys if key in spends}
    if not ordered_at:
        return set()
    obeys, subjects = obeys_orders(site, min(ordered_at.values())), site.alerting.spending.of(budget.query).subjects
    recent = spend_rows(site.stores.database, filter_of(budget.query), now - IDLE, now + BUCKET, "minute")
    latest = {subjects.key_in(row): row["first"] for row in sorted(recent, key=lambda row: row["first"])}
    return {key for key, at in ordered_at.items() if obeys(spends[key].service) and latest.get(key, 0) < at + OVERSHOOT}


def _use(budget: Budget, spend: Spend, is_stopped: bool) -> Use:
    usd, limit = _known_usd(spend), budget.limit_of(spend)
    return Use(
        budget.name_of(spend),
        usd,
        limit,
        round(usd / limit, 6) if limit and usd is not None else None,
        spend.calls,
        spend.unpriced,
        "stopped" if is_stopped else _state(budget, spend),
    )


def _state(budget: Budget, spend: Spend) -> State:
    if budget.is_over(spend):
        return "over"
    return "near_limit" if budget.is_near(spend) else "within"


def _without_limit(spend: Spend) -> Use:
    return Use("", _known_usd(spend), None, None, spend.calls, spend.unpriced, "within")


def _known_usd(spend: Spend) -> float | None:
    return None if spend.unpriced and not spend.usd else spend.usd
