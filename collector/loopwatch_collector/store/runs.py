"""Loads whole runs. The table `trace_keys`, which the engine fills, leads from a trace to the others of its run."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from msgspec import Struct

from loopwatch_collector.model.run import Run, Trace
from loopwatch_collector.model.span import MAX_SPANS_IN_TRACE
from loopwatch_collector.runs.assembly import gather, runs_of
from loopwatch_collector.runs.connected import connected
from loopwatch_collector.runs.joining import CALL, CONVERSATION, RUN_IDLE_TIMEOUT
from loopwatch_collector.runs.prices import PriceList
from loopwatch_collector.store.database import Database, Row, chunks, ms, number_array
from loopwatch_collector.store.erasures import key_digest
from loopwatch_collector.store.spans import SpanStore

RUN = "n"  # the kind of key that holds a split run together, so that a long chain of ids loads in one step
MAX_TRACES_IN_RUN = 2000  # past this, the latest are judged
QUICK_ROUNDS, MAX_ROUNDS = 4, 100  # of asking for the traces that share a key with the last ones
# Each query reads much of the table, so fewer are better. A server limits a parameter to 128 KiB.
KEYS_AT_ONCE, EMBEDDED_KEYS_AT_ONCE = 4000, 20_000
MAX_QUOTING = 100  # traces; an id that more of them quote is only an example in a shared prompt
MAX_SHARED_CONVERSATION = 16  # traces; where more have one conversation id, other users' are not loaded
KEY_REFRESH = 60  # seconds that a trace may grow before its conversation key is written again
KEY_LOOK_BACK = 25 * 3600  # seconds; a call id can be replayed within a day
Holder = tuple[int, int, str]  # a trace's start and end in seconds, and its id


class KeyRow(Struct, gc=False):
    key: int
    trace_id: str
    service: str
    received_ms: int
    start_s: int
    end_s: int


@dataclass
class KnownKeys:
    """Which of some traces' keys are stored."""

    ends: dict[tuple[str, str], int] = field(default_factory=dict)  # (key, trace) -> its end as stored, in seconds
    digests: dict[str, int] = field(default_factory=dict)

    def digest(self, key: str) -> int:
        if (found := self.digests.get(key)) is None:
            found = self.digests[key] = key_digest(key)
        return found

    def add(self, traces: Iterable[Trace], run_id: str) -> list[KeyRow]:
        """The rows that are yet to be stored. `run_id` is empty for a run of one trace."""
        rows = []
        for trace in traces:
            received, start, end = ms(trace.last_received), trace.start // 10**9, trace.end // 10**9
            for key in (*trace.keys, RUN + run_id) if run_id else trace.keys:
                stored_end = self.ends.get((key, trace.trace_id))
                if stored_end is None or (key[0] == CONVERSATION and end > stored_end + KEY_REFRESH):
                    rows.append(KeyRow(self.digest(key), trace.trace_id, trace.service, received, start, end))
                    self.ends[key, trace.trace_id] = end
        return rows

    def only_of(self, traces: Iterable[Trace], run_id: str) -> "KnownKeys":
        wanted = ((key, trace.trace_id) for trace in traces for key in (*trace.keys, RUN + run_id))
        return KnownKeys({pair: self.ends[pair] for pair in wanted if pair in self.ends})


@dataclass
class Loaded:
    """Whole runs, with the keys that the store has for them."""

    runs: list[Run] = field(default_factory=list)
    left_out: list[list[str]] = field(default_factory=list)  # the trace ids of each run that is too long
    keys: KnownKeys = field(default_factory=KnownKeys)

    def unstored_keys(self) -> list[KeyRow]:
        ids = ((run, run.traces[0].trace_id if len(run.traces) > 1 else "") for run in self.runs)
        return [row for run, run_id in ids for row in self.keys.add(run.traces, run_id)]


