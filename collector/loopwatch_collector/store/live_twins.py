"""Finds the imported traces whose calls an agent has sent under other ids, as Claude Code and Codex do."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence

from loopwatch_collector.model.facts import SpanFacts
from loopwatch_collector.store.database import Database, chunks

Tokens = tuple[int, int]  # in and out
SLACK_NS = 10**9  # between two reports of one call, which share a machine's clock
MAX_DELAY_MS = 3_600_000  # between that clock and the time received


def traces_sent_live(database: Database, spans: Sequence[SpanFacts]) -> set[str]:
    """Those of which most model calls have a live one with the same tokens, at the same time.

    No id is common to every export and its agent's spans, and a session's differs in a fork or a sub-agent.
    """
    calls = [
        (span, (usage.input, usage.output))
        for span in spans
        if span.model and (usage := span.model.usage) and usage.input
    ]
    starts = _live_starts(database, calls) if calls else {}
    votes = Counter[str]()
    for span, tokens in calls:
        alike = starts.get(tokens, [])
        first = bisect_left(alike, span.start - SLACK_NS)
        votes[span.trace_id] += 1 if first < len(alike) and alike[first] <= span.end + SLACK_NS else -1
    return {trace_id for trace_id, lead in votes.items() if lead > 0}


def _live_starts(database: Database, calls: Sequence[tuple[SpanFacts, Tokens]]) -> dict[Tokens, list[int]]:
    sql = """SELECT input_tokens, output_tokens, arraySort(groupUniqArray(start_ns)) AS starts FROM calls
        WHERE received_ms BETWEEN {since:UInt64} AND {until:UInt64} AND NOT (imported OR is_tool OR is_deleted)
            AND (input_tokens, output_tokens) IN (
                SELECT arrayJoin(arrayZip({inputs:Array(UInt64)}, {outputs:Array(UInt64)})))
        GROUP BY input_tokens, output_tokens"""
    ends = [span.end // 10**6 for span, _ in calls]
    period = {"since": max(0, min(ends) - MAX_DELAY_MS), "until": max(ends) + MAX_DELAY_MS}
    return {
        (row["input_tokens"], row["output_tokens"]): list(map(int, row["starts"]))
        for some in chunks({tokens for _, tokens in calls})
        for row in database.rows(sql, inputs=[n for n, _ in some], outputs=[n for _, n in some], **period)
    }
