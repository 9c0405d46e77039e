"""Finds the stored spans that belong to an erasure, and deletes them with all that was derived from them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from loopwatch_collector.model.run import Trace
from loopwatch_collector.model.span import MAX_TIME
from loopwatch_collector.runs.assembly import gather
from loopwatch_collector.runs.joining import OPENING, RUN_IDLE_TIMEOUT, ids_among, join
from loopwatch_collector.store.content_deletions import delete_content
from loopwatch_collector.store.database import Database, chunks, ms, number_array
from loopwatch_collector.store.erasures import (
    ErasedDigests,
    ErasureCommand,
    ServiceSpans,
    key_digest,
    name_digest,
    name_digest_sql,
    spans_by_service,
)
from loopwatch_collector.store.runs import KEYS_AT_ONCE
from loopwatch_collector.store.spans import SpanStore

# Facts go last, since content is found through them.
TABLES = ("span_content", "calls", "trace_totals", "trace_keys", "span_facts")
SPAN_TABLES = ("span_content", "span_facts")
DERIVED = ("calls", "trace_totals", "trace_keys")
# A service can have millions of traces. The latest may still be sending, and the rest are known by their start.
MAX_MARKED_TRACES = 20_000
SCAN = "SETTINGS max_threads = 4"
OF_TRACES = "trace_id IN {ids:Array(String)}"
OF_SERVICE = "service = {service:String} AND received_ms <= {until:UInt64}"

TraceLookup = Callable[[set[int]], set[str]]  # from digests of join keys to the traces that hold any


@dataclass(frozen=True)
class ErasureSearch:
    """What one sweep of an erasure looks for, and in which range of time."""

    subject: ErasureCommand
    marks: ErasedDigests  # the digests known so far
    since: float  # by the time received; 0 for the first search, which covers the whole store
    until: float  # what was received later was screened for these digests on arrival
    judged_until: float  # what was received later may not be in the table of join keys yet
    name: str | None = None  # while the command runs; it saves working out a digest for each row


@dataclass
class ErasureMatches:
    """The traces that a search found."""

    traces: set[str] = field(default_factory=set)
    shares: set[str] = field(default_factory=set)  # traces that lose only the spans of the service
    later_turns: set[str] = field(default_factory=set)
    service: str | None = None
    began: int = MAX_TIME  # the start of the first of `traces`
    marks: ErasedDigests = field(default_factory=ErasedDigests)

    def update(self, other: "ErasureMatches") -> None:
        self.traces |= other.traces
        self.shares |= other.shares
        self.later_turns |= other.later_turns
        self.marks.update(other.marks)
        self.service = other.service if self.service is None else self.service


class SpanEraser:
    """Finds and deletes the spans of an erasure."""

    def __init__(self, database: Database, spans: SpanStore) -> None:
        self._database, self._spans = database, spans

    def extent_of(self, service: str) -> tuple[int, int]:
        """When its last span was received, in milliseconds, and when the latest began, in nanoseconds."""
        sql = f"""SELECT max(received_ms) AS received, max(JSONExtractUInt(facts, 'start')) AS start FROM span_facts
            WHERE service = {{service:String}} {SCAN}"""
        [row] = self._database.rows(sql, service=service)
        return row["received"], row["start"]

    def find(self, search: ErasureSearch) -> ErasureMatches:
        found = ErasureMatches()
        found.traces = self._traces_by_digest("trace_id", search.marks.traces, search)
        found.later_turns = self._traces_by_digest("trace_id", search.marks.later_turns, search, ["span_content"])
        traces_with = self._trace_lookup(search)
        if search.subject.kind == "service":
            self._find_service(search, found, traces_with)
        else:
            found.traces |= self._named(search)
            self._follow_run(search, found, traces_with)
        self._find_later_turns(search, found, traces_with)
        found.marks.traces |= set(map(name_digest, found.traces))
        found.marks.later_turns |= set(map(name_digest, found.later_turns))
        return found

    def count(self, subject: ErasureCommand, found: ErasureMatches) -> int:
        if found.service is None:
            return len(found.traces)
        sql = f"SELECT uniqExact(trace_id) FROM span_facts WHERE {OF_SERVICE}"
        return int(self._database.value(sql, service=found.service, until=subject.stored_until_ms))

    def delete(self, search: ErasureSearch, found: ErasureMatches, now: float) -> None:
        delete = self._delete_rows
        for ids in chunks(found.later_turns):
            delete("span_content", OF_TRACES, ids=ids)
        # Only the first search deletes by time. If the clock steps back, new spans may later fall in that range.
        if found.service is not None and not search.since:
            for table in TABLES:
                delete(table, OF_SERVICE, service=found.service, until=search.subject.stored_until_ms)
        for ids in chunks(found.shares - found.traces):
            self._delete_shares(ids, search.subject.name, now)
        for ids in chunks(found.traces):
            for table in TABLES:
                delete(table, OF_TRACES, ids=ids)

    def _delete_shares(self, ids: list[str], service: int, now: float) -> None:
        """Deletes one service's spans from these traces, and has the engine work out their totals again."""
        own = f"{OF_TRACES} AND {name_digest_sql('service')} = {service:d}"
        for table in TABLES:
            self._delete_rows(table, OF_TRACES if table in DERIVED else own, ids=ids)
        self._spans.announce_again(ids, now)

    def _delete_rows(self, table: str, where: str, **parameters: Any) -> None:
        if table == "span_content":
            delete_content(self._database, where, **parameters)
        else:
            self._database.delete(table, where, **parameters)

    def _named(self, search: ErasureSearch) -> set[str]:
        """The totals list a trace under the conversation of its run, which its own spans may not name."""
        is_trace = search.subject.kind == "trace"
        column, tables = ("trace_id", TABLES) if is_trace else ("conversation", ("span_facts", "trace_totals"))
        if search.name is None:
            return self._traces_by_digest(column, {search.subject.name}, search, tables)
        return self._traces(tables, f"{column} = {{name:String}}", name=search.name)

    def _find_service(self, search: ErasureSearch, found: ErasureMatches, traces_with: TraceLookup) -> None:
        subject = search.subject
        names = (row["service"] for t in TABLES for row in self._database.rows(f"SELECT DISTINCT service FROM {t}"))
        found.service = next((name for name in names if name_digest(name) == subject.name), None)
        # The first search also finds traces that have lost their share already, since it may have been cut short there.
        owner = name_digest_sql("service") if search.since else f"{subject.name:d}"
        newest = self._traces_by_digest(
            f"concat(trace_id, toString({owner}))", search.marks.shares, search, SPAN_TABLES
        )
        if found.service is not None:
            newest |= self._traces_of_service(search, found.service)
        ids = search.marks.ids
        while newest := (newest | traces_with(ids)) - found.shares:
            found.shares |= newest
            known = set(found.marks.ids)
            for traces, shares in self._load(newest):
                found.traces |= {trace.trace_id for trace in traces if trace.service == found.service}
                for share in (share for share in shares if share.service == found.service):
                    found.marks.update(share.marks(whole_trace=False))
            ids = found.marks.ids - known

    def _traces_of_service(self, search: ErasureSearch, service: str) -> set[str]:
        """Those to record as erased: in flight during the command, stored last, or shared with another service."""
        subject = search.subject
        in_flight = f"""service = {{service:String}} AND received_ms > {subject.stored_until_ms:d} AND NOT is_log
            AND received_ms <= {ms(search.until):d} AND JSONExtractUInt(facts, 'start') < {int(subject.at * 10**9):d}"""
        trace_ids = self._traces(["span_facts"], in_flight, service=service)
        if not search.since:
            own = f"SELECT trace_id FROM span_facts WHERE {OF_SERVICE}"
            latest = f"{own} GROUP BY trace_id ORDER BY max(received_ms) DESC LIMIT {MAX_MARKED_TRACES}"
            shared = f"SELECT trace_id FROM span_facts WHERE service != {{service:String}} AND trace_id IN ({own})"
            for sql in (latest, f"{shared} GROUP BY trace_id"):
                rows = self._database.rows(f"{sql} {SCAN}", service=service, until=subject.stored_until_ms)
                trace_ids |= {row["trace_id"] for row in rows}
        return trace_ids

    def _follow_run(self, search: ErasureSearch, found: ErasureMatches, traces_with: TraceLookup) -> None:
        """Adds the traces that call and response ids join to those found, however long the chain or the pause."""
        erased: list[Trace] = []
        spared_ids: set[int] = set()
        seen: set[str] = set()
        asked = set(search.marks.ids)
        newest = found.traces | traces_with(asked)
        while newest:
            seen |= newest
            for traces, shares in self._load(newest):
                spared = {
                    t.trace_id for t in traces if t.trace_id not in found.traces and _is_other_conversation(t, erased)
                }
                for share in shares:
                    if share.trace_id in spared:
                        spared_ids |= share.ids
                    else:
                        found.traces.add(share.trace_id)
                        found.marks.update(share.marks(whole_trace=True))
                for trace in (trace for trace in traces if trace.trace_id not in spared):
                    found.marks.ids |= _ids_of(trace)
                    erased.append(trace)
            newest = traces_with(found.marks.ids - asked) - seen
            asked |= found.marks.ids
            if not newest and search.subject.kind == "trace" and not search.since:
                openings = {key_digest(key) for trace in erased for key in trace.keys if key[0] == OPENING}
                newest = self._rest_of_run(erased, traces_with(found.marks.conversations | openings) - seen)
        found.marks.ids -= spared_ids
        found.began = min((trace.start for trace in erased), default=found.began)

    def _rest_of_run(self, erased: list[Trace], same_conversation: set[str]) -> set[str]:
        """A trace's page shows its whole run, with the turns of its conversation that follow without a long pause."""
        own = {trace.trace_id for trace in erased}
        others = [trace for traces, _ in self._load(same_conversation) for trace in traces]
        runs = ({trace.trace_id for trace in run} for run in join([*erased, *others]))
        return {trace_id for run in runs if run & own for trace_id in run - own}

    def _find_later_turns(self, search: ErasureSearch, found: ErasureMatches, traces_with: TraceLookup) -> None:
        for traces, _ in self._load(traces_with(search.marks.conversations | found.marks.conversations) - found.traces):
            later = (t for t in traces if t.end >= found.began or t.last_received > search.subject.at)
            found.later_turns |= {trace.trace_id for trace in later}

    def _trace_lookup(self, search: ErasureSearch) -> TraceLookup:
        @cache
        def unjudged() -> dict[int, set[str]]:
            where = f"received_ms BETWEEN {ms(search.judged_until):d} AND {ms(search.until):d}"
            holders: dict[int, set[str]] = defaultdict(set)
            for traces, shares in self._load(self._traces(["span_facts"], where)):
                keys = [(share.trace_id, share.ids | share.conversations) for share in shares]
                for trace_id, digests in keys + [(trace.trace_id, _ids_of(trace)) for trace in traces]:
                    for digest in digests:
                        holders[digest].add(trace_id)
            return holders

        def traces_with(keys: set[int]) -> set[str]:
            trace_ids = {trace_id for key in keys for trace_id in unjudged().get(key, ())}
            for some in chunks(keys, KEYS_AT_ONCE):
                trace_ids |= self._traces(["trace_keys"], "key IN {keys:Array(UInt64)}", keys=number_array(some))
            return trace_ids

        return traces_with

    def _load(self, trace_ids: Iterable[str]) -> Iterator[tuple[list[Trace], list[ServiceSpans]]]:
        for ids in chunks(trace_ids):
            facts = self._spans.facts_of(ids)
            yield gather(facts), spans_by_service(facts)

    def _traces_by_digest(
        self, column: str, digests: set[int], search: ErasureSearch, tables: Iterable[str] = TABLES
    ) -> set[str]:
        where = f"received_ms >= {{since:UInt64}} AND {name_digest_sql(column)} IN {{digests:Array(UInt64)}}"
        parts = map(number_array, chunks(digests, KEYS_AT_ONCE))
        return {found for some in parts for found in self._traces(tables, where, digests=some, since=ms(search.since))}

    def _traces(self, tables: Iterable[str], where: str, **parameters: Any) -> set[str]:
        queries = (f"SELECT trace_id FROM {table} WHERE {where} GROUP BY trace_id {SCAN}" for table in tables)
        return {row["trace_id"] for sql in queries for row in self._database.rows(sql, **parameters)}


def _ids_of(trace: Trace) -> set[int]:
    """Under the service that the trace is listed under, which some of its spans may not be of."""
    return {key_digest(key) for key in ids_among(trace.keys)}


def _is_other_conversation(trace: Trace, erased: list[Trace]) -> bool:
    """A cache can hand one response to two conversations. The pages list both under the first, and only in one run."""
    names = {other.conversation for other in erased if other.conversation}
    if not trace.conversation or not names or trace.conversation in names:
        return False
    return not any(other.start <= trace.start <= other.end + RUN_IDLE_TIMEOUT for other in erased)
