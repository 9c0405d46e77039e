"""The tables of spans and of what is derived from them.

Everything is partitioned and expired by the time received: a sender's clock can say 1970 or 2109. Spans are also
ordered by it, so inserts only append. A span sent twice is stored twice, and counted once when read.
"""

from loopwatch_collector.store.content_schema import MESSAGES, WHOLE_SPANS

# The columns of the OpenTelemetry Collector's ClickHouse exporter, which Grafana and HyperDX read. Part of the first
# step, so they never change.
_OTEL_COLUMNS = """WITH JSONExtractArrayRaw(span, 'events') AS events, JSONExtractArrayRaw(span, 'links') AS links
    SELECT fromUnixTimestamp64Nano(toInt64(start_ns), 'UTC') AS Timestamp,
        trace_id AS TraceId,
        span_id AS SpanId,
        JSONExtractString(span, 'parent_id') AS ParentSpanId,
        '' AS TraceState,
        JSONExtractString(span, 'name') AS SpanName,
        ['Unspecified', 'Internal', 'Server', 'Client', 'Producer', 'Consumer'][JSONExtractUInt(span, 'kind') + 1]
            AS SpanKind,
        service AS ServiceName,
        JSONExtract(span, 'resource', 'Map(String, String)') AS ResourceAttributes,
        JSONExtractString(span, 'scope') AS ScopeName,
        JSONExtractString(span, 'scope_version') AS ScopeVersion,
        JSONExtract(span, 'attributes', 'Map(String, String)') AS SpanAttributes,
        toUInt64(greatest(JSONExtractInt(span, 'end') - toInt64(start_ns), 0)) AS Duration,
        ['Unset', 'Ok', 'Error'][JSONExtractUInt(span, 'status') + 1] AS StatusCode,
        JSONExtractString(span, 'status_message') AS StatusMessage,
        arrayMap(e -> fromUnixTimestamp64Nano(JSONExtractInt(e, 'time'), 'UTC'), events) AS `Events.Timestamp`,
        arrayMap(e -> JSONExtractString(e, 'name'), events) AS `Events.Name`,
        arrayMap(e -> JSONExtract(e, 'attributes', 'Map(String, String)'), events) AS `Events.Attributes`,
        arrayMap(k -> JSONExtractString(k, 'trace_id'), links) AS `Links.TraceId`,
        arrayMap(k -> JSONExtractString(k, 'span_id'), links) AS `Links.SpanId`,
        arrayMap(k -> '', links) AS `Links.TraceState`,
        arrayMap(k -> JSONExtract(k, 'attributes', 'Map(String, String)'), links) AS `Links.Attributes`"""

FIRST = [
    """CREATE TABLE IF NOT EXISTS span_facts {on_cluster} (
        received_ms UInt64 CODEC(Delta, ZSTD(1)),
        trace_id String,
        span_id String,
        is_log Bool,
        service LowCardinality(String),
        conversation String,
        facts String CODEC(ZSTD(1)),
        PROJECTION by_trace (SELECT trace_id, received_ms ORDER BY trace_id)
    ) ENGINE = {replicated}MergeTree
    PARTITION BY intDiv(received_ms, 86400000) ORDER BY (received_ms, trace_id)
    SETTINGS index_granularity = 256, {durable}""",
    """CREATE TABLE IF NOT EXISTS span_content {on_cluster} (
        received_ms UInt64 CODEC(Delta, ZSTD(1)),
        trace_id String,
        span_id String,
        is_log Bool,
        service LowCardinality(String),
        start_ns UInt64 CODEC(Delta, ZSTD(1)),
        span String CODEC(ZSTD(1))
    ) ENGINE = {replicated}MergeTree
    PARTITION BY intDiv(received_ms, 86400000) ORDER BY (received_ms, trace_id)
    SETTINGS index_granularity = 256, index_granularity_bytes = 2097152, merge_max_block_size_bytes = 4194304,
        max_bytes_to_merge_at_max_space_in_pool = 268435456, {durable}""",
    """CREATE TABLE IF NOT EXISTS trace_keys {on_cluster} (
        key UInt64,
        trace_id String,
        service LowCardinality(String),
        received_ms UInt64,
        start_s UInt64,
        end_s UInt64
    ) ENGINE = {replicated}MergeTree
    PARTITION BY intDiv(received_ms, 86400000) ORDER BY key
    SETTINGS index_granularity = 128, {durable}""",
    """CREATE TABLE IF NOT EXISTS trace_totals {on_cluster} (
        trace_id String,
        revision UInt64,
        run_id String,
        first_received_ms UInt64,
        received_ms UInt64,
        service LowCardinality(String),
        environment LowCardinality(String),
        version LowCardinality(String),
        name LowCardinality(String),
        conversation String,
        user String,
        start_ns UInt64,
        end_ns UInt64,
        spans UInt32,
        errors UInt32,
        llm_calls UInt32,
        tool_calls UInt32,
        prevented_calls UInt32,
        unpriced_calls UInt32,
        input_tokens UInt64,
        output_tokens UInt64,
        cost_usd Nullable(Float64),
        rules Array(LowCardinality(String)),
        blind_spots Array(Tuple(kind LowCardinality(String), stack LowCardinality(String), model String)),
        models Array(Tuple(
            model LowCardinality(String), received_ms UInt64, input_tokens UInt64, output_tokens UInt64,
            cost_usd Float64, priced Bool, unpriced Bool
        )),
        tools Array(Tuple(
            name LowCardinality(String), span_id String, call_id String, args_hash String, start_ns UInt64,
            duration_ms Float64, failed Bool, repeated Bool, prevented Bool
        ))
    ) ENGINE = {replicated}ReplacingMergeTree(revision)
    PARTITION BY intDiv(first_received_ms, 86400000) ORDER BY trace_id
    SETTINGS index_granularity = 1024, {durable}""",
    f"""CREATE VIEW IF NOT EXISTS otel_traces {{on_cluster}} AS
    {_OTEL_COLUMNS}
    FROM span_content WHERE NOT is_log""",
]

