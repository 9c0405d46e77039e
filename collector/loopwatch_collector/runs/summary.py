"""A trace's totals, as the API and `loopwatch check` report them."""

from datetime import UTC, datetime, timedelta
from typing import Any

from loopwatch_collector.model.run import Trace

EPOCH = datetime.fromtimestamp(0, UTC)


def rfc3339(unix_ns: int) -> str:
    return (EPOCH + timedelta(microseconds=unix_ns // 1000)).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def timestamp(seconds: float) -> str | None:
    """None for a time that was never set."""
    return rfc3339(int(seconds * 1e9)) if seconds else None


def summarise(trace: Trace) -> dict[str, Any]:
    counts = trace.counts
    return {
        "trace_id": trace.trace_id,
        "service": trace.service,
        "started_at": rfc3339(trace.start),
        "duration_ms": (trace.end - trace.start) / 1e6,
        "llm_calls": counts.llm_calls,
        "input_tokens": counts.input_tokens,
        "output_tokens": counts.output_tokens,
        "unpriced_calls": counts.unpriced_calls,
        "cost_usd": counts.cost_usd,
        "prevented_calls": counts.prevented_calls,
        "tool_calls": [
            {
                "name": execution.tool.name,
                "call_id": execution.tool.call_id or None,
                "args_hash": execution.args_hash,
                "started_at": rfc3339(execution.span.start),
                "span_id": execution.span.span_id,
                "failed": execution.failed,
            }
            for execution in trace.tool_runs
        ],
    }
