"""Reads the cost profiles of finished runs that had no loop."""

from collections.abc import Collection, Mapping
from operator import itemgetter
from typing import Any

import msgspec

from loopwatch_collector.model.cost_profile import MIN_RUNS, CostProfile
from loopwatch_collector.model.run import IDLE
from loopwatch_collector.model.totals import LargeResults, TaskCost
from loopwatch_collector.store.database import Database, Row, ms
from loopwatch_collector.store.totals import LATEST

HOUR_MS, DAY_MS = 3_600_000, 86_400_000
SETTLED_MS = 6 * HOUR_MS  # until then, all the runs of a version are compared with the version before
MIN_RUNS_OF_AGENT = 5  # some agents have a new name in each run
MIN_RUNS_OF_HOUR = 10
MAX_TOOLS = 10  # with large results
MAX_DEVIATIONS = 2.5  # of the logarithm of a run's cost, for it to count for its version
MAX_OPENINGS = 15  # with more, they are taken to differ from run to run
Place = tuple[str, str]  # a service and an environment

_SUMS = (
    *("calls", "usd", "input_tokens", "reported_tokens", "cached_tokens", "system_tokens", "definition_tokens"),
    *("output_tokens", "reasoning_tokens", "uncached_usd", "discount_usd", "output_usd", "busiest_calls"),
    *("missed_tokens", "missed_usd"),
)
_RESULTS = {"largest_tokens": "max", "sent_tokens": "sum", "usd": "sum", "resent_usd": "sum"}
_OTHERS = "began_ms", "is_priced", "is_outlier", "agent", "busiest_tool", "changes_at", "opening"
# Naming each part of `task` spares ClickHouse putting the tuple together.
_COLUMNS = ", ".join(
    [
        *(f"task.{name} AS {name}" for name in (*_SUMS, *_OTHERS)),
        "task.models.name AS model_names, task.models.calls AS model_calls",
        *(f"task.large_results.{name} AS results_{name}" for name in ("tool", *_RESULTS)),
    ]
)
_TOOLS = "CAST(results_tool, 'Array(String)')"
# There can be tens of thousands of groups, so each function keeps a small state. `anyHeavy` finds a majority.
_FIGURES = ", ".join(
    [
        *(f"sum({name}) AS sum_{name}" for name in _SUMS),
        *(f"anyHeavyIf({name}, {name} != '') AS top_{name}" for name in ("busiest_tool", "changes_at")),
        "sumMap(CAST(model_names, 'Array(String)'), model_calls) AS by_model",
        *(
            f"{how}MapIf({_TOOLS}, results_{name}, notEmpty(results_tool)) AS of_{name}"
            for name, how in _RESULTS.items()
        ),
        "if(any(has_agents), own_agent, any(first_agent)) AS only_agent",
        "count() AS runs, countIf(usd > 0) AS priced_runs, countIf(NOT is_priced) AS unpriced_runs",
        "quantilesExactIf(0.5, 0.75, 0.95)(usd, usd > 0) AS usd_spread",
        "quantilesExact(0.5, 0.75, 0.95)(calls) AS calls_spread",
        "ifNotFinite(avgIf(log_usd, usd > 0), 0) AS log_mean",
        "ifNotFinite(varSampIf(log_usd, usd > 0), 0) AS log_variance",
        "min(began_ms) / 1000 AS first, max(began_ms) / 1000 AS last, any(lagging) AS laggards",
    ]
)
_IS_OVER = "(task.is_finished OR received_ms < {idle:UInt64})"
_RUNS = """FROM trace_totals FINAL WHERE task.calls > 0 AND NOT task.has_loop AND first_received_ms >= {since:UInt64}
    AND (empty({services:Array(String)}) OR service IN {services:Array(String)})
    AND task.began_ms BETWEEN {since:UInt64} AND {until:UInt64} AND NOT imported"""
_SINCE_RESTART = """AND task.began_ms >= arrayPushFront({restarts:Array(UInt64)}, 0)[
    indexOf({restarted:Array(String)}, concat(hex(service), ' ', hex(environment))) + 1]"""
# The recent runs are those of the last hour, or of the second half of a young service's time, and at least 20.
_PLACES = f"""SELECT service, environment, min(version) != max(version) AS has_versions,
        minIf(toString(task.agent), {_IS_OVER}) AS first_agent,
        first_agent != maxIf(task.agent, {_IS_OVER}) AS has_agents,
        max(task.began_ms) AS latest, latest - greatest(
            least({HOUR_MS}, (latest - min(task.began_ms)) / 2),
            toFloat64(latest) + groupArraySortedIf({MIN_RUNS})(-toFloat64(task.began_ms), {_IS_OVER})[-1] + 1
        ) AS cut,
        avgIf(task.began_ms, {_IS_OVER}) AS middle,
        arrayCount(began -> began <= middle, groupArrayIf(task.began_ms, NOT {_IS_OVER}))
            / countIf({_IS_OVER}) AS lagging
    @RUNS GROUP BY service, environment"""
_RUNS_WITH_PLACES = f"""FROM (
        SELECT service, environment, version, {_COLUMNS}, log(usd) AS log_usd, cityHash64(run_id) AS run,
            cityHash64(service, environment, version, task.agent) AS own_kind @RUNS AND {_IS_OVER}
    ) AS t JOIN ({_PLACES}) AS places USING (service, environment)"""
