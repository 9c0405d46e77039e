"""The long runs that the engine follows: which spans are theirs, and when each is judged whole again."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from loopwatch_alerts.engine.evaluation.window import REACH, Window
from loopwatch_alerts.patterns.redeliveries import Sighting
from loopwatch_alerts.store.notes import Notes
from loopwatch_collector.model.facts import SpanFacts
from loopwatch_collector.model.run import Trace
from loopwatch_collector.runs.joining import CONVERSATION, RUN_IDLE_TIMEOUT
from loopwatch_collector.store.database import Database
from loopwatch_collector.store.runs import KnownKeys

MAX_SPANS = 150_000  # in all windows together
MAX_REACH = 16 * REACH
# A review takes time in proportion to the run's size, so a run earns its next one by growing or by waiting.
CREDIT_A_SPAN, CREDIT_A_SECOND, DOUBTED_CREDIT_A_SECOND = 2, 2, 2000
NEVER = float("-inf")


def own_keys(traces: Iterable[Trace]) -> set[str]:
    return {key for trace in traces for key in trace.own_keys}


@dataclass(eq=False)
class LongRun:
    """Its times are steady ones, unless they say otherwise."""

    trace_id: str  # any of its traces, by which to load it
    touched_at: float
    size: int = 0  # spans, at the last review
    reviewed_at: float = NEVER
    unreviewed: int = 0
    is_doubted: bool = True
    unjudged_since: float = float("inf")  # the time received of the first span that no window has judged
    failures: int = 0
    reach: int = REACH
    window: Window | None = None  # None while only a review can judge it
    stored_keys: KnownKeys = field(default_factory=KnownKeys)
    trace_ids: set[str] = field(default_factory=set)
    late_trace_ids: set[str] = field(default_factory=set)  # with spans that came too late for the window
    keys: set[str] = field(default_factory=set)
    end: int = 0

    @property
    def is_settled(self) -> bool:
        return not self.unreviewed and not self.is_doubted

    @property
    def next_reach(self) -> int:
        """Calls come late where many run side by side, and a longer window then saves reviews."""
        return min(2 * self.reach, MAX_REACH) if self.window and self.window.was_too_short else self.reach

    def add(self, facts: Sequence[SpanFacts]) -> None:
        new, late = self.window.add(facts) if self.window else (facts, ())
        self.unreviewed += len(new)
        self.late_trace_ids.update(span.trace_id for span in late)
        self.unjudged_since = min([self.unjudged_since, *(span.received for span in late)])

    def lose_window(self) -> None:
        self.window, self.is_doubted = None, True

    def is_idle(self, steady: float) -> bool:
        return steady - self.touched_at > RUN_IDLE_TIMEOUT / 1e9

    def is_due(self, steady: float) -> bool:
        rate = DOUBTED_CREDIT_A_SECOND if self.is_doubted else CREDIT_A_SECOND
        credit = CREDIT_A_SPAN * self.unreviewed + rate * (steady - self.reviewed_at)
        return not self.is_settled and (credit >= self.size or self.is_idle(steady))


@dataclass
class Meanwhile:
    """What the ticks did during a review."""

    traces: dict[str, tuple[LongRun, float]] = field(default_factory=dict)  # with the time received of what was new
    alerts: set[str] = field(default_factory=set)
    judged_whole: set[str] = field(default_factory=set)  # traces
    sighted: set[Sighting] = field(default_factory=set)


class LongRuns:
    def __init__(self, database: Database, steady: float) -> None:
        self.all: set[LongRun] = set()
        self.meanwhile: Meanwhile | None = None
        self._by_trace: dict[str, LongRun] = {}
        self._by_key: dict[str, LongRun] = {}
        self._notes = Notes(database, "long_runs", set[str])
        self._saved = self._notes.get("unsettled") or set()
        for trace_id in self._saved:
            self._index(LongRun(trace_id, steady, trace_ids={trace_id}))

    def of_trace(self, trace_id: str) -> LongRun | None:
        return self._by_trace.get(trace_id)

    def joined_by(self, traces: Iterable[Trace]) -> dict[str, LongRun]:
        """By trace id. A trace may join a run through an earlier one of these, as a hand-written loop's turns do."""
        joined: dict[str, LongRun] = {}
        new_keys: dict[str, LongRun] = {}
        for trace in sorted(traces, key=lambda each: each.start) if self._by_key else ():
            sharing = (
                owner
                for key in trace.keys
                if (owner := self._by_key.get(key) or new_keys.get(key))
                if not (key[0] == CONVERSATION and owner.window and owner.window.totals.is_of_others(trace))
            )
            if long_run := next((each for each in sharing if trace.start - each.end <= RUN_IDLE_TIMEOUT), None):
                joined[trace.trace_id] = long_run
                new_keys |= dict.fromkeys(own_keys([trace]), long_run)
        return joined

    def leave_to_review(self, traces: Sequence[Trace], since: Mapping[str, float], steady: float) -> None:
        """These are of a run that is too long for a tick to load."""
        long_run = LongRun(traces[0].trace_id, steady, end=max(trace.end for trace in traces))
        long_run.keys = own_keys(traces) - self._by_key.keys()
        self._index(long_run)
        for trace in traces:
            self.touch(long_run, trace.trace_id, since[trace.trace_id], steady)

    def doubt(self, traces: Sequence[Trace], now: float, steady: float) -> None:
        """Asks for a review of a long run that has no new span itself."""
        owners = self.among(trace.trace_id for trace in traces)
        for owner in owners:
            owner.is_doubted = True
        if not owners:
            self.leave_to_review(traces, {trace.trace_id: now for trace in traces}, steady)

    def touch(self, long_run: LongRun, trace_id: str, received: float, steady: float) -> None:
        """One of its traces has new spans."""
        long_run.touched_at = steady
        long_run.trace_ids.add(trace_id)
        self._by_trace[trace_id] = long_run
        if not long_run.window:
            long_run.is_doubted, long_run.unjudged_since = True, min(long_run.unjudged_since, received)
        if self.meanwhile:
            self.meanwhile.traces.setdefault(trace_id, (long_run, received))

    def follow(self, long_run: LongRun, window: Window) -> None:
        """From now on it gets the spans of the window's live traces, and of those that share their ids."""
        self.drop(long_run)
        live = window.live_traces
        long_run.trace_ids = {trace.trace_id for trace in live}
        long_run.keys = own_keys(live)
        long_run.stored_keys = long_run.stored_keys.only_of(live, window.totals.run_id)
        long_run.end = max(trace.end for trace in live)
        self._index(long_run)

    def replace(self, old: Collection[LongRun], windows: Iterable[Window], keys: KnownKeys, steady: float) -> set[str]:
        """Their runs were judged whole. Returns the traces that they stood for, of which some may not have been."""
        for each in old:
            self.drop(each)
        touched_at = max((each.touched_at for each in old), default=steady)
        for window in windows:
            trace_id, reach = window.run.traces[-1].trace_id, window.reach
            new = LongRun(
                trace_id, touched_at, window.size, steady, is_doubted=window.doubted, reach=reach, window=window
            )
            new.stored_keys = keys
            self.follow(new, window)
        return {trace_id for each in old for trace_id in (*each.trace_ids, *each.late_trace_ids)}

    def _index(self, long_run: LongRun) -> None:
        self.all.add(long_run)
        self._by_trace |= dict.fromkeys(long_run.trace_ids, long_run)
        self._by_key |= dict.fromkeys(long_run.keys, long_run)

    def among(self, trace_ids: Iterable[str]) -> set[LongRun]:
        return {self._by_trace[each] for each in self._by_trace.keys() & trace_ids} if self._by_trace else set()

    def drop(self, long_run: LongRun) -> None:
        self.all.discard(long_run)
        for index, names in ((self._by_trace, long_run.trace_ids), (self._by_key, long_run.keys)):
            for name in names:
                if index.get(name) is long_run:
                    del index[name]

    def next_due(self, steady: float) -> LongRun | None:
        """First those that can't be judged in any other way, and the small before the large."""
        due = (each for each in self.all if each.is_due(steady))
        return min(due, key=lambda each: (each.window is not None, not each.is_doubted, each.size), default=None)

    def tidy(self, steady: float, now: float) -> None:
        """Keeps to the bound on memory, and stores which runs a new engine would have to review."""
        held = 0
        for each in sorted(self.all, key=lambda each: each.touched_at, reverse=True):
            held += len(each.window.records) if each.window else 0
            if held > MAX_SPANS or each.is_idle(steady):
                each.window = None
                if each.is_settled:
                    self.drop(each)
        unsettled = {each.trace_id for each in self.all if not each.is_settled}
        if unsettled != self._saved:
            self._notes.put("unsettled", unsettled, now)
            self._saved = unsettled
