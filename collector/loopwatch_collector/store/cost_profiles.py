"""Reads the cost profiles of finished runs that had no loop."""

from collections.abc import Mapping
from typing import Any

import msgspec

from loopwatch_collector.model.cost_profile import CostProfile
from loopwatch_collector.model.run import IDLE
from loopwatch_collector.model.totals import LargeResults, TaskCost
from loopwatch_collector.store.database import Database, Row, ms
from loopwatch_collector.store.totals import LATEST

HOUR_MS, DAY_MS = 3_600_000, 86_400_000
MIN_RUNS_OF_AGENT = 5  # some agents have a new name in each run
MIN_RUNS_OF_HOUR = 10
MAX_TOOLS = 10  # with large results
Place = tuple[str, str]  # a service and an environment

_SUMS = (
    *("calls", "usd", "input_tokens", "reported_tokens", "cached_tokens", "system_tokens", "definition_tokens"),
    *("output_tokens", "reasoning_tokens", "uncached_usd", "discount_usd", "output_usd", "busiest_calls"),
    *("missed_tokens", "missed_usd"),
)
# With what each is weighed by.
_NAMES = {
    "model": "toUInt64(task.usd * 1e6) + 1",
    "busiest_tool": "task.busiest_calls",
    "changes_at": "1",
}
_RESULTS = {"largest_tokens": "max", "sent_tokens": "sum", "usd": "sum", "resent_usd": "sum"}
_TOOLS = "CAST(task.large_results.tool, 'Array(String)')"
_FIGURES = ", ".join(
    [
        *(f"sumIf(task.{name}, is_over) AS sum_{name}" for name in _SUMS),
        *(
            f"topKWeightedIf(1)(toString(task.{name}), {weight}, is_over AND task.{name} != '')[1] AS top_{name}"
            for name, weight in _NAMES.items()
        ),
        *(f"{how}MapIf({_TOOLS}, task.large_results.{name}, is_over) AS of_{name}" for name, how in _RESULTS.items()),
        "if(uniqIf(task.agent, is_over) = 1, anyIf(toString(task.agent), is_over), '') AS only_agent",
        "countIf(is_over) AS runs, countIf(is_over AND task.usd > 0) AS priced_runs",
        "quantilesExactIf(0.5, 0.75, 0.95)(task.usd, is_over AND task.usd > 0) AS usd_spread",
        "quantilesExactIf(0.5, 0.75, 0.95)(task.calls, is_over) AS calls_spread",
        "ifNotFinite(avgIf(log(task.usd), is_over AND task.usd > 0), 0) AS log_mean",
        "ifNotFinite(varSampIf(log(task.usd), is_over AND task.usd > 0), 0) AS log_variance",
        "countIf(is_over AND NOT task.is_priced) AS unpriced_runs",
        "min(task.began_ms) / 1000 AS first, max(task.began_ms) / 1000 AS last",
        "if(2 * uniq(task.opening) > count(), groupUniqArrayIf(2)(task.opening, task.opening != ''), []) AS openings",
    ]
)
_IS_OVER = "(task.is_finished OR received_ms < {idle:UInt64})"
_RUNS = """FROM trace_totals FINAL WHERE task.calls > 0 AND NOT task.has_loop
    AND task.began_ms BETWEEN {since:UInt64} AND {until:UInt64} AND first_received_ms >= {since:UInt64}"""
_SINCE_RESTART = """task.began_ms >= arrayPushFront({restarts:Array(UInt64)}, 0)[
    indexOf({restarted:Array(String)}, concat(hex(service), ' ', hex(environment))) + 1]"""
# A young service has no earlier hours, so its time is cut in half.
_PLACES = f"""SELECT service, environment, uniq(version) > 1 AS has_versions,
        uniqIf(task.agent, {_IS_OVER}) > 1 AS has_agents,
        max(task.began_ms) AS latest, latest - least({HOUR_MS}, (latest - min(task.began_ms)) / 2) AS cut,
        quantileIf(0.5)(task.began_ms, {_IS_OVER}) AS middle
    {_RUNS} AND {_SINCE_RESTART} GROUP BY service, environment"""
_BY_AGENT = f"""FROM (
        SELECT service, environment, version, task, {_IS_OVER} AS is_over {_RUNS} AND {_SINCE_RESTART}
    ) AS t JOIN ({_PLACES}) AS places USING (service, environment)
    ARRAY JOIN if(has_agents AND task.agent != '', ['', toString(task.agent)], ['']) AS agent"""
_ENOUGH = f"HAVING runs >= if(agent = '', 1, {MIN_RUNS_OF_AGENT})"
_SAME_HOUR = f"""is_over AND task.usd > 0 AND latest - task.began_ms > {DAY_MS - HOUR_MS // 4}
    AND (latest - task.began_ms + {HOUR_MS // 4}) % {DAY_MS} < {HOUR_MS * 3 // 2}"""


class CostProfiles:
    def __init__(self, database: Database) -> None:
        self._database = database

    def usual(self, since: float, now: float, restarts: Mapping[Place, float]) -> list[CostProfile]:
        """Without the runs that passed a learned limit. `restarts` leaves out a place's runs before some time."""
        sql = f"""SELECT service, environment, agent, {_FIGURES},
                max(countIf(NOT is_over AND task.began_ms <= middle) / runs)
                    OVER (PARTITION BY service, environment) AS laggards
            {_BY_AGENT} WHERE NOT task.is_outlier GROUP BY service, environment, agent {_ENOUGH}"""
        return self._read(sql, since, now, now, restarts)

    def by_stage(self, since: float, now: float, restarts: Mapping[Place, float]) -> list[CostProfile]:
        """By version, and where there is only one, the last hour apart from the time before it."""
        sql = f"""SELECT service, environment, agent, version, {_FIGURES},
                toBool(NOT has_versions AND task.began_ms > cut) AS is_recent,
                if(countIf({_SAME_HOUR}) >= {MIN_RUNS_OF_HOUR}, medianIf(task.usd, {_SAME_HOUR}), 0) AS same_hour_usd
            {_BY_AGENT} GROUP BY service, environment, agent, version, is_recent {_ENOUGH}"""
        return self._read(sql, since, now, now, restarts)

    def _read(
        self, sql: str, since: float, until: float, now: float, restarts: Mapping[Place, float], **more: object
    ) -> list[CostProfile]:
        restarted = [" ".join(name.encode().hex().upper() for name in place) for place in restarts]
        times = {"since": ms(since), "until": ms(until), "idle": ms(now - IDLE)}
        rows = self._database.rows(
            f"{sql} {LATEST}", **times, restarted=restarted, restarts=list(map(ms, restarts.values())), **more
        )
        return msgspec.convert(list(map(_nested, rows)), list[CostProfile], strict=False)


def _nested(row: Row) -> dict[str, Any]:
    by_tool = {name: dict(zip(*row[f"of_{name}"], strict=True)) for name in _RESULTS}
    tools = sorted(by_tool["largest_tokens"], key=lambda tool: -by_tool["usd"].get(tool, 0))[:MAX_TOOLS]
    results = [LargeResults(tool, *(amounts.get(tool, 0) for amounts in by_tool.values())) for tool in tools]
    total = {name: row[f"sum_{name}"] for name in _SUMS} | {name: row[f"top_{name}"] for name in _NAMES}
    return row | {
        "usd": [row["priced_runs"], *row["usd_spread"]] if row["priced_runs"] else [],
        "calls": [row["runs"], *row["calls_spread"]],
        "total": TaskCost(**total, agent=row["only_agent"], large_results=tuple(results)),
    }
