"""How `span_content` holds text that many spans repeat. See pieces.py for how a span is cut.

| Row          | `span_id` | `span`                | `dictionary`, `number` | `pieces`                     |
|--------------|-----------|-----------------------|------------------------|------------------------------|
| A short span | its own   | its JSON              | dictionary 0           | none                         |
| A cut span   | its own   | the start of its JSON | unique                 | the numbers of the remainder |
| A piece      | empty     | its text              | unique, but for copies | none                         |

A piece has the time, trace and service of one span that uses it: its owner. So a condition that deletes spans also
deletes their pieces, once those that other spans use have been copied to new owners. See content_deletions.py.
"""

IS_PIECE = "span_id = ''"

MESSAGES = [
    """ALTER TABLE span_content
        ADD COLUMN IF NOT EXISTS dictionary UInt64 CODEC(ZSTD(1)),
        ADD COLUMN IF NOT EXISTS number UInt32 CODEC(Delta, ZSTD(1)),
        ADD COLUMN IF NOT EXISTS pieces Array(UInt32) CODEC(Delta(4), ZSTD(1)),
        ADD COLUMN IF NOT EXISTS handover UInt64 CODEC(ZSTD(1)),
        ADD INDEX IF NOT EXISTS by_number number TYPE minmax GRANULARITY 4""",
    """CREATE TABLE IF NOT EXISTS content_deletions {on_cluster} (received_ms UInt64, id UInt64)
    ENGINE = {replicated}MergeTree PARTITION BY intDiv(received_ms, 86400000) ORDER BY id SETTINGS {durable}""",
]

# The pieces are on the join's left, which is streamed. Only the spans that a query asks for are held in memory.
_CUT_SPANS = f"""SELECT trace_id, span_id, service, start_ns, received_ms,
        max(head) || arrayStringConcat(arrayMap(p -> p.2, arraySort(groupUniqArray((place, text))))) AS whole
    FROM (SELECT dictionary, number AS piece, span AS text FROM span_content WHERE {IS_PIECE}) AS texts
    JOIN (
        SELECT trace_id, span_id, service, start_ns, received_ms, dictionary, number, piece, place,
            if(place = 1, span, '') AS head, length(pieces) AS needed
        FROM span_content ARRAY JOIN pieces AS piece, arrayEnumerate(pieces) AS place WHERE NOT is_log
    ) AS uses USING (dictionary, piece)
    GROUP BY trace_id, span_id, service, start_ns, received_ms, dictionary, number
    HAVING uniqExact(place) = any(needed)"""

# Each span once, with all its JSON. Grouping lets a filter on time, trace or service reach the table, which LIMIT BY
# would not.
WHOLE_SPANS = f"""SELECT trace_id, span_id, service, start_ns, argMin(whole, received_ms) AS span FROM (
        SELECT trace_id, span_id, service, start_ns, received_ms, span AS whole FROM span_content
        WHERE NOT is_log AND dictionary = 0
        UNION ALL {_CUT_SPANS}
    ) GROUP BY trace_id, span_id, service, start_ns"""
