"""Each service's current blind spots. One counts as fixed once enough runs that could have shown it have not."""

from collections import Counter
from collections.abc import Callable

from loopwatch_collector.runs.blind_spots import LOSSES, OF_TOOL_CALLS, Activity, Cause, Coverage, coverage
from loopwatch_collector.store.database import Database, Row, ms
from loopwatch_collector.store.totals import LATEST

CLEAN_RUNS = 3
MAX_FOLLOWED = 30  # causes of one service for which clean runs are counted; any others stay
_ROWS = """trace_totals {final} ARRAY JOIN {each}
    WHERE received_ms BETWEEN {{since:UInt64}} AND {{until:UInt64}} AND first_received_ms <= {{begun:UInt64}}
    AND ({{environment:String}} = '' OR its_environment = {{environment:String}})
    AND NOT ({{only_live:Bool}} AND imported)"""
# A trace has a part for each service that makes calls in it, or has a blind spot in it.
_PART = """arrayDistinct(arrayConcat(
        [(toString(service), toString(environment))],
        arrayMap(guest -> (toString(guest.1), toString(guest.2)), guests),
        arrayMap(seen -> (seen.1, seen.2), sightings)
    )) AS part"""
_OWNS = "arrayMap(own -> own = part.1, callees.service)"
_CAUSES = f"""SELECT spot.1 AS its_service, spot.2 AS its_environment, spot.3 AS kind, spot.4 AS stack,
        spot.5 AS detail, groupUniqArray(100)(if(kind = 'no_price', detail, spot.6)) AS sources,
        uniq(trace_id) AS traces, uniq(run_id) AS runs, min(llm_calls) AS fewest_calls,
        min((received_ms, start_ns)) AS first_at, max((received_ms, start_ns)) AS last_at
    FROM {_ROWS.format(final="FINAL", each="sightings AS spot")}
        AND trace_id IN (SELECT trace_id FROM trace_totals WHERE notEmpty(sightings))
    GROUP BY its_service, its_environment, kind, stack, detail"""
# A run could have shown a blind spot if it has a model, tool or instrumentor that did, and the right kind of call.
_COULD_SHOW = """(has(sources, '') OR hasAny(sources, multiIf(
        kind = 'no_price', priced, kind = 'no_usage', counted, arrayConcat(called, ran, instrumentors)
    ))) AND multiIf(
        kind = 'uninstrumented', has(instrumentors, detail),
        kind = 'attributes_dropped', llm_calls >= fewest_calls,
        kind IN {of_tools:Array(String)}, notEmpty(ran),
        notEmpty(called)
    )"""
_FOLLOWED = f"""SELECT its_service, its_environment, kind, stack, detail, any(runs) AS blind_runs,
        any(last_at).1 AS last_ms, uniqIf(run_id, at <= last_at) AS runs_until, uniq(run_id) AS all_runs
    FROM (
        SELECT part.1 AS its_service, part.2 AS its_environment, run_id, (received_ms, start_ns) AS at, llm_calls,
            arrayMap(seen -> (seen.1, seen.3, seen.4, seen.5), sightings) AS shown,
            arrayFilter((name, own, tool) -> own AND NOT tool, callees.name, {_OWNS} AS owns, callees.is_tool)
                AS called,
            arrayFilter((name, own, has_price) -> own AND has_price, callees.name, owns, callees.priced) AS priced,
            arrayFilter((name, own, has_input) -> own AND has_input, callees.name, owns, callees.has_input) AS counted,
            arrayFilter((name, own, is_tool) -> own AND is_tool, callees.name, owns, callees.is_tool) AS ran,
            arrayMap(scope -> replaceOne(scope, concat(part.1, ' '), ''), scopes) AS instrumentors
        FROM {_ROWS.format(final="FINAL", each=_PART)}
    ) AS totals JOIN (
        SELECT * FROM ({_CAUSES}) WHERE kind NOT IN {{losses:Array(String)}}
        ORDER BY traces DESC LIMIT {MAX_FOLLOWED} BY its_service
    ) AS sighted USING (its_service, its_environment)
    WHERE at >= first_at AND (has(shown, (its_service, kind, stack, detail)) OR {_COULD_SHOW})
    GROUP BY its_service, its_environment, kind, stack, detail"""
