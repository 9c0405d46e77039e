"""Loads whole runs. A table of join keys, which the engine fills, finds the other traces of a split one."""

from collections import defaultdict
from collections.abc import Container, Iterable
from dataclasses import dataclass, field

from msgspec import Struct

from loopwatch_collector.model.run import Run, Trace
from loopwatch_collector.runs.assembly import gather, runs_of
from loopwatch_collector.runs.joining import CALL, CONVERSATION, LONGEST_IDLE
from loopwatch_collector.runs.prices import PriceList
from loopwatch_collector.store.database import Database, chunks, ms, number_array
from loopwatch_collector.store.erasures import key_digest
from loopwatch_collector.store.spans import SpanStore

RUN = "n"  # the kind of key that holds a split run together, so that a long chain of ids loads in one step
MOST_TRACES_IN_RUN = 2000  # past this, the latest are judged
MOST_ROUNDS = 4
# Each query reads much of the table, so fewer are better. A server limits a parameter to 128 KiB.
KEYS_AT_ONCE, EMBEDDED_KEYS_AT_ONCE = 4000, 20_000
REFRESH = 60  # seconds that a trace may grow before its conversation key is written again
REACH = 25 * 3600  # a call id can come back within a day


class KeyRow(Struct, gc=False):
    key: int
    trace_id: str
    service: str
    received_ms: int
    start_s: int
    end_s: int


@dataclass
class Loaded:
    runs: list[Run] = field(default_factory=list)
    put_off: set[str] = field(default_factory=set)
    stored_keys: dict[tuple[int, str], int] = field(default_factory=dict)  # (key, trace) -> its end, in seconds
    digests: dict[str, int] = field(default_factory=dict)

    def digest(self, key: str) -> int:
        if (found := self.digests.get(key)) is None:
            found = self.digests[key] = key_digest(key)
        return found


class RunStore:
    def __init__(self, database: Database, spans: SpanStore) -> None:
        self._database, self._spans = database, spans

    def load(self, trace_ids: Iterable[str], prices: PriceList, resting: Container[str] = ()) -> Loaded:
        """The runs of these traces, and those that share a call id. A trace of a resting run is put off."""
        loaded = Loaded()
        traces = {trace.trace_id: trace for trace in gather(self._spans.facts_of(trace_ids))}
        asked: set[str] = set()
        newest = list(traces.values())
        for round_number in range(MOST_ROUNDS):
            keys: dict[str, list[Trace]] = defaultdict(list)
            run_ids = self._run_ids(newest) if round_number else {}
            for trace in newest:
                for key in trace.keys:
                    keys[key].append(trace)
                if trace.trace_id in run_ids:
                    keys[RUN + run_ids[trace.trace_id]].append(trace)
            keys = {key: holders for key, holders in keys.items() if key not in asked}
            asked.update(keys)
            neighbours = self._neighbours(keys, loaded)
            if not round_number:
                loaded.put_off = {own for own, others in neighbours.items() if any(o in resting for o in others)}
                for trace_id in loaded.put_off:
                    del traces[trace_id], neighbours[trace_id]
            missing = {other for others in neighbours.values() for other in others} - traces.keys()
            newest = gather(self._spans.facts_of(missing))
            if not newest:
                break
            traces.update((trace.trace_id, trace) for trace in newest)
        loaded.runs = runs_of(list(traces.values()), prices)
        return loaded

    def run_of(self, trace_id: str, prices: PriceList) -> Run | None:
        runs = self.load([trace_id], prices).runs
        return next((run for run in runs if any(trace.trace_id == trace_id for trace in run.traces)), None)

    def remember_keys(self, loaded: Loaded) -> None:
        rows = []
        for run in loaded.runs:
            run_key = [RUN + run.traces[0].trace_id] if len(run.traces) > 1 else []
            for trace in run.traces:
                received, start, end = ms(trace.last_received), trace.start // 10**9, trace.end // 10**9
                for key in (*trace.keys, *run_key):
                    digest = loaded.digest(key)
                    stored_end = loaded.stored_keys.get((digest, trace.trace_id))
                    if stored_end is None or (key[0] == CONVERSATION and end > stored_end + REFRESH):
                        rows.append(KeyRow(digest, trace.trace_id, trace.service, received, start, end))
        self._database.insert("trace_keys", rows)

    def _run_ids(self, traces: list[Trace]) -> dict[str, str]:
        sql = """SELECT trace_id, argMax(run_id, revision) AS run FROM trace_totals
            WHERE trace_id IN {ids:Array(String)} GROUP BY trace_id"""
        ids = chunks(trace.trace_id for trace in traces)
        return {row["trace_id"]: row["run"] for some in ids for row in self._database.rows(sql, ids=some)}

    def _neighbours(self, keys: dict[str, list[Trace]], loaded: Loaded) -> dict[str, set[str]]:
        """For the first holder of each key, the stored traces that share it."""
        if not keys:
            return {}
        by_digest = {loaded.digest(key): key for key in keys}
        times = [holders[0].last_received for holders in keys.values()]
        sql = f"""SELECT key, trace_id, min(start_s) AS start, max(end_s) AS end FROM trace_keys
            WHERE key IN {{keys:Array(UInt64)}} AND received_ms BETWEEN {{since:UInt64}} AND {{until:UInt64}}
            GROUP BY key, trace_id ORDER BY key, start DESC LIMIT {MOST_TRACES_IN_RUN} BY key"""
        sharing: dict[str, list[tuple[int, int, str]]] = defaultdict(list)
        for some in chunks(by_digest, EMBEDDED_KEYS_AT_ONCE if self._database.folder else KEYS_AT_ONCE):
            for row in self._database.rows(
                sql, keys=number_array(some), since=ms(min(times) - REACH), until=ms(max(times) + REACH)
            ):
                loaded.stored_keys[row["key"], row["trace_id"]] = row["end"]
                sharing[by_digest[row["key"]]].append((row["start"], row["end"], row["trace_id"]))
        neighbours: dict[str, set[str]] = defaultdict(set)
        for key, stored in sharing.items():
            others = {trace_id for _, _, trace_id in stored} if key[0] in (CALL, RUN) else _unbroken(keys[key], stored)
            for holder in keys[key][:MOST_TRACES_IN_RUN]:
                neighbours[holder.trace_id] |= others
        return neighbours


def _unbroken(holders: list[Trace], stored: list[tuple[int, int, str]]) -> set[str]:
    """The traces that no long silence parts from a holder."""
    own = {trace.trace_id for trace in holders}
    stretches: list[set[str]] = []
    latest = None
    for start, end, trace_id in sorted([*stored, *((t.start // 10**9, t.end // 10**9, t.trace_id) for t in holders)]):
        if latest is None or start - latest > LONGEST_IDLE // 10**9 + REFRESH + 1:
            stretches.append(set())
        stretches[-1].add(trace_id)
        latest = max(end, latest or 0)
    return {trace_id for stretch in stretches if not own.isdisjoint(stretch) for trace_id in stretch}
