"""What the dashboards ask of the totals."""

from dataclasses import asdict, dataclass

from loopwatch_collector.store.database import Database, Row, ms
from loopwatch_collector.store.totals import CALLS, LATEST

HAS_CALLS = "llm_calls + tool_calls + prevented_calls > 0"
CANDIDATES = 4  # for each of the costliest runs that is asked for
CONDITIONS = {
    "service": "(service = {service:String} OR has(guests.service, {service:String}))",
    "environment": "(environment = {environment:String} OR has(guests.environment, {environment:String}))",
}


@dataclass(frozen=True)
class TraceFilter:
    since: float  # by the time received
    service: str = ""
    environment: str = ""
    until: float = 2**40

    @property
    def parameters(self) -> dict[str, object]:
        return asdict(self) | {"since": ms(self.since), "until": ms(self.until)}


def calls_within(wanted: TraceFilter) -> str:
    """A condition on `calls`. A call counts for its own service and time, which need not be those of its trace."""
    labels = [f"{name} = {{{name}:String}}" for name in CONDITIONS if getattr(wanted, name)]
    return " AND ".join(["received_ms BETWEEN {since:UInt64} AND {until:UInt64}", *labels])


class Browser:
    def __init__(self, database: Database) -> None:
        self._database = database

    def costliest_runs(self, wanted: TraceFilter, limit: int) -> list[Row]:
        """Each as its first trace in the range, with the sums of its calls that match the filter."""
        sums = {
            "llm_calls": "countIf(NOT is_tool)",
            "tool_calls": "countIf(is_tool AND NOT prevented)",
            "prevented_calls": "countIf(prevented)",
            "unpriced_calls": "countIf(unpriced)",
            "errors": "countIf(failed)",
            "input_tokens": "sum(input_tokens)",
            "output_tokens": "sum(output_tokens)",
            "cost_usd": "round(sum(cost_usd), 10)",
            "received_ms": "max(received_ms)",
        } | ({"service": "any(service)"} if wanted.service else {})
        sql = f"""SELECT argMin(trace_id, start_ns) AS first,
                {", ".join(f"{value} AS all_{name}" for name, value in sums.items())}
            FROM {CALLS} AND {calls_within(wanted)} AND @WHICH
            GROUP BY run_id HAVING all_cost_usd > 0 ORDER BY all_cost_usd DESC, first LIMIT {limit:d} {LATEST}"""
        # A run's traces cost at least as much as its calls in the range, and are far quicker to add up.
        likely = self._costliest_by_traces(wanted, CANDIDATES * limit)
        times = " OR ".join(f"received_ms BETWEEN {run['began']:d} AND {run['ended']:d}" for run in likely) or "false"
        which = f"({times}) AND cityHash64(run_id) IN {{runs:Array(UInt64)}}"
        found = self._database.rows(sql.replace("@WHICH", which), runs=[r["run"] for r in likely], **wanted.parameters)
        least = found[-1]["all_cost_usd"] if len(found) == limit else 0
        if len(likely) == CANDIDATES * limit and least < likely[-1]["usd"]:  # another run could have cost more
            which = f"""cityHash64(run_id) IN (SELECT cityHash64(run_id) AS run FROM {CALLS} AND {calls_within(wanted)}
                GROUP BY run ORDER BY round(sum(cost_usd), 10) DESC NULLS LAST, run LIMIT {limit:d})"""
            found = self._database.rows(sql.replace("@WHICH", which), **wanted.parameters)
        runs = {row["first"]: {name: row[f"all_{name}"] for name in sums} for row in found}
        return [row | runs[row["trace_id"]] for row in self._traces(list(runs))]

    def _costliest_by_traces(self, wanted: TraceFilter, limit: int) -> list[Row]:
        labels = [condition for name, condition in CONDITIONS.items() if getattr(wanted, name)]
        where = " AND ".join(["received_ms >= {since:UInt64}", "first_received_ms <= {until:UInt64}", *labels])
        sql = f"""SELECT cityHash64(run_id) AS run, round(sum(cost_usd), 10) AS usd,
                min(first_received_ms) AS began, max(received_ms) AS ended
            FROM trace_totals FINAL WHERE {where} AND cost_usd > 0
            GROUP BY run ORDER BY usd DESC, run LIMIT {limit:d}"""
        return self._database.rows(f"{sql} {LATEST}", **wanted.parameters)

    def _traces(self, ids: list[str]) -> list[Row]:
        sql = """SELECT trace_id, service, name, conversation, user, start_ns,
                (end_ns - start_ns) / 1e6 AS duration_ms, rules
            FROM trace_totals WHERE trace_id IN {ids:Array(String)}
            ORDER BY revision DESC LIMIT 1 BY trace_id"""
        found = {row["trace_id"]: row for row in self._database.rows(sql, ids=ids)} if ids else {}
        return [found[trace_id] for trace_id in ids if trace_id in found]

    def services(self) -> list[Row]:
        """With those that only make calls within the traces of others."""
        sql = """SELECT service, environment FROM (
                SELECT DISTINCT service, environment FROM trace_totals UNION DISTINCT
                SELECT DISTINCT guest.service, guest.environment FROM trace_totals ARRAY JOIN guests AS guest
            ) ORDER BY service LIMIT 1000"""
        return self._database.rows(sql)

    def has_service(self, name: str) -> bool:
        sql = "SELECT 1 FROM trace_totals WHERE service = {name:String} OR has(guests.service, {name:String}) LIMIT 1"
        return bool(self._database.value(sql, name=name))