class RunStore:
    def __init__(self, database: Database, spans: SpanStore) -> None:
        self._database, self._spans = database, spans

    def load(self, trace_ids: Iterable[str], prices: PriceList, max_spans: int | None = None) -> Loaded:
        """The runs of these traces, and those that share a call id. A run of more than `max_spans` is left out."""
        traces, cut_off = self.traces(trace_ids, max_spans or 2 * MAX_SPANS_IN_TRACE)
        return self.complete(traces, prices, max_spans, cut_off if max_spans else ())

    def run_of(self, trace_id: str, prices: PriceList) -> Run | None:
        runs = self.load([trace_id], prices).runs
        return next((run for run in runs if any(trace.trace_id == trace_id for trace in run.traces)), None)

    def traces(self, trace_ids: Iterable[str], max_spans: int) -> tuple[list[Trace], set[str]]:
        """With the ids of those that have more spans, and were read only in part."""
        facts = self._spans.facts_of(trace_ids, max_spans + 1)
        sizes = Counter([span.trace_id for span in facts])
        return gather(facts), {trace_id for trace_id, size in sizes.items() if size > max_spans}

    def complete(
        self, first: list[Trace], prices: PriceList, max_spans: int | None = None, cut_off: Collection[str] = ()
    ) -> Loaded:
        """Adds the traces that share an id with these. Where they come to more than `max_spans`, all are left out."""
        loaded, too_long = Loaded(), set(cut_off)
        traces = {trace.trace_id: trace for trace in first}
        sizes = {trace.trace_id: len(trace.records) for trace in first}
        links: list[tuple[str, str]] = []
        asked: set[str] = set()
        run_ids: dict[str, str] = {}
        newest = first
        for _ in range(QUICK_ROUNDS if max_spans else MAX_ROUNDS):
            keys: dict[str, list[Trace]] = defaultdict(list)
            for trace in newest:
                for key in (*trace.keys, RUN + run_ids[trace.trace_id]) if trace.trace_id in run_ids else trace.keys:
                    if key not in asked:
                        keys[key].append(trace)
            asked.update(keys)
            found = list(self._sharing(keys, loaded.keys))
            missing = {other for _, other in found} - sizes.keys()
            for row in self._totals(missing):
                run_ids[row["trace_id"]], sizes[row["trace_id"]] = row["run"], row["size"]
            links += found
            _leave_out(links, sizes, max_spans, too_long)
            newest, in_part = self.traces(missing - too_long, max_spans or 2 * MAX_SPANS_IN_TRACE)
            if not newest:
                break
            traces |= {trace.trace_id: trace for trace in newest}
            sizes |= {trace.trace_id: len(trace.records) for trace in newest}
            too_long |= in_part if max_spans else set()
            _leave_out(links, sizes, max_spans, too_long)
        if newest and max_spans:  # there may be more, and a part of a run would be misjudged
            too_long |= {trace.trace_id for trace in newest}
            _leave_out(links, sizes, max_spans, too_long)
        loaded.runs = runs_of([trace for trace in traces.values() if trace.trace_id not in too_long], prices)
        groups = _groups(links, too_long) if too_long else ()
        loaded.left_out = [group for group in groups if group[0] in too_long]
        return loaded

    def remember_keys(self, rows: Sequence[KeyRow]) -> None:
        self._database.insert("trace_keys", rows)

    def holders(self, keys: Collection[str], around: float) -> dict[str, set[str]]:
        """The stored traces that have each key."""
        stored = self._stored(keys, around, around, KnownKeys())
        return {key: {trace_id for _, _, trace_id in each} for key, each in stored.items()}

    def _totals(self, trace_ids: Iterable[str]) -> list[Row]:
        sql = """SELECT trace_id, argMax(run_id, revision) AS run, max(spans) AS size,
                argMax(user, revision) AS its_user
            FROM trace_totals WHERE trace_id IN {ids:Array(String)} GROUP BY trace_id"""
        return [row for some in chunks(trace_ids) for row in self._database.rows(sql, ids=some)]

    def _sharing(self, keys: dict[str, list[Trace]], known: KnownKeys) -> Iterator[tuple[str, str]]:
        """Pairs each loaded trace with the traces that share a key with it, loaded or not."""
        times = [holders[0].last_received for holders in keys.values()]
        for key, stored in self._stored(keys, min(times, default=0), max(times, default=0), known).items():
            if len(stored) > MAX_QUOTING and all(key in trace.quoted_keys for trace in keys[key]):
                continue
            others = (
                {trace_id for _, _, trace_id in stored}
                if key[0] in (CALL, RUN)
                else _without_long_gap(keys[key], stored)
            )
            if (
                key[0] == CONVERSATION
                and len(others) > MAX_SHARED_CONVERSATION
                and all(users := {trace.user for trace in keys[key]})
            ):
                others -= {row["trace_id"] for row in self._totals(others) if row["its_user"] not in ("", *users)}
            yield from ((keys[key][0].trace_id, other) for other in others if other != keys[key][0].trace_id)
        for key, holders in keys.items():
            if len(holders) > 1 and not all(key in trace.quoted_keys for trace in holders):
                yield from ((holders[0].trace_id, other.trace_id) for other in holders[1:])

    def _stored(self, keys: Iterable[str], first: float, last: float, known: KnownKeys) -> dict[str, list[Holder]]:
        by_digest = {known.digest(key): key for key in keys}
        sql = f"""SELECT key, trace_id, min(start_s) AS start, max(end_s) AS end FROM trace_keys
            WHERE key IN {{keys:Array(UInt64)}} AND received_ms BETWEEN {{since:UInt64}} AND {{until:UInt64}}
            GROUP BY key, trace_id ORDER BY key, start DESC LIMIT {MAX_TRACES_IN_RUN} BY key"""
        stored: dict[str, list[Holder]] = defaultdict(list)
        for some in chunks(by_digest, EMBEDDED_KEYS_AT_ONCE if self._database.folder else KEYS_AT_ONCE):
            for row in self._database.rows(
                sql, keys=number_array(some), since=ms(first - KEY_LOOK_BACK), until=ms(last + KEY_LOOK_BACK)
            ):
                key = by_digest[row["key"]]
                known.ends[key, row["trace_id"]] = row["end"]
                stored[key].append((row["start"], row["end"], row["trace_id"]))
        return stored


