"""Where messages are stored."""

MESSAGES: list[str] = []

# Each span once. Grouping lets a filter on time, trace or service reach the table, which LIMIT BY would not.
WHOLE_SPANS = """SELECT trace_id, span_id, service, start_ns, argMin(span, received_ms) AS span FROM span_content
    WHERE NOT is_log GROUP BY trace_id, span_id, service, start_ns"""
