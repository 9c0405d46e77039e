"""A run's spans as rows of a waterfall, with repeats and retries folded."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from loopwatch_alerts.config.policy import Policy
from loopwatch_alerts.rules import judge
from loopwatch_collector.model.facts import SpanFacts
from loopwatch_collector.model.run import Execution, Run, Trace, Turn, total_cost
from loopwatch_collector.runs.summary import rfc3339
from loopwatch_collector.runs.totals import repeated_executions

Json = dict[str, Any]
MARKING_RULES = {"tool_loop": "loop", "duplicate_id": "duplicate", "duplicate_write": "duplicate"}
MOST_ROWS = 20_000
MOST_BARS = 150
OPEN_UP_TO = 10  # repeats; a longer fold starts closed


def waterfall_of(run: Run, policy: Policy, all_spans: bool) -> Json:
    marks = {
        span.span_id: MARKING_RULES[finding.rule]
        for finding in reversed(list(judge([run], policy)))
        if finding.rule in MARKING_RULES
        for span in finding.evidence
    }
    start, end = run.traces[0].start, max(trace.end for trace in run.traces)
    repeats = repeated_executions(run)
    rows = [
        row for trace in run.traces for row in _rows(trace, marks, repeats, all_spans or not (run.turns or run.calls))
    ]
    for row in rows:
        began, ended = row.pop("times")
        row["left"] = round(min(100 * (began - start) / max(end - start, 1), 99.5), 2)
        row["width"] = round(max(100 * (ended - began) / max(end - start, 1), 0.5), 2)
    usages = [turn.model.usage for turn in run.turns if turn.model.usage]
    first = run.traces[0]
    suggested = min(rows, key=lambda row: (not row["mark"], not row["prevented"], row["kind"] not in ("model", "tool")))
    return {
        "service": run.service,
        "name": next((trace.name for trace in run.traces if trace.turns), first.name),
        "version": first.first_call.version,
        "environment": first.first_call.environment,
        "conversation": run.conversation,
        "user": run.user,
        "trace_ids": [trace.trace_id for trace in run.traces],
        "started_at": rfc3339(start),
        "duration_ms": (end - start) / 1e6,
        "is_running": any(trace.root is None for trace in run.traces[-1:]),
        "llm_calls": len(run.turns),
        "tool_calls": sum(len(trace.tool_runs) for trace in run.traces),
        "prevented_calls": sum(len(call.blocked) for call in run.calls),
        "input_tokens": sum(usage.input for usage in usages),
        "output_tokens": sum(usage.output for usage in usages),
        "unpriced_calls": sum(turn.unpriced for turn in run.turns),
        "cost_usd": total_cost(run.turns),
        "context": _context_growth(run, marks),
        "rows": _fold_repeats(_fold_attempts(rows[:MOST_ROWS])),
        "hidden_spans": sum(len(trace.spans) for trace in run.traces) - min(len(rows), MOST_ROWS),
        "suggested_span": suggested["span_id"],
    }


def _rows(trace: Trace, marks: dict[str, str], repeats: set[Execution], all_spans: bool) -> Iterator[Json]:
    turns = {turn.span.span_id: turn for turn in trace.turns}
    executions = {execution.span.span_id: execution for execution in trace.executions}
    children: dict[str, list[SpanFacts]] = defaultdict(list)
    for span in trace.spans.values():
        children[span.parent_id if span.parent_id in trace.spans else ""].append(span)
    # The framework's own plumbing is left out, unless it is the root or holds the reason why the run stopped.
    shown = {*turns, *executions} | {s.span_id for s in trace.spans.values() if s.agent or s.step_limit or s.guard}
    if turns or executions:
        shown |= {span.span_id for span in trace.spans.values() if not span.parent_id}
    seen: set[str] = set()
    stack = [(span, 0) for span in reversed([*children[""], *trace.spans.values()])]  # the rest: a cycle of parents
    while stack:
        span, depth = stack.pop()
        if span.span_id in seen:
            continue
        seen.add(span.span_id)
        is_shown = all_spans or span.span_id in shown
        if is_shown:
            execution = executions.get(span.span_id)
            yield _row(span, depth, turns.get(span.span_id), execution) | {
                "mark": marks.get(span.span_id, ""),
                "repeat": execution in repeats if execution else span.span_id in marks,
            }
        stack += [(child, depth + is_shown) for child in reversed(children.get(span.span_id, ()))]


def _row(span: SpanFacts, depth: int, turn: Turn | None, execution: Execution | None) -> Json:
    usage = turn.model.usage if turn else None
    kind = "model" if turn else "tool" if execution else "agent" if span.agent else "guard" if span.guard else "span"
    return {
        "trace_id": span.trace_id,
        "span_id": span.span_id,
        "kind": kind,
        "name": (turn.model.model if turn else execution.tool.name if execution else span.agent) or span.name,
        "depth": depth,
        "times": (span.start, span.end),
        "duration_ms": (span.end - span.start) / 1e6,
        "failed": execution.failed if execution else span.failed,
        "prevented": bool(execution and execution.prevented),
        "step_limit": span.step_limit,
        "same_call": (kind, execution.tool.name, execution.args_hash or execution.tool.call_id) if execution else kind,
        "input_tokens": usage and usage.input,
        "output_tokens": usage and usage.output,
        "cost_usd": turn and turn.cost,
        "unpriced": bool(turn and turn.unpriced),
    }


def _fold_attempts(rows: list[Json]) -> list[Json]:
    """Failures of one call, one straight after another, that end in its success."""
    folded: list[Json] = []
    failures: list[Json] = []
    last = None
    for row in rows:
        call = row.pop("same_call"), row["depth"]
        if failures and (call != last or row["prevented"]):
            folded += failures
            failures = []
        last = call
        if row["failed"] and row["kind"] in ("model", "tool") and not row["mark"]:
            failures.append(row)
        elif failures:
            attempts, failures = [*failures, row], []
            left = attempts[0]["left"]
            whole = {"left": left, "width": round(row["left"] + row["width"] - left, 2)}
            totals = {"duration_ms": sum(each["duration_ms"] for each in attempts), "repeat": False}
            folded.append(row | whole | totals | {"fold": "attempts", "count": len(attempts), "rows": attempts})
        else:
            folded.append(row)
    return folded + failures


def _fold_repeats(rows: list[Json]) -> list[Json]:
    """From a loop's second repeat to its last, with the model calls between them."""
    stretches: list[list[int]] = [[]]
    for index, row in enumerate(rows):
        if row["mark"] == "loop" and row["repeat"]:
            stretches[-1].append(index)
        elif row["kind"] == "tool" and stretches[-1]:
            stretches.append([])
    folded, position = [], 0
    for repeats in (each for each in stretches if len(each) > 2):
        inside = rows[repeats[0] + 1 : repeats[-1] + 1]
        costs = [row["cost_usd"] for row in inside if row["cost_usd"] is not None]
        last, count = inside[-1], len(repeats) - 1
        about = {"fold": "repeats", "count": count, "open": count <= OPEN_UP_TO, "rows": inside}
        extent = {"left": inside[0]["left"], "width": round(last["left"] + last["width"] - inside[0]["left"], 2)}
        totals = {"cost_usd": sum(costs) if costs else None, "duration_ms": None, "input_tokens": None}
        folded += [*rows[position : repeats[0] + 1], last | about | extent | totals]
        position = repeats[-1] + 1
    return folded + rows[position:]


def _context_growth(run: Run, marks: dict[str, str]) -> list[Json]:
    """Input tokens of each model call. In a very long run, of the largest among each few."""
    wasteful = {call.turn for call in run.calls if call.span.span_id in marks}
    points: list[Json] = [
        {
            "number": number,
            "trace_id": turn.span.trace_id,
            "span_id": turn.span.span_id,
            "input_tokens": turn.model.usage.input if turn.model.usage else 0,
            "marked": turn in wasteful,
        }
        for number, turn in enumerate(run.turns, 1)
    ]
    size = len(points) // MOST_BARS + 1
    return [max(points[at : at + size], key=lambda p: p["input_tokens"]) for at in range(0, len(points), size)]
