"""What the dashboards ask of the totals."""

from dataclasses import asdict, dataclass

from loopwatch_collector.store.database import Database, Row, ms
from loopwatch_collector.store.totals import LATEST

HAS_CALLS = "llm_calls + tool_calls + prevented_calls > 0"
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
        """Each as its first trace, with the calls, tokens and cost of all its traces."""
        sums = ("llm_calls", "tool_calls", "unpriced_calls", "input_tokens", "output_tokens", "cost_usd")
        # Choosing the runs by their cost alone, and then summing the rest for those, is quicker.
        sql = f"""SELECT cityHash64(run_id) AS run FROM {{rows}} GROUP BY run HAVING sum(cost_usd) > 0
            ORDER BY sum(cost_usd) DESC, run LIMIT {limit:d}"""
        chosen = ", ".join(str(row["run"]) for row in self._rows(sql, wanted))
        sql = f"""SELECT argMin(trace_id, start_ns) AS first, {", ".join(f"sum({each}) AS all_{each}" for each in sums)}
            FROM {{rows}} AND cityHash64(run_id) IN ({chosen})
                AND trace_id IN (SELECT trace_id FROM trace_totals WHERE cityHash64(run_id) IN ({chosen}))
            GROUP BY run_id ORDER BY all_cost_usd DESC, first"""
        found = self._rows(sql, wanted) if chosen else []
        runs = {row["first"]: {each: row[f"all_{each}"] for each in sums} for row in found}
        return [row | runs[row["trace_id"]] for row in self._traces(list(runs))]

    def _traces(self, ids: list[str]) -> list[Row]:
        sql = """SELECT trace_id, service, name, conversation, user, received_ms, start_ns,
                (end_ns - start_ns) / 1e6 AS duration_ms, llm_calls, tool_calls, prevented_calls, unpriced_calls,
                errors, input_tokens, output_tokens, cost_usd, rules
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

    def _rows(self, sql: str, wanted: TraceFilter) -> list[Row]:
        labels = [condition for name, condition in CONDITIONS.items() if getattr(wanted, name)]
        where = " AND ".join(["received_ms BETWEEN {since:UInt64} AND {until:UInt64}", HAS_CALLS, *labels])
        sql = sql.replace("{rows}", f"trace_totals FINAL WHERE {where}")
        return self._database.rows(f"{sql} {LATEST}", **wanted.parameters)
