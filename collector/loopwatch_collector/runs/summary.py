"""A trace's totals, as the API and `loopwatch check` report them."""

from datetime import UTC, datetime, timedelta
from typing import Any

from msgspec import Struct, to_builtins
from msgspec.structs import asdict

from loopwatch_collector.model.run import Trace

EPOCH = datetime.fromtimestamp(0, UTC)


class TraceTotals(Struct, frozen=True):
    trace_id: str
    service: str
    started_at: str
    duration_ms: float
    llm_calls: int
    input_tokens: int
    output_tokens: int
    unpriced_calls: int
    cost_usd: float | None
    prevented_calls: int


class ToolCallSummary(Struct, frozen=True):
    name: str
    call_id: str | None
    args_hash: str | None
    started_at: str
    duration_ms: float | None  # None for a call with no span
    span_id: str
    failed: bool


class TraceSummary(TraceTotals, frozen=True):
    tool_calls: list[ToolCallSummary]


def rfc3339(unix_ns: int) -> str:
    return (EPOCH + timedelta(microseconds=unix_ns // 1000)).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def timestamp(seconds: float) -> str | None:
    """None for a time that was never set."""
    return rfc3339(int(seconds * 1e9)) if seconds else None


def trace_totals(trace: Trace) -> TraceTotals:
    counts = trace.counts
    return TraceTotals(
        trace_id=trace.trace_id,
        service=trace.service,
        started_at=rfc3339(trace.start),
        duration_ms=(trace.end - trace.start) / 1e6,
        llm_calls=counts.llm_calls,
        input_tokens=counts.input_tokens,
        output_tokens=counts.output_tokens,
        unpriced_calls=counts.unpriced_calls,
        cost_usd=counts.cost_usd,
        prevented_calls=counts.prevented_calls,
    )


def summary_of(trace: Trace) -> TraceSummary:
    calls = [
        ToolCallSummary(
            name=execution.tool.name,
            call_id=execution.tool.call_id or None,
            args_hash=execution.args_hash,
            started_at=rfc3339(execution.span.start),
            duration_ms=execution.duration_ms,
            span_id=execution.span.span_id,
            failed=execution.failed,
        )
        for execution in trace.tool_runs
    ]
    return TraceSummary(**asdict(trace_totals(trace)), tool_calls=calls)


def summarise(trace: Trace) -> dict[str, Any]:
    """The summary as JSON."""
    document: dict[str, Any] = to_builtins(summary_of(trace))
    return document
