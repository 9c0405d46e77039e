"""Each subject's spend in a period, kept up to date by reading only the hours that have changed."""

import math
import threading
from collections import defaultdict
from collections.abc import Collection, Iterable

from cachetools import LRUCache

from loopwatch_alerts.model.matchers import as_regex
from loopwatch_alerts.rules.history import Spend, SpendQuery
from loopwatch_alerts.store.stores import Stores
from loopwatch_collector.identity.sealing import Seal
from loopwatch_collector.model.orders import key_of
from loopwatch_collector.store.database import Row
from loopwatch_collector.store.spend import SpendFilter, spend_rows
from loopwatch_collector.store.totals import BUCKET

MAX_SLICES = 100  # to name in one query
MAX_BUDGETS = 256


class Spendings:
    """The sums of each budget, which the rules and the pages share."""

    def __init__(self, stores: Stores) -> None:
        self._stores, self._lock = stores, threading.Lock()
        self._kept: LRUCache[tuple[SpendQuery, str], Spending] = LRUCache(MAX_BUDGETS)

    def of(self, query: SpendQuery) -> "Spending":
        key = query, self._stores.seal.subject_key(key_of(query.by, query.by))  # keys change with the secret
        with self._lock:
            if key not in self._kept:
                self._kept[key] = Spending(self._stores, query)
            return self._kept[key]


class Spending:
    def __init__(self, stores: Stores, query: SpendQuery) -> None:
        self._stores, self._query = stores, query
        self.subjects = Subjects(query, stores.seal)
        self._asked_at = math.inf
        self._lock = threading.Lock()
        self._versions: dict[int, int] = {}  # of each slice, when it was read
        self._first_calls: dict[int, float] = {}  # when the first call that counts in each slice was received
        self._keys: dict[int, set[str]] = {}
        self._rows: dict[str, dict[int, list[Row]]] = defaultdict(dict)  # by key and slice
        self._spends: dict[str, Spend] = {}

    def at(self, now: float) -> Collection[Spend]:
        """Calls with no subject are under the empty key."""
        with self._lock:
            # Two threads can come in another order than they read the clock in.
            self._update(self._asked_at if 0 < self._asked_at - now < BUCKET else now)
            return list(self._spends.values())

    def _update(self, now: float) -> None:
        since, versions = self._query.period.start(now), self._stores.totals.slice_versions()
        stale = {each for each, _ in versions.items() ^ self._versions.items()}
        stale |= {each for each, first in self._first_calls.items() if first < since}
        if now < self._asked_at or len(stale) > MAX_SLICES:
            self._replace(set(self._keys), self._read(since, now))
        elif stale:
            self._replace(stale, self._read(since, now, stale))
        self._asked_at, self._versions = now, versions

    def _read(self, since: float, now: float, slices: Collection[int] = ()) -> list[Row]:
        # A call can be received after `now` was read, and a receiver's clock can be a little ahead.
        return spend_rows(self._stores.database, filter_of(self._query), since, now + BUCKET, "slice", slices)

    def _replace(self, slices: set[int], rows: list[Row]) -> None:
        before: dict[tuple[str, int], list[Row]] = {}
        for each in slices:
            self._first_calls.pop(each, None)
            before |= {(key, each): self._rows[key].pop(each) for key in self._keys.pop(each, ())}
        after: dict[tuple[str, int], list[Row]] = defaultdict(list)
        for row in rows:
            after[self.subjects.key_in(row), row["part"]].append(row)
        for (key, each), own in after.items():
            self._rows[key][each] = own
            self._keys.setdefault(each, set()).add(key)
            self._first_calls[each] = min(self._first_calls.get(each, math.inf), *(row["first"] for row in own))
        for key in {place[0] for place in (*before, *after) if before.get(place) != after.get(place)}:
            if self._rows[key]:
                self._spends[key] = self.subjects.added_up(
                    key, [row for some in self._rows[key].values() for row in some]
                )
            else:
                del self._rows[key], self._spends[key]


def filter_of(query: SpendQuery) -> SpendFilter:
    return SpendFilter(query.by, as_regex(query.services), as_regex(query.environments))


class Subjects:
    """A subject goes by its sealed key, which is all that an agent with content off tells of it."""

    def __init__(self, query: SpendQuery, seal: Seal) -> None:
        self._by, self._seal = query.by, seal
        self.known = {self._key_of(name): name for name in query.known_names}

    def key_in(self, row: Row) -> str:
        """By the name where there is one, so that such spend outlasts a change of the secret."""
        return (
            self._key_of(row["subject"]) if row["subject"] else str(row["key"] and self._seal.subject_key(row["key"]))
        )

    def added_up(self, key: str, rows: Iterable[Row]) -> Spend:
        by_service: dict[str, float] = defaultdict(float)
        calls = unpriced = 0
        name, environments = "", set()
        for row in rows:
            by_service[row["service"]] += row["usd"]
            calls += row["calls"]
            unpriced += row["unpriced"]
            name = name or row["subject"]
            environments.add(row["environment"])
        usd, service = round(sum(by_service.values()), 10), max(sorted(by_service), key=by_service.__getitem__)
        shown = name or self.known.get(key, "")
        return Spend(key, shown, usd, calls, unpriced, service, tuple(sorted(environments)), bool(name))

    def _key_of(self, name: str) -> str:
        return self._seal.subject_key(key_of(self._by, name))
