"""A trace's totals, as the API and `loopwatch check` report them."""

from datetime import UTC, datetime, timedelta
from typing import Any

from loopwatch_collector.runs.run import Trace

EPOCH = datetime.fromtimestamp(0, UTC)


def rfc3339(unix_ns: int) -> str:
    return (EPOCH + timedelta(microseconds=unix_ns // 1000)).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def timestamp(seconds: float) -> str | None:
    """None for a time that was never set."""
    return rfc3339(int(seconds * 1e9)) if seconds else None


def summarise(trace: Trace) -> dict[str, Any]:
    usages = [turn.model.usage for turn in trace.turns if turn.model.usage]
    return {
        "trace_id": trace.trace_id,
        "service": trace.service,
        "started_at": rfc3339(trace.start),
        "duration_ms": (trace.end - trace.start) / 1e6,
        "llm_calls": len(trace.turns),
        "input_tokens": sum(usage.input for usage in usages),
        "output_tokens": sum(usage.output for usage in usages),
        "unpriced_calls": sum(turn.unpriced for turn in trace.turns),
        "cost_usd": trace.cost,
        "prevented_calls": len(trace.executions) - len(trace.tool_runs),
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