def _groups(links: list[tuple[str, str]], alone: Iterable[str] = ()) -> list[list[str]]:
    index = {trace_id: at for at, trace_id in enumerate({each for link in links for each in link}.union(alone))}
    return connected(list(index), ((index[one], index[other]) for one, other in links))


def _leave_out(links: list[tuple[str, str]], sizes: dict[str, int], max_spans: int | None, too_long: set[str]) -> None:
    """Adds to `too_long` each group of linked traces that is too large, or that has a trace in it already."""
    for group in _groups(links) if max_spans else ():
        if sum(sizes.get(each, 1) for each in group) > (max_spans or 0) or not too_long.isdisjoint(group):
            too_long.update(group)


def _without_long_gap(holders: list[Trace], stored: list[Holder]) -> set[str]:
    """The stored traces that follow or precede one of `holders` with no long silence between."""
    own = {trace.trace_id for trace in holders}
    stretches: list[set[str]] = []
    latest = None
    for start, end, trace_id in sorted([*stored, *((t.start // 10**9, t.end // 10**9, t.trace_id) for t in holders)]):
        if latest is None or start - latest > RUN_IDLE_TIMEOUT // 10**9 + KEY_REFRESH + 1:
            stretches.append(set())
        stretches[-1].add(trace_id)
        latest = max(end, latest or 0)
    return {trace_id for stretch in stretches if not own.isdisjoint(stretch) for trace_id in stretch}
