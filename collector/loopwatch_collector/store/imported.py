"""What the store holds of the traces in an import."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from loopwatch_collector.store.browsing import HAS_CALLS
from loopwatch_collector.store.content_schema import IS_PIECE
from loopwatch_collector.store.database import Database, Row, chunks
from loopwatch_collector.store.span_tables import OF_TRACES
from loopwatch_collector.store.totals import LATEST

SpanIds = set[tuple[str, str]]  # each with its trace's


class KnownSpans(NamedTuple):
    with_facts: SpanIds
    with_content: SpanIds
    live_traces: set[str]  # those with a span that an agent sent


def known_spans(database: Database, trace_ids: Iterable[str]) -> KnownSpans:
    of_facts = f"SELECT trace_id, span_id, imported FROM span_facts WHERE {OF_TRACES}"
    of_content = f"SELECT trace_id, span_id FROM span_content WHERE {OF_TRACES} AND NOT {IS_PIECE}"
    facts = [row for some in chunks(trace_ids) for row in database.rows(of_facts, ids=some)]
    stored = {row["trace_id"] for row in facts}
    contents = [row for some in chunks(stored) for row in database.rows(of_content, ids=some)]
    return KnownSpans(_ids(facts), _ids(contents), {row["trace_id"] for row in facts if not row["imported"]})


def sums_of_traces(database: Database, trace_ids: Sequence[str]) -> Row:
    """A run counts with its first trace, as on the overview."""
    sql = f"""SELECT countIf(trace_id = run_id AND {HAS_CALLS}) AS runs, sum(llm_calls) AS model_calls,
            sum(unpriced_calls) AS unpriced, sum(ifNull(cost_usd, 0)) AS usd,
            minOrNull(first_received_ms) / 1000 AS first, maxOrNull(received_ms) / 1000 AS last
        FROM trace_totals FINAL WHERE trace_id IN {{ids:Array(String)}} {LATEST}"""
    return database.rows(sql, ids=list(trace_ids))[0]


def _ids(rows: Iterable[Row]) -> SpanIds:
    return {(row["trace_id"], row["span_id"]) for row in rows}
