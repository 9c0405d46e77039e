"""Each subject's spend at any moment of a backtest."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate

from loopwatch_alerts.engine.periodic.spending import Subjects, filter_of
from loopwatch_alerts.model.matchers import matches
from loopwatch_alerts.rules.history import Spend, SpendQuery
from loopwatch_alerts.store.stores import Stores
from loopwatch_collector.extract.subjects import read_subjects
from loopwatch_collector.model.facts import SpanFacts, Subject
from loopwatch_collector.model.run import Trace
from loopwatch_collector.runs.attribution import attribute_turns
from loopwatch_collector.runs.prices import PriceList
from loopwatch_collector.store.database import Row, chunks
from loopwatch_collector.store.spend import NAMES, spend_rows
from loopwatch_collector.store.totals import BUCKET

TRACES_AT_ONCE = 100  # with their content
NOBODY = Subject("", "")


class ReplayedSpend:
    def __init__(self, stores: Stores, query: SpendQuery, prices: PriceList, first: float, last: float) -> None:
        self._query, since = query, query.period.start(first)
        rows = (
            spend_rows(stores.database, filter_of(query), since, last, "minute")
            if query.by in NAMES
            else list(_from_spans(stores, query, prices, since))
        )
        subjects = Subjects(query, stores.seal)
        by_key: dict[str, list[Row]] = defaultdict(list)
        for row in sorted(rows, key=lambda row: row["part"]):
            by_key[subjects.key_in(row)].append(row)
        self.calls_with_no_subject = sum(row["calls"] for row in by_key.pop("", ()))
        self._subjects = [
            _Subject(subjects.added_up(key, own), own)
            for key, own in by_key.items()
            if sum(row["usd"] for row in own) >= query.at_least
        ]

    def at(self, now: float) -> list[Spend]:
        since = self._query.period.start(now)
        return [spend for each in self._subjects if (spend := each.between(since, now, self._query.at_least))]


class _Subject:
    def __init__(self, whole: Spend, rows: Sequence[Row]) -> None:
        self._whole, self._minutes = whole, [row["part"] for row in rows]
        self._sums = [list(accumulate((row[name] for row in rows), initial=0)) for name in ("usd", "calls", "unpriced")]

    def between(self, since: float, until: float, at_least: float) -> Spend | None:
        first, last = bisect_right(self._minutes, since - BUCKET), bisect_right(self._minutes, until)
        usd, calls, unpriced = (sums[last] - sums[first] for sums in self._sums)
        if not calls or usd < at_least:
            return None
        return replace(self._whole, usd=round(usd, 10), calls=calls, unpriced=unpriced)


def _from_spans(stores: Stores, query: SpendQuery, prices: PriceList, since: float) -> Iterator[Row]:
    """Facts hold an attribute only from when a budget named it, so it is also read from what content is left."""
    done: set[str] = set()
    for some in chunks(stores.totals.trace_ids(max(since, 0)), TRACES_AT_ONCE):
        runs = stores.runs.load([trace_id for trace_id in some if trace_id not in done], prices).runs
        traces = {trace.trace_id: trace for run in runs for trace in run.traces if trace.trace_id not in done}
        done.update(traces)
        read = {
            (span.trace_id, span.span_id): read_subjects(span.attributes, span.resource, [query.by])
            for span in stores.spans.content_of(traces)
        }
        for row in (row for trace in traces.values() for row in _calls_of(trace, query.by, read)):
            if matches(query.services, row["service"]) and matches(query.environments, row["environment"]):
                yield row


def _calls_of(trace: Trace, by: str, read: dict[tuple[str, str], tuple[Subject, ...]]) -> Iterator[Row]:
    def subjects_of(span: SpanFacts) -> Sequence[Subject]:
        return [each for each in span.subjects if each.attribute == by] or read.get((span.trace_id, span.span_id), ())

    for turn, subjects in zip(trace.turns, attribute_turns(trace, subjects_of), strict=True):
        subject = subjects[0] if subjects else NOBODY
        yield {
            "key": subject.key,
            "subject": subject.name,
            "service": turn.span.service,
            "environment": turn.span.environment,
            "part": turn.span.received // BUCKET * BUCKET,
            "usd": turn.cost or 0.0,
            "calls": 1,
            "unpriced": turn.unpriced,
        }