# Formats up to 15 kept a trace's calls in arrays, and those of a long trace on further pages. CALL_ROWS moves them.
PAGES = [
    """ALTER TABLE trace_totals ADD COLUMN IF NOT EXISTS page UInt32 AFTER trace_id,
    MODIFY ORDER BY (trace_id, page)"""
]

# The instrumentors that a trace has spans of, which show that a missing one has been installed.
SCOPES = ["ALTER TABLE trace_totals ADD COLUMN IF NOT EXISTS scopes Array(LowCardinality(String))"]
# The other services that make calls in a trace.
OTHER_SERVICES = [
    """ALTER TABLE trace_totals ADD COLUMN IF NOT EXISTS guests
        Array(Tuple(service LowCardinality(String), environment LowCardinality(String)))"""
]

# Each blind spot with the service that has it, and the model or tool that showed it. Older rows have only
# `blind_spots`, whose service is the trace's. `guards` says of each guarded service whether its guard obeys orders.
SIGHTINGS_AND_GUARDS = [
    """ALTER TABLE trace_totals ADD COLUMN IF NOT EXISTS sightings Array(Tuple(
        service String, environment String, kind String, stack String, detail String, source String
    )) DEFAULT arrayMap(
        spot -> (toString(service), toString(environment), toString(spot.1), toString(spot.2), spot.3, ''), blind_spots
    ), ADD COLUMN IF NOT EXISTS guards Array(Tuple(service LowCardinality(String), obeys Bool))"""
]

# Parts that a merge has replaced leave the disk at once. Under a fast inflow they took twice the room of the rest.
PROMPT_CLEANUP = [
    """ALTER TABLE span_content {on_cluster} MODIFY SETTING old_parts_lifetime = 1, cleanup_delay_period = 1,
    max_cleanup_delay_period = 2, cleanup_delay_period_random_add = 0"""
]

MESSAGES_IN_VIEW = [f"CREATE OR REPLACE VIEW otel_traces {{on_cluster}} AS {_OTEL_COLUMNS} FROM ({WHOLE_SPANS})"]

# Rows are ordered by time, so parts hardly overlap and FINAL has little to merge. That holds only while the
# engine is not told of `is_deleted`, so each query leaves those rows out itself.
CALLS = """CREATE TABLE IF NOT EXISTS calls {on_cluster} (
        received_ms UInt64 CODEC(Delta, LZ4),
        trace_id String,
        span_id String,
        first_received_ms UInt64,
        run_id String,
        version LowCardinality(String),
        service LowCardinality(String),
        environment LowCardinality(String),
        user String,
        conversation String,
        name LowCardinality(String),
        start_ns UInt64,
        failed Bool,
        is_tool Bool,
        input_tokens UInt64,
        output_tokens UInt64,
        cost_usd Nullable(Float64),
        unpriced Bool,
        embeds Bool,
        subjects Array(Tuple(attribute String, key String, name String)),
        call_id String,
        args_hash String,
        duration_ms Nullable(Float64),
        repeated Bool,
        prevented Bool,
        revision UInt64,
        is_deleted Bool
    ) ENGINE = {replicated}ReplacingMergeTree(revision)
    PARTITION BY intDiv(received_ms, 86400000) ORDER BY (received_ms, trace_id, span_id)
    SETTINGS index_granularity = 2048, {durable}"""
