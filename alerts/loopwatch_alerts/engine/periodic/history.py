"""The past as the store knows it, for rules over time."""

from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter

from loopwatch_alerts.engine.normals.learner import NormalLearner
from loopwatch_alerts.engine.periodic.replayed_spend import ReplayedSpend
from loopwatch_alerts.engine.periodic.spending import Spendings
from loopwatch_alerts.model.normals import WEEK
from loopwatch_alerts.rules import RULES
from loopwatch_alerts.rules.history import RunCounts, Spend, SpendQuery
from loopwatch_alerts.store.stores import Stores
from loopwatch_collector.model.cost_profile import CostProfile
from loopwatch_collector.runs.prices import PriceList
from loopwatch_collector.store.database import Row
from loopwatch_collector.store.received import ReceivedStore
from loopwatch_collector.store.totals import BUCKET

MAX_COST_READINGS = 24


class LiveHistory:
    """History up to the present. `spending` keeps its sums from one run of a rule to the next."""

    def __init__(
        self, stores: Stores, now: float, clock: Callable[[], float], spending: Spendings, learner: NormalLearner
    ) -> None:
        self._stores, self._now, self._clock, self._spending, self._learner = stores, now, clock, spending, learner

    def cost_stages(self) -> Sequence[CostProfile]:
        return self._learner.stages()

    def tallies(self, seconds: float) -> Sequence[RunCounts]:
        return _tallies(self._stores, self._now - seconds, self._now)

    def last_heard(self, seconds: float) -> Mapping[str, float]:
        # The clock is read again, or a span that has only just come would lie in the future.
        return ReceivedStore(self._stores.database).last_heard(self._now - seconds, self._clock())

    def spend(self, query: SpendQuery) -> Sequence[Spend]:
        spends = self._spending.of(query).at(self._now)
        return [spend for spend in spends if spend.key and spend.usd >= query.at_least]

    def select(self, sql: str) -> Sequence[Row]:
        return self._stores.user_sql.rows(sql)


class ReplayedHistory:
    """History up to `now`, which a backtest moves from `first` to `last`. Each query reads that whole range once."""

    def __init__(self, stores: Stores, first: float, last: float, prices: PriceList) -> None:
        self._stores, self.first, self.last, self._prices = stores, first, last, prices
        self._tallies: dict[float, list[RunCounts]] = {}
        self._spend: dict[SpendQuery, ReplayedSpend] = {}
        self._stages: dict[float, list[CostProfile]] = {}
        self.now = first

    def cost_stages(self) -> Sequence[CostProfile]:
        """Each reading takes in a week of runs, so there are only a few, and the last is at the end."""
        step = max((self.last - self.first) / MAX_COST_READINGS, BUCKET)
        at = self.last - (self.last - self.now) // step * step
        if at not in self._stages:
            self._stages[at] = self._stores.cost_profiles.by_stage(at - WEEK, at, self._stores.normals.restarts())
        return self._stages[at]

    def tallies(self, seconds: float) -> Sequence[RunCounts]:
        at = attrgetter("at")
        if seconds not in self._tallies:
            self._tallies[seconds] = sorted(_tallies(self._stores, self.first - seconds, self.last), key=at)
        every = self._tallies[seconds]
        return every[bisect_right(every, self.now - seconds - BUCKET, key=at) : bisect_right(every, self.now, key=at)]

    def last_heard(self, seconds: float) -> Mapping[str, float]:
        return {tally.service: tally.at for tally in self.tallies(seconds)}

    def spend(self, query: SpendQuery) -> Sequence[Spend]:
        return self.replayed_spend(query).at(self.now)

    def replayed_spend(self, query: SpendQuery) -> ReplayedSpend:
        if query not in self._spend:
            self._spend[query] = ReplayedSpend(self._stores, query, self._prices, self.first, self.last)
        return self._spend[query]

    def select(self, sql: str) -> Sequence[Row]:
        return self._stores.user_sql.rows(sql)


def _tallies(stores: Stores, since: float, until: float) -> list[RunCounts]:
    trouble = [name for name, rule in RULES.items() if rule.is_trouble]
    return [RunCounts(**row) for row in stores.totals.run_tallies(since, until, trouble)]
