"""The tables of spans and of what is derived from them.

Everything is partitioned and expired by the time received: a sender's clock can say 1970 or 2109. Spans are also
ordered by it, so inserts only append. A span sent twice is stored twice, and counted once when read.
"""

from loopwatch_collector.model.totals import UNKNOWN_DURATION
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
_TRACES = """SELECT trace_id, run_id, fromUnixTimestamp64Milli(toInt64(received_ms), 'UTC') AS received_at,
        fromUnixTimestamp64Nano(toInt64(start_ns), 'UTC') AS started_at, (end_ns - start_ns) / 1e6 AS duration_ms,
        service, environment, version, name, conversation, user, spans, errors, llm_calls, tool_calls,
        prevented_calls, unpriced_calls, input_tokens, output_tokens, cost_usd, rules
    FROM trace_totals FINAL"""
_TOOL_CALLS = """SELECT trace_id, run_id, fromUnixTimestamp64Milli(toInt64(received_ms), 'UTC') AS received_at,
        fromUnixTimestamp64Nano(toInt64(t.start_ns), 'UTC') AS started_at, service, environment, version,
        conversation, user, t.name AS tool, t.span_id AS span_id, t.call_id AS call_id,
        nullIf(t.args_hash, '') AS args_hash, t.duration_ms AS duration_ms, t.failed AS failed,
        t.repeated AS repeated, t.prevented AS prevented
    FROM trace_totals FINAL ARRAY JOIN tools AS t"""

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
    f"""CREATE VIEW IF NOT EXISTS traces {{on_cluster}} AS
    {_TRACES}""",
    """CREATE VIEW IF NOT EXISTS model_calls {on_cluster} AS
    SELECT trace_id, run_id, fromUnixTimestamp64Milli(toInt64(m.received_ms), 'UTC') AS received_at,
        service, environment, version, conversation, user, m.model AS model, m.input_tokens AS input_tokens,
        m.output_tokens AS output_tokens, if(m.priced, m.cost_usd, NULL) AS cost_usd
    FROM trace_totals FINAL ARRAY JOIN models AS m""",
    f"""CREATE VIEW IF NOT EXISTS tool_calls {{on_cluster}} AS
    {_TOOL_CALLS}""",
    f"""CREATE VIEW IF NOT EXISTS otel_traces {{on_cluster}} AS
    {_OTEL_COLUMNS}
    FROM span_content WHERE NOT is_log""",
]

# A long trace's earlier calls go to further rows, so that one more call doesn't write them all again.
PAGES = [
    """ALTER TABLE trace_totals ADD COLUMN IF NOT EXISTS page UInt32 AFTER trace_id,
    MODIFY ORDER BY (trace_id, page)"""
]
EACH_TRACE_ONCE = [f"CREATE OR REPLACE VIEW traces {{on_cluster}} AS {_TRACES} WHERE page = 0"]

# The instrumentors that a trace has spans of, which show that a missing one has been installed.
SCOPES = ["ALTER TABLE trace_totals ADD COLUMN IF NOT EXISTS scopes Array(LowCardinality(String))"]
# A call's own service, user and time, and whose spend it is under each attribute that a budget goes by. Older rows
# have none, and their trace's stand in.
CALL_OWNERS = [
    """ALTER TABLE trace_totals MODIFY COLUMN models Array(Tuple(
        model LowCardinality(String), received_ms UInt64, input_tokens UInt64, output_tokens UInt64,
        cost_usd Float64, priced Bool, unpriced Bool, subjects Array(Tuple(attribute String, key String, name String)),
        service LowCardinality(String), environment LowCardinality(String), user Nullable(String),
        conversation Nullable(String)
    )), MODIFY COLUMN tools Array(Tuple(
        name LowCardinality(String), span_id String, call_id String, args_hash String, start_ns UInt64,
        duration_ms Float64, failed Bool, repeated Bool, prevented Bool, service LowCardinality(String),
        environment LowCardinality(String), received_ms UInt64
    ))""",
    """ALTER TABLE trace_totals ADD COLUMN IF NOT EXISTS guests
        Array(Tuple(service LowCardinality(String), environment LowCardinality(String)))""",
]
_OWN_SERVICE = """if(c.service = '', totals.service, c.service) AS service,
        if(c.service = '', totals.environment, c.environment) AS environment"""
CALL_OWNERS_IN_VIEWS = [
    f"""CREATE OR REPLACE VIEW model_calls {{on_cluster}} AS
    SELECT trace_id, run_id, fromUnixTimestamp64Milli(toInt64(c.received_ms), 'UTC') AS received_at, {_OWN_SERVICE},
        version, ifNull(c.conversation, totals.conversation) AS conversation, ifNull(c.user, totals.user) AS user,
        c.model AS model, c.input_tokens AS input_tokens, c.output_tokens AS output_tokens,
        if(c.priced, c.cost_usd, NULL) AS cost_usd
    FROM trace_totals AS totals FINAL ARRAY JOIN models AS c""",
    f"""CREATE OR REPLACE VIEW tool_calls {{on_cluster}} AS
    SELECT trace_id, run_id,
        fromUnixTimestamp64Milli(toInt64(if(c.received_ms = 0, received_ms, c.received_ms)), 'UTC') AS received_at,
        fromUnixTimestamp64Nano(toInt64(c.start_ns), 'UTC') AS started_at, {_OWN_SERVICE}, version, conversation, user,
        c.name AS tool, c.span_id AS span_id, c.call_id AS call_id, nullIf(c.args_hash, '') AS args_hash,
        nullIf(c.duration_ms, {UNKNOWN_DURATION}) AS duration_ms, c.failed AS failed, c.repeated AS repeated,
        c.prevented AS prevented
    FROM trace_totals AS totals FINAL ARRAY JOIN tools AS c""",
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

CALL_ROWS = [
    """CREATE TABLE IF NOT EXISTS calls {on_cluster} (
        trace_id String,
        span_id String,
        revision UInt64,
        first_received_ms UInt64,
        received_ms UInt64,
        service LowCardinality(String)
    ) ENGINE = {replicated}ReplacingMergeTree(revision)
    PARTITION BY intDiv(first_received_ms, 86400000) ORDER BY (trace_id, span_id) SETTINGS {durable}"""
]

# A step that sets a type or a view is emptied once a later one sets it again. Run late, it would undo that one.
SUPERSEDED: list[str] = []

STEPS = [
    FIRST,
    SUPERSEDED,
    PAGES,
    EACH_TRACE_ONCE,
    SCOPES,
    SUPERSEDED,
    SUPERSEDED,
    CALL_OWNERS,
    CALL_OWNERS_IN_VIEWS,
    SIGHTINGS_AND_GUARDS,
    PROMPT_CLEANUP,
    MESSAGES,
    MESSAGES_IN_VIEW,
    CALL_ROWS,
]

# Two servers of version 0.2.0 that started together could undo these steps. Each query finds a row if they did.
UNDONE_STEPS = {
    STEPS.index(CALL_OWNERS) + 1: """SELECT 1 FROM system.columns WHERE database = currentDatabase()
        AND table = 'trace_totals' AND name = 'models' AND type NOT LIKE '%conversation%'""",
    STEPS.index(CALL_OWNERS_IN_VIEWS) + 1: """SELECT 1 FROM system.tables WHERE database = currentDatabase()
        AND name = 'tool_calls' AND create_table_query NOT LIKE '%totals.service%'""",
}
