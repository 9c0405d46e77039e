"""Samples a problem's runs and the healthy runs around them, with the traits of each."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from loopwatch_alerts.model.alert import Alert, stable_id
from loopwatch_alerts.model.traits import Trait
from loopwatch_collector.model.facts import Prefix
from loopwatch_collector.store.database import DAY_MS, Database, Row, chunks, ms
from loopwatch_collector.store.span_tables import OF_TRACES
from loopwatch_collector.store.totals import CALLS, LATEST

# These show any difference that is large enough to be named, so more would only take longer.
MAX_RUNS, MAX_HEALTHY_RUNS = 300, 600
MAX_TRACES = 4000  # whose calls are read
MAX_SPAN_MS, MIN_MARGIN_MS = 7 * DAY_MS, 3_600_000
_IN_WINDOW = "first_received_ms BETWEEN {since:UInt64} AND {until:UInt64}"
_IS_HOST = "(service = {service:String} AND environment = {environment:String})"


@dataclass
class SampledRun:
    trace_id: str
    traits: set[Trait] = field(default_factory=set)
    has_alerts: bool = False


@dataclass(frozen=True)
class Sample:
    troubled: Sequence[SampledRun] = ()
    healthy: Sequence[SampledRun] = ()
    since: float = 0.0  # Unix seconds
    until: float = 0.0


class RunTraits:
    def __init__(self, database: Database) -> None:
        self._database = database

    def sample(self, latest: Alert, customer_attributes: Sequence[str]) -> Sample:
        """Covers the last week of the problem that `latest` belongs to."""
        if not (alerted := self._alerted_traces(latest)):
            return Sample()
        first, last = min(row["at"] for row in alerted), max(row["at"] for row in alerted)
        # After a bad deploy the healthy runs have the new version too. Only those from before it show the difference.
        margin = max(last - first, MIN_MARGIN_MS)
        scope = {"service": latest.service, "environment": latest.environment}
        window = {"since": max(0, first - margin), "until": last + margin}
        troubled = {row["run"] for row in alerted}
        healthy = set(self._unalerted_runs(latest.tool, scope | window)) - troubled
        runs = self._runs([*troubled, *healthy], customer_attributes, scope | window)
        return Sample(
            [run for run_id, run in runs.items() if run_id in troubled],
            [run for run_id, run in runs.items() if run_id in healthy and not run.has_alerts],
            window["since"] / 1000,
            window["until"] / 1000,
        )

    def _alerted_traces(self, latest: Alert) -> list[Row]:
        sql = f"""SELECT argMax(run_id, revision) AS run, argMax(first_received_ms, revision) AS at
            FROM trace_totals WHERE trace_id IN (
                SELECT trace_ids[1] FROM alert_records FINAL WHERE problem_id = {{id:String}} AND state != 'retracted'
                    AND notEmpty(trace_ids) AND created_ms >= {{since:UInt64}}
                ORDER BY cityHash64(trace_ids[1]) LIMIT {MAX_RUNS}
            ) GROUP BY trace_id"""
        return self._database.rows(sql, id=latest.problem_id, since=max(0, ms(latest.created) - MAX_SPAN_MS))

    def _unalerted_runs(self, tool: str | None, scope: Row) -> list[str]:
        """Drawn by a hash, since some ids begin with the time. It skips FINAL, so a few turn out to have alerts."""
        called = "c.is_tool AND c.name = {tool:String}" if tool else "true"
        sql = f"""SELECT run_id FROM trace_totals
            WHERE {_IN_WINDOW} AND empty(rules)
                AND ({_IS_HOST} OR has(guests, ({{service:String}}, {{environment:String}})))
                AND arrayExists(c -> c.service = {{service:String}} AND {called}, callees)
            GROUP BY run_id ORDER BY cityHash64(run_id) LIMIT {MAX_HEALTHY_RUNS} SETTINGS max_threads = 4"""
        return [row["run_id"] for row in self._database.rows(sql, tool=tool or "", **scope)]

    def _runs(self, run_ids: list[str], customer_attributes: Sequence[str], scope: Row) -> dict[str, SampledRun]:
        sql = f"""SELECT trace_id, run_id, user, errors, notEmpty(rules) AS has_alerts, task.opening AS opening,
                arrayMap(g -> toString(g.3), arrayFilter(g -> g.1 = {{service:String}}, guest_versions)) AS as_guest,
                if({_IS_HOST}, [toString(version)], as_guest) AS versions,
                arrayMap(c -> c.3, arrayFilter(c -> NOT c.2 AND c.1 = {{service:String}}, callees)) AS models
            FROM trace_totals FINAL WHERE {_IN_WINDOW} AND run_id IN {{ids:Array(String)}}
            ORDER BY first_received_ms DESC, trace_id {LATEST}"""
        runs: dict[str, SampledRun] = {}
        with_calls = []
        for row in self._database.rows(sql, ids=run_ids, **scope):
            run = runs.setdefault(row["run_id"], SampledRun(row["trace_id"]))
            run.traits.update(trait for trait in _traits_of(row) if trait.value)
            run.has_alerts |= bool(row["has_alerts"])
            if row["errors"] or customer_attributes:
                with_calls.append((row["run_id"], row["trace_id"]))
        # Whole runs are left out, at random, where their calls are too many to read.
        with_calls.sort(key=lambda pair: stable_id(pair[0]))
        for run_id, _ in with_calls[MAX_TRACES:]:
            runs.pop(run_id, None)
        for run_id, trait in self._traits_of_calls([each for _, each in with_calls[:MAX_TRACES]], customer_attributes):
            if run_id in runs:
                runs[run_id].traits.add(trait)
        return runs

    def _traits_of_calls(self, trace_ids: list[str], attributes: Sequence[str]) -> Iterator[tuple[str, Trait]]:
        """A loop makes more calls, and so meets more stray errors. A tool counts if its first call failed, or most."""
        sql = f"""SELECT run_id, name, is_tool AND (argMin(failed, start_ns) OR avg(failed) > 0.5) AS is_failing,
                groupUniqArrayArray(arrayMap(s -> concat(s.1, ' = ', s.3),
                    arrayFilter(s -> s.3 != '' AND has({{attributes:Array(String)}}, s.1), subjects))) AS customers
            FROM {CALLS} AND NOT prevented AND {OF_TRACES} GROUP BY run_id, is_tool, name {LATEST}"""
        for some in chunks(trace_ids):
            for row in self._database.rows(sql, ids=some, attributes=list(attributes)):
                yield from ((row["run_id"], Trait("customer", name)) for name in row["customers"])
                if row["is_failing"]:
                    yield row["run_id"], Trait("tool_error", row["name"])


def _traits_of(trace: Row) -> Iterator[Trait]:
    yield Trait("customer", trace["user"])
    yield from (Trait("version", version) for version in trace["versions"])
    yield from (Trait("model", model) for model in trace["models"])
    if trace["opening"]:
        yield Trait("system_prompt", Prefix.of_opening(trace["opening"]).system_checksum)
