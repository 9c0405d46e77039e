"""Traces in lists, and one trace's totals."""

from msgspec import Struct, convert
from msgspec.structs import asdict

from loopwatch_collector.model.run import Run
from loopwatch_collector.runs.summary import TraceSummary, rfc3339, summary_of, timestamp
from loopwatch_collector.store.browsing import TraceFilter
from loopwatch_collector.store.database import Row
from loopwatch_dashboards.queries.errors import NotFound
from loopwatch_dashboards.queries.trace.tokens import CallCost, call_costs
from loopwatch_dashboards.site import Site


class TraceRow(Struct, frozen=True):
    """A trace's totals, as lists show them."""

    trace_id: str
    service: str
    name: str
    conversation: str
    user: str
    started_at: str
    received_at: str
    duration_ms: float
    llm_calls: int
    tool_calls: int
    prevented_calls: int
    unpriced_calls: int
    errors: int
    input_tokens: int
    output_tokens: int
    cost_usd: float | None
    rules: list[str]


class TraceInRun(TraceSummary, frozen=True):
    """A trace's summary, with the other traces of its run."""

    run: list[str]  # the ids of all its run's traces
    model_calls: list[CallCost]


def costliest_runs(site: Site, wanted: TraceFilter, limit: int) -> list[TraceRow]:
    return _trace_rows(site.stores.browse.costliest_runs(wanted, limit))


def _trace_rows(rows: list[Row]) -> list[TraceRow]:
    for row in rows:
        row["started_at"], row["received_at"] = rfc3339(row["start_ns"]), rfc3339(row["received_ms"] * 10**6)
    return convert(rows, list[TraceRow])


def find_run(site: Site, trace_id: str) -> Run:
    run = site.stores.runs.run_of(trace_id.lower(), site.alerting.setup.prices)
    if not run:
        cut_at = timestamp(site.size_limit.cut_at("facts"))
        early = f" Those from before {cut_at} were deleted early, to keep within retention.max_gb." if cut_at else ""
        raise NotFound(f"There is no such trace. Traces are kept for {site.facts_days:g} days.{early}")
    return run


def trace_in_run(site: Site, trace_id: str) -> TraceInRun:
    run = find_run(site, trace_id)
    traces = {trace.trace_id: trace for trace in run.traces}
    own = traces[trace_id.lower()]
    return TraceInRun(**asdict(summary_of(own)), run=list(traces), model_calls=call_costs(run, own.turns))
