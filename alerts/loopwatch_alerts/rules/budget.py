"""Budgets: a limit on what each subject may spend in a period, with a warning as it gets close."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from loopwatch_alerts.model.alert import Severity
from loopwatch_alerts.model.amounts import dollars_beside, plural
from loopwatch_alerts.model.periods import Period
from loopwatch_alerts.rules.history import Spend, SpendQuery
from loopwatch_alerts.rules.rule import BudgetRefusal, Finding, PeriodicContext
from loopwatch_collector.model.orders import key_of

NEAR_LIMIT = "near_limit"  # the cause of a warning


@dataclass(frozen=True)
class Budget:
    """A custom rule with `spend_by`. Its subjects are the values of that attribute, such as each user."""

    name: str
    by: str
    period: Period
    default: float | None  # dollars; None where only the subjects in `limits` have one
    limits: Mapping[str, float]
    warn_at: float  # a share of the limit; at 1 there is no warning
    stops: bool
    services: tuple[str, ...]
    environments: tuple[str, ...]
    severity: Severity
    advice: str

    @property
    def query(self) -> SpendQuery:
        lowest = min([*self.limits.values(), *([] if self.default is None else [self.default])])
        at_least = lowest * self.warn_at - 1e-9
        return SpendQuery(self.by, self.period, at_least, self.services, self.environments, tuple(self.limits))

    def name_of(self, spend: Spend) -> str:
        return spend.name or f"#{spend.key[:10]}"

    def limit_of(self, spend: Spend) -> float | None:
        return self.limits.get(spend.name, self.default) if spend.name else self.default

    def is_over(self, spend: Spend) -> bool:
        return (limit := self.limit_of(spend)) is not None and spend.usd > limit

    def is_near(self, spend: Spend) -> bool:
        limit = self.limit_of(spend)
        return self.warn_at < 1 and limit is not None and 0 < round(limit * self.warn_at, 10) <= spend.usd


class BudgetJudge:
    """Checks a budget. It remembers what it has reported, since spend in a sliding window can hover at a limit."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._over: set[str] = set()  # keys; one is removed only when its spend drops below the warning level
        self._warned: dict[str, float] = {}  # when each key was warned
        self._since = 0.0
        self._findings: dict[tuple[object, ...], Finding] = {}  # thousands may be over, and few change

    def __call__(self, moment: PeriodicContext) -> Iterator[Finding]:
        budget, since = self._budget, self._budget.period.start(moment.now)
        spends = [
            spend for spend in moment.history.spend(budget.query) if budget.is_over(spend) or budget.is_near(spend)
        ]
        if not budget.period.slides and since != self._since:
            self._over, self._since = set(), since
        self._over = {spend.key for spend in spends if budget.is_over(spend) or spend.key in self._over}
        self._warned = {key: at for key, at in self._warned.items() if at >= since}
        known, self._findings, until = self._findings, {}, budget.period.end(moment.now)
        for spend in spends:
            subject, cause = budget.name_of(spend), None if spend.key in self._over else NEAR_LIMIT
            opened = moment.open_since.get(subject)
            is_of_this_period = opened is not None and (budget.period.slides or opened >= since)
            continues = is_of_this_period and moment.open_causes.get(subject) == cause
            if cause and not continues and spend.key in self._warned:
                continue
            if cause:
                self._warned.setdefault(spend.key, moment.now)
            inputs = spend, cause, opened is not None and not continues, until
            self._findings[inputs] = finding = known.get(inputs) or self._finding(*inputs)
            yield finding

    def _finding(self, spend: Spend, cause: str | None, is_new: bool, until: float) -> Finding:
        budget = self._budget
        subject, limit, is_over = budget.name_of(spend), budget.limit_of(spend) or 0, budget.is_over(spend)
        share = "above" if is_over else f"{int(100 * spend.usd / limit + 1e-6)}% of"
        unpriced = f", not counting {plural(spend.unpriced, 'unpriced call')}" if spend.unpriced else ""
        spent = dollars_beside(spend.usd, limit, budget.warn_at)
        return Finding(
            budget.name,
            spend.service,
            f"The {budget.by} {subject} spent {spent} in {budget.period.words}, "
            f"{share} the limit of {dollars_beside(limit, limit)}{unpriced}.",
            cause=cause,
            severity="warning" if cause and budget.severity == "critical" else budget.severity,
            subject=subject,
            environment=spend.environments[0] if len(spend.environments) == 1 else "",
            cost_usd=spend.usd,
            advice=budget.advice,
            replaces_open=is_new,
            refusal=self._refusal(spend, until) if is_over and budget.stops else None,
        )

    def _refusal(self, spend: Spend, until: float) -> BudgetRefusal:
        budget = self._budget
        # An order names one environment, so a pattern stands for those in which the subject has spent.
        named = {*spend.environments, *(pattern for pattern in budget.environments if "*" not in pattern)} - {""}
        is_everywhere = not budget.environments or "*" in budget.environments
        environments = ("",) if is_everywhere else tuple(sorted(named))
        plain_key = key_of(budget.by, spend.name) if spend.is_named_in_spans else ""
        return BudgetRefusal(budget.by, spend.key, plain_key, budget.services, environments, until)