# A call that was stored with no service, user or time of its own has its trace's.
_COPIED = """revision, trace_id, first_received_ms, run_id, version, service, environment, user, conversation,
    received_ms, span_id, name"""
_OF_TRACE = """t.revision, t.trace_id, t.first_received_ms, t.run_id, t.version,
    if(c.service = '', t.service, c.service), if(c.service = '', t.environment, c.environment)"""
_IN_ANY_DAYS = "SETTINGS max_partitions_per_insert_block = 0"
CALL_ROWS = [
    # The widest types that the arrays have had. Older stores have fewer fields.
    """ALTER TABLE trace_totals MODIFY COLUMN IF EXISTS models Array(Tuple(
        model LowCardinality(String), received_ms UInt64, input_tokens UInt64, output_tokens UInt64,
        cost_usd Float64, priced Bool, unpriced Bool, subjects Array(Tuple(attribute String, key String, name String)),
        service LowCardinality(String), environment LowCardinality(String), user Nullable(String),
        conversation Nullable(String)
    )), MODIFY COLUMN IF EXISTS tools Array(Tuple(
        name LowCardinality(String), span_id String, call_id String, args_hash String, start_ns UInt64,
        duration_ms Float64, failed Bool, repeated Bool, prevented Bool, service LowCardinality(String),
        environment LowCardinality(String), received_ms UInt64
    ))""",
    CALLS,
    # The arrays held no id for a model call, so its place stands in.
    f"""INSERT INTO calls ({_COPIED}, input_tokens, output_tokens, cost_usd, unpriced, subjects)
    SELECT {_OF_TRACE}, ifNull(c.user, t.user), ifNull(c.conversation, t.conversation), c.received_ms,
        concat(toString(t.page), '-', toString(place)), c.model, c.input_tokens, c.output_tokens,
        if(c.priced, c.cost_usd, NULL), c.unpriced, c.subjects
    FROM trace_totals AS t FINAL ARRAY JOIN models AS c, arrayEnumerate(models) AS place {_IN_ANY_DAYS}""",
    f"""INSERT INTO calls ({_COPIED}, is_tool, start_ns, failed, call_id, args_hash, duration_ms, repeated, prevented)
    SELECT {_OF_TRACE}, t.user, t.conversation, if(c.received_ms = 0, t.received_ms, c.received_ms), c.span_id, c.name,
        true, c.start_ns, c.failed, c.call_id, c.args_hash, nullIf(c.duration_ms, -1), c.repeated, c.prevented
    FROM trace_totals AS t FINAL ARRAY JOIN tools AS c {_IN_ANY_DAYS}""",
    """ALTER TABLE trace_totals ADD COLUMN IF NOT EXISTS callees Array(Tuple(
        service LowCardinality(String), is_tool Bool, name LowCardinality(String), priced Bool, has_input Bool,
        has_output Bool
    )), ADD COLUMN IF NOT EXISTS other_users Array(String),
    ADD COLUMN IF NOT EXISTS other_conversations Array(String)""",
    """ALTER TABLE trace_totals UPDATE callees = arrayDistinct(arrayConcat(
            arrayMap(c -> (toString(if(c.9 = '', service, c.9)), false, toString(c.1), c.6, c.3 > 0, c.4 > 0), models),
            arrayMap(c -> (toString(if(c.10 = '', service, c.10)), true, toString(c.1), false, false, false), tools)
        )),
        other_users = arrayDistinct(arrayFilter(own -> own != user, arrayMap(c -> ifNull(c.11, user), models))),
        other_conversations = arrayDistinct(
            arrayFilter(own -> own != conversation, arrayMap(c -> ifNull(c.12, conversation), models))
        )
    WHERE true SETTINGS mutations_sync = 2""",
    f"""INSERT INTO trace_totals
    SELECT t.* REPLACE (
        t.revision + 1 AS revision, every.callees AS callees, every.users AS other_users,
        every.conversations AS other_conversations
    ) FROM trace_totals AS t FINAL JOIN (
        SELECT trace_id AS id, groupUniqArrayArray(callees) AS callees, groupUniqArrayArray(other_users) AS users,
            groupUniqArrayArray(other_conversations) AS conversations
        FROM trace_totals FINAL WHERE trace_id IN (SELECT trace_id FROM trace_totals WHERE page > 0) GROUP BY trace_id
    ) AS every ON t.trace_id = every.id WHERE t.page = 0 {_IN_ANY_DAYS}""",
]
# A step of its own, so that a crash can't leave the calls half copied and their source gone. `page` is part of the
# table's key, so it stays, and is always 0.
DROP_CALL_ARRAYS = [
    "ALTER TABLE trace_totals DELETE WHERE page > 0 SETTINGS mutations_sync = 2",
    "ALTER TABLE trace_totals DROP COLUMN IF EXISTS models, DROP COLUMN IF EXISTS tools",
]