_DOINGS = f"""SELECT part.1 AS its_service, part.2 AS its_environment, trace_id,
    llm_calls + tool_calls + prevented_calls > 0 AS has_call,
    arrayExists((own, is_tool) -> own AND NOT is_tool, {_OWNS} AS owns, callees.is_tool) AS has_model_call,
    arrayExists((own, has_output) -> own AND has_output, owns, callees.has_output) AS has_answer"""
# What a trace had shown before its latest revision still counts, so this needs no FINAL. Most traces have only their
# own part, and reading the others apart takes half the time.
_ACTIVITY = f"""SELECT its_service, any(its_environment) AS one_environment, uniq(trace_id) AS traces,
        max(has_call) AS has_calls, max(has_model_call) AS has_model_calls, max(has_answer) AS has_answers
    FROM (
        {_DOINGS} FROM {_ROWS.format(final="", each="[(service, environment)] AS part")} UNION ALL
        {_DOINGS} FROM {_ROWS.format(final="", each=_PART)} AND (notEmpty(guests) OR notEmpty(sightings))
    ) GROUP BY its_service ORDER BY traces DESC LIMIT 2000"""
Place = tuple[str, str, Cause]  # with its service and environment


class CoverageStore:
    def __init__(
        self, database: Database, has_price: Callable[[str], bool], environment: str = "", only_live: bool = False
    ) -> None:
        """`has_price` says whether the settings of today give a model's price."""
        self._database, self._has_price, self._environment = database, has_price, environment
        self._only_live = only_live

    def between(self, since: float, until: float, begun_by: float = 2**40) -> Coverage:
        times = {"since": ms(since), "until": ms(until), "begun": ms(begun_by)}
        sighted, gone = self._blind_spots(times)
        services = {row["its_service"]: _activity(row) for row in self._rows(f"{_ACTIVITY} {LATEST}", **times)}
        traces: Counter[tuple[str, Cause]] = Counter()
        for (service, environment, cause), count in reversed(sighted.items()):
            if (service, environment, cause) not in gone:
                traces[service, cause] += count
                services.setdefault(service, Activity()).environment = environment
        return coverage(traces, services)

    def gone(self, since: float, until: float) -> dict[tuple[str, Cause], int]:
        """The blind spots that were fixed by `until` in all environments, each with its last time received, in ms."""
        sighted, gone = self._blind_spots({"since": ms(since), "until": ms(until), "begun": ms(until)})
        staying = {(service, cause) for service, _, cause in sighted.keys() - gone.keys()}
        in_order = sorted(gone.items(), key=lambda each: each[1])
        return {(service, cause): at for (service, _, cause), at in in_order if (service, cause) not in staying}

    def _blind_spots(self, times: dict[str, int]) -> tuple[dict[Place, int], dict[Place, int]]:
        """How many traces show each blind spot, most first, and when each fixed one was last seen."""
        found = self._rows(f"{_CAUSES} ORDER BY traces DESC LIMIT 2000 {LATEST}", **times)
        sighted = [row for row in found if not (row["kind"] == "no_price" and self._has_price(row["detail"]))]
        kinds = {"losses": list(LOSSES), "of_tools": list(OF_TOOL_CALLS)}
        followed = self._rows(f"{_FOLLOWED} {LATEST}", **times, **kinds) if sighted else []
        gone = {_place(row): row["last_ms"] for row in followed if _has_gone(row)}
        return {_place(row): row["traces"] for row in sighted}, gone

    def _rows(self, sql: str, **parameters: object) -> list[Row]:
        return self._database.rows(sql, environment=self._environment, only_live=self._only_live, **parameters)


def _activity(row: Row) -> Activity:
    flags = (bool(row[name]) for name in ("has_calls", "has_model_calls", "has_answers"))
    return Activity(row["one_environment"], row["traces"], *flags)


def _place(row: Row) -> Place:
    return row["its_service"], row["its_environment"], (row["kind"], row["stack"], row["detail"])


def _has_gone(row: Row) -> bool:
    """A blind spot that shows in every tenth run needs thirty clean runs, and not three."""
    usual_gap = (row["runs_until"] - row["blind_runs"]) / row["blind_runs"]
    return bool(row["all_runs"] - row["runs_until"] >= CLEAN_RUNS * max(usual_gap, 1))
