"""The past as the store knows it, for rules over time."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import attrgetter

from loopwatch_alerts.model.matchers import as_regex
from loopwatch_alerts.rules import RULES
from loopwatch_alerts.rules.history import Spend, SpendQuery, Tally
from loopwatch_alerts.store.stores import Stores
from loopwatch_collector.store.database import Row
from loopwatch_collector.store.received import ReceivedStore
from loopwatch_collector.store.totals import BUCKET


class LiveHistory:
    """Up to now."""

    def __init__(self, stores: Stores, now: float, clock: Callable[[], float]) -> None:
        self._stores, self._now, self._clock = stores, now, clock

    def tallies(self, seconds: float) -> Sequence[Tally]:
        return _tallies(self._stores, self._now - seconds, self._now)

    def last_heard(self, seconds: float) -> Mapping[str, float]:
        # The clock is read again, or a span that has only just come would lie in the future.
        return ReceivedStore(self._stores.database).last_heard(self._now - seconds, self._clock())

    def spend(self, query: SpendQuery) -> Sequence[Spend]:
        return list(_spend_at(self._now, query, _spend_by_minute(self._stores, query, self._now, self._now)))

    def select(self, sql: str) -> Sequence[Row]:
        return self._stores.user_sql.rows(sql)


class ReplayedHistory:
    """Up to `now`, which a backtest moves from `first` to `last`. Each question reads the store once for all of it."""

    def __init__(self, stores: Stores, first: float, last: float) -> None:
        self._stores, self._first, self._last = stores, first, last
        self._tallies: dict[float, list[Tally]] = {}
        self._spend: dict[SpendQuery, list[Row]] = {}
        self.now = first

    def tallies(self, seconds: float) -> Sequence[Tally]:
        at = attrgetter("at")
        if seconds not in self._tallies:
            self._tallies[seconds] = sorted(_tallies(self._stores, self._first - seconds, self._last), key=at)
        every = self._tallies[seconds]
        return every[bisect_right(every, self.now - seconds - BUCKET, key=at) : bisect_right(every, self.now, key=at)]

    def last_heard(self, seconds: float) -> Mapping[str, float]:
        return {tally.service: tally.at for tally in self.tallies(seconds)}

    def spend(self, query: SpendQuery) -> Sequence[Spend]:
        if query not in self._spend:
            self._spend[query] = _spend_by_minute(self._stores, query, self._first, self._last)
        return list(_spend_at(self.now, query, self._spend[query]))

    def select(self, sql: str) -> Sequence[Row]:
        return self._stores.user_sql.rows(sql)


def _tallies(stores: Stores, since: float, until: float) -> list[Tally]:
    trouble = [name for name, rule in RULES.items() if rule.is_trouble]
    return [Tally(**row) for row in stores.totals.run_tallies(since, until, trouble)]


def _spend_by_minute(stores: Stores, query: SpendQuery, first: float, last: float) -> list[Row]:
    """Enough for every window that ends between `first` and `last`."""
    scope = {"service": as_regex(query.services), "environment": as_regex(query.environments)}
    return stores.totals.spend(query.by, first - query.window, last, query.above, scope)


def _spend_at(now: float, query: SpendQuery, rows: list[Row]) -> Iterator[Spend]:
    for row in rows:
        minutes = zip(*row["by_minute"], strict=True)
        spent = sum(usd for minute, usd in minutes if now - query.window - BUCKET < minute <= now)
        if spent > query.above:
            yield Spend(row["subject"], spent, row["top_service"], row["only_environment"])