# `task` is a `TaskCost`. It has no calls on a trace that is not its task's last, or was judged by an earlier release.
TASK_COSTS = [
    "ALTER TABLE calls ADD COLUMN IF NOT EXISTS cached_tokens Nullable(UInt64) AFTER output_tokens",
    """ALTER TABLE trace_totals ADD COLUMN IF NOT EXISTS task Tuple(
        began_ms UInt64, calls UInt32, usd Float64, is_priced Bool,
        agent LowCardinality(String), models Array(Tuple(name LowCardinality(String), calls UInt32)),
        input_tokens UInt64, reported_tokens UInt64, cached_tokens UInt64, system_tokens UInt64,
        definition_tokens UInt64, output_tokens UInt64, reasoning_tokens UInt64,
        uncached_usd Float64, discount_usd Float64, output_usd Float64,
        busiest_tool LowCardinality(String), busiest_calls UInt32,
        large_results Array(Tuple(
            tool LowCardinality(String), largest_tokens UInt64, sent_tokens UInt64, usd Float64, resent_usd Float64
        )),
        missed_tokens UInt64, missed_usd Float64, first_miss_usd Float64,
        changes_at LowCardinality(String), opening String,
        is_finished Bool, has_loop Bool, is_outlier Bool
    )""",
]

# The version of each other service that makes calls in a trace, and when the first of those calls was received.
GUEST_VERSIONS = [
    """ALTER TABLE trace_totals ADD COLUMN IF NOT EXISTS guest_versions Array(Tuple(
        service LowCardinality(String), environment LowCardinality(String), version LowCardinality(String),
        received_ms UInt64
    ))"""
]

# Pages show imported rows. Whatever can tell a channel or stop a run leaves them out.
IMPORTED = [
    f"ALTER TABLE {table} ADD COLUMN IF NOT EXISTS imported Bool" for table in ("span_facts", "calls", "trace_totals")
]

_RECEIVED_AT = "fromUnixTimestamp64Milli(toInt64(received_ms), 'UTC') AS received_at"
_STARTED_AT = "fromUnixTimestamp64Nano(toInt64(start_ns), 'UTC') AS started_at"
_VIEWS = {
    "traces": f"""SELECT trace_id, run_id, {_RECEIVED_AT}, {_STARTED_AT}, (end_ns - start_ns) / 1e6 AS duration_ms,
        service, environment, version, name, conversation, user, spans, errors, llm_calls, tool_calls,
        prevented_calls, unpriced_calls, input_tokens, output_tokens, cost_usd, rules
    FROM trace_totals FINAL""",
    "model_calls": f"""SELECT trace_id, run_id, {_RECEIVED_AT}, service, environment, version, conversation, user,
        name AS model, input_tokens, output_tokens, cost_usd
    FROM calls FINAL WHERE NOT is_deleted AND NOT is_tool""",
    "tool_calls": f"""SELECT trace_id, run_id, {_RECEIVED_AT}, {_STARTED_AT}, service, environment, version,
        conversation, user, name AS tool, span_id, call_id, nullIf(args_hash, '') AS args_hash, duration_ms, failed,
        repeated, prevented
    FROM calls FINAL WHERE NOT is_deleted AND is_tool""",
}
# Replacing a view takes a grant that a new store can do without.
CREATE_VIEWS = [f"CREATE VIEW IF NOT EXISTS {name} {{on_cluster}} AS {query}" for name, query in _VIEWS.items()]
REPLACE_VIEWS = [
    f"CREATE OR REPLACE VIEW {name} {{on_cluster}} AS {query} {'AND' if 'WHERE' in query else 'WHERE'} NOT imported"
    for name, query in _VIEWS.items()
]

# A step that sets a type or a view is emptied once a later one sets it again. Run late, it would undo that one.
SUPERSEDED: list[str] = []

STEPS = [
    FIRST,
    SUPERSEDED,
    PAGES,
    SUPERSEDED,
    SCOPES,
    SUPERSEDED,
    SUPERSEDED,
    OTHER_SERVICES,
    SUPERSEDED,
    SIGHTINGS_AND_GUARDS,
    PROMPT_CLEANUP,
    MESSAGES,
    MESSAGES_IN_VIEW,
    CALL_ROWS,
    DROP_CALL_ARRAYS,
    CREATE_VIEWS,
    SUPERSEDED,
    TASK_COSTS,
    GUEST_VERSIONS,
    IMPORTED,
    REPLACE_VIEWS,
]