_BY_AGENT = "ARRAY JOIN if(has_agents AND agent != '', ['', toString(agent)], ['']) AS own_agent"
# One runaway would blur a version's sums, and widen its variance enough to hide a rise.
_CEILINGS = f"""SELECT cityHash64(service, environment, version, task.agent) AS kind, min(task.began_ms) AS kind_began,
        exp(avg(log(task.usd)) + greatest({MAX_DEVIATIONS} * stddevPop(log(task.usd)), log(3))) AS ceiling
    @RUNS AND {_IS_OVER} AND task.usd > 0 GROUP BY kind HAVING count() >= {MIN_RUNS_OF_AGENT}"""
_ENOUGH = f"HAVING runs >= if(own_agent = '', 1, {MIN_RUNS_OF_AGENT})"
_SAME_HOUR = f"""usd > 0 AND latest - began_ms > {DAY_MS - HOUR_MS // 4}
    AND (latest - began_ms + {HOUR_MS // 4}) % {DAY_MS} < latest - cut + {HOUR_MS // 2}"""
_MOST_OPENINGS_DIFFER = f"uniqUpTo({MAX_OPENINGS})(opening) > least(count() / 2, {MAX_OPENINGS})"


class CostProfiles:
    """`restarts` leaves out a place's runs before some time. With no `services`, all are read."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def usual(
        self, since: float, now: float, restarts: Mapping[Place, float], services: Collection[str] = ()
    ) -> list[CostProfile]:
        """Without the runs that passed a learned limit."""
        sql = f"""SELECT service, environment, own_agent, {_FIGURES}
            {_RUNS_WITH_PLACES} {_BY_AGENT} WHERE NOT is_outlier GROUP BY service, environment, own_agent {_ENOUGH}"""
        return self._read(sql, since, now, restarts, services)

    def by_stage(
        self, since: float, now: float, restarts: Mapping[Place, float], services: Collection[str] = ()
    ) -> list[CostProfile]:
        """By version. Of the only version, or one that has settled, the recent runs are a stage of their own."""
        sql = f"""SELECT service, environment, own_agent, version, {_FIGURES},
                toBool(began_ms > cut AND (NOT has_versions OR kind_began BETWEEN 1 AND cut - {SETTLED_MS}))
                    AS is_recent,
                uniqCombined(12)(run) AS conversations,
                if({_MOST_OPENINGS_DIFFER}, [minIf(opening, opening != ''), max(opening)], []) AS openings,
                if(countIf({_SAME_HOUR}) >= {MIN_RUNS_OF_HOUR}, medianExactIf(usd, {_SAME_HOUR}), 0) AS same_hour_usd
            {_RUNS_WITH_PLACES} LEFT JOIN ({_CEILINGS}) AS ceilings ON own_kind = kind {_BY_AGENT}
            WHERE is_recent OR ceiling = 0 OR usd <= ceiling
            GROUP BY service, environment, own_agent, version, is_recent {_ENOUGH}"""
        return self._read(sql, since, now, restarts, services)

    def active_services(self, since: float) -> list[str]:
        sql = "SELECT DISTINCT service FROM trace_totals WHERE received_ms >= {since:UInt64} AND llm_calls > 0"
        return [row["service"] for row in self._database.rows(sql, since=ms(since))]

    def _read(
        self, sql: str, since: float, now: float, restarts: Mapping[Place, float], services: Collection[str]
    ) -> list[CostProfile]:
        restarts = {
            place: at for place, at in restarts.items() if at > since and (not services or place[0] in services)
        }
        rows = self._database.rows(
            f"{sql.replace('@RUNS', f'{_RUNS} {_SINCE_RESTART}' if restarts else _RUNS)} {LATEST}",
            since=ms(since),
            until=ms(now),
            idle=ms(now - IDLE),
            services=list(services),
            restarted=[" ".join(name.encode().hex().upper() for name in place) for place in restarts],
            restarts=list(map(ms, restarts.values())),
        )
        return msgspec.convert(list(map(_nested, rows)), list[CostProfile], strict=False)


def _nested(row: Row) -> dict[str, Any]:
    by_tool = {name: dict(zip(*row[f"of_{name}"], strict=True)) for name in _RESULTS}
    tools = sorted(by_tool["largest_tokens"], key=lambda tool: -by_tool["usd"].get(tool, 0))[:MAX_TOOLS]
    total = TaskCost(
        **{name: row[f"sum_{name}"] for name in _SUMS},
        agent=row["only_agent"],
        models=tuple(sorted(zip(*row["by_model"], strict=True), key=itemgetter(1), reverse=True)),
        busiest_tool=row["top_busiest_tool"],
        changes_at=row["top_changes_at"],
        large_results=tuple(LargeResults(tool, *(each.get(tool, 0) for each in by_tool.values())) for tool in tools),
    )
    usd = [row["priced_runs"], *row["usd_spread"]] if row["priced_runs"] else []
    return row | {"agent": row["own_agent"], "usd": usd, "calls": [row["runs"], *row["calls_spread"]], "total": total}
