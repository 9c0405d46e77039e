"""The model calls that alerts name as wasted. Alerts that name the same call share its cost, so any sum is right."""

from collections.abc import Iterable, Sequence

from msgspec import Struct, convert
from msgspec.structs import replace

from loopwatch_collector.store.browsing import TraceFilter
from loopwatch_collector.store.database import Database, Row, chunks, ms
from loopwatch_collector.store.revisions import next_revision
from loopwatch_collector.store.run_costs import SAVING

WASTED = "wasted_calls FINAL WHERE NOT withdrawn"
UNPRICED = "uniqExactIf((trace_id, span_id), cost_usd IS NULL)"
IN_SCOPE = """received_ms BETWEEN {since:UInt64} AND {until:UInt64}
    AND ({service:String} = '' OR service = {service:String})
    AND ({environment:String} = '' OR environment = {environment:String})"""


class WastedCall(Struct, frozen=True, gc=False):
    """One call as one alert names it. An alert from before these were stored has one, with no span, for all."""

    trace_id: str
    start_ns: int
    span_id: str
    alert_id: str
    problem_id: str
    tool: str
    service: str  # the call's own
    environment: str
    received_ms: int
    cost_usd: float | None
    share_usd: float | None = None
    withdrawn: bool = False
    revision: int = 0


class WasteStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def write(self, calls: Sequence[WastedCall]) -> None:
        revision = next_revision()
        self._database.insert("wasted_calls", [replace(call, revision=revision) for call in calls])

    def of_traces(self, trace_ids: Iterable[str]) -> list[WastedCall]:
        sql = f"SELECT * EXCEPT revision FROM {WASTED} AND trace_id IN {{ids:Array(String)}}"
        rows = [row for some in chunks(trace_ids) for row in self._database.rows(sql, ids=some)]
        return convert(rows, list[WastedCall])

    def by_problem(self, wanted: TraceFilter, limit: int) -> list[Row]:
        """The most wasteful problems."""
        sql = f"""SELECT problem_id, service, any(of_tool) AS what, {SAVING}
            FROM (
                SELECT problem_id, service, trace_id, any(tool) AS of_tool, sum(ifNull(share_usd, 0)) AS amount,
                    max(received_ms) AS at
                FROM {WASTED} AND {IN_SCOPE} GROUP BY problem_id, service, trace_id HAVING amount > 0
            ) GROUP BY problem_id, service ORDER BY usd DESC, problem_id LIMIT {limit:d}"""
        return self._database.rows(sql, **wanted.parameters)

    def over_time(self, since: float, until: float, service: str, environment: str, step: int) -> list[Row]:
        sql = f"""SELECT intDiv(received_ms, {step * 1000:d}) * {step:d} AS at, sum(share_usd) AS wasted_usd,
            {UNPRICED} AS unpriced_wasted FROM {WASTED} AND {IN_SCOPE} GROUP BY at"""
        return self._database.rows(sql, since=ms(since), until=ms(until), service=service, environment=environment)
