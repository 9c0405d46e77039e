"""Stores spans from the past as if each had been received when it ended, so pages and retention go by that time."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

from loopwatch_collector.ingest.receiver import Receiver
from loopwatch_collector.ingest.screening import ErasureScreen
from loopwatch_collector.model.facts import SpanFacts
from loopwatch_collector.store.database import DAY_MS, Database, ms
from loopwatch_collector.store.imported import known_spans
from loopwatch_collector.store.live_twins import traces_sent_live
from loopwatch_collector.store.pieces import PieceDictionary
from loopwatch_collector.store.rows import EncodedSpans, Stamp
from loopwatch_collector.store.spans import SpanStore
from loopwatch_collector.store.upkeep import Cutoffs


class SpanImporter:
    """It stores nothing twice, nothing that was erased, and nothing that retention would delete at once."""

    def __init__(
        self, receiver: Receiver, database: Database, spans: SpanStore, after_insert: Callable[[int], None]
    ) -> None:
        self._receiver, self._database, self._spans, self._after_insert = receiver, database, spans, after_insert
        self._screen, self._dictionary = ErasureScreen(spans.erasures), PieceDictionary()

    def store(self, body: bytes, now: float, cutoffs: Cutoffs) -> Counter[str]:
        """Counts the spans as `added`, `known`, `too_old` or `erased`. Of the first two, some are `without_content`."""
        request = self._receiver.read_imported(body)
        stamp = _own_times(request.read_facts(), ms(now))
        with self._spans.erasures.inserting:
            [screened] = self._screen.screen([request], now)
            counts = Counter(erased=screened.refused)
            for rows in screened.rows:
                counts.update(self._insert(rows, stamp, cutoffs))
        self._after_insert(request.size)
        return counts

    def _insert(self, rows: EncodedSpans, stamp: Stamp, cutoffs: Cutoffs) -> Counter[str]:
        """Content is looked for apart from facts, so an import under a longer retention adds what one left out."""
        facts, counts = rows.read_facts(), Counter[str]()
        known = known_spans(self._database, {span.trace_id for span in facts})
        sent_live = known.live_traces | traces_sent_live(self._database, facts)
        new_facts: dict[int, list[int]] = defaultdict(list)  # indexes, by day
        new_content: dict[int, list[int]] = defaultdict(list)
        for index, span in enumerate(facts):
            at, ids = stamp(span), (span.trace_id, span.span_id)
            if span.trace_id in sent_live:  # more spans would count twice, or raise an alert that is told
                counts["known"] += 1
                continue
            if at < cutoffs.facts:
                counts["too_old"] += 1
                continue
            counts["known" if ids in known.with_facts else "added"] += 1
            if ids not in known.with_facts:
                new_facts[at // DAY_MS].append(index)
            if at < cutoffs.content:
                counts["without_content"] += 1
            elif rows.contents and ids not in known.with_content:
                new_content[at // DAY_MS].append(index)
        for day in sorted(new_facts.keys() | new_content.keys()):
            of_day = rows.only(new_facts[day], with_content=False), rows.only(new_content[day], with_content=True)
            self._spans.insert_imported(*of_day, stamp, day, self._dictionary)
        return counts


def _own_times(spans: Sequence[SpanFacts], now_ms: int) -> Stamp:
    """A log record may have no time, and then takes its trace's end."""
    ends = {span.trace_id: span.end for span in sorted(spans, key=lambda span: span.end)}
    return lambda span: min((span.end or ends[span.trace_id]) // 10**6, now_ms)
