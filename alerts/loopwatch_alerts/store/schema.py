"""Each table holds JSON documents, with the columns that queries need beside them. The newest revision counts."""

# Also made before any step, since it holds the claim under which the steps run.
NOTES = """CREATE TABLE IF NOT EXISTS notes {on_cluster} (
        kind LowCardinality(String),
        key String,
        revision UInt64,
        updated_ms UInt64,
        body String
    ) ENGINE = {replicated}ReplacingMergeTree(revision) ORDER BY (kind, key) SETTINGS {durable}"""

_ALERTS = """SELECT id, fromUnixTimestamp64Milli(toInt64(created_ms), 'UTC') AS created_at, rule, severity, state,
        service, environment, tool, cause, cost_usd, wasted_usd, trace_ids
    FROM alert_records FINAL"""

FIRST = [
    """CREATE TABLE IF NOT EXISTS alert_records {on_cluster} (
        id String,
        revision UInt64,
        created_ms UInt64,
        updated_ms UInt64,
        rule LowCardinality(String),
        severity LowCardinality(String),
        state LowCardinality(String),
        service LowCardinality(String),
        environment LowCardinality(String),
        tool String,
        cause LowCardinality(String),
        cost_usd Nullable(Float64),
        wasted_usd Nullable(Float64),
        trace_ids Array(String),
        body String CODEC(ZSTD(1))
    ) ENGINE = {replicated}ReplacingMergeTree(revision) ORDER BY id SETTINGS index_granularity = 256, {durable}""",
    """CREATE TABLE IF NOT EXISTS deliveries {on_cluster} (
        id String,
        revision UInt64,
        updated_ms UInt64,
        alert_id String,
        service LowCardinality(String),
        channel LowCardinality(String),
        state LowCardinality(String),
        group String,
        body String CODEC(ZSTD(1))
    ) ENGINE = {replicated}ReplacingMergeTree(revision) ORDER BY id SETTINGS index_granularity = 256, {durable}""",
    NOTES,
    f"CREATE VIEW IF NOT EXISTS alerts {{on_cluster}} AS {_ALERTS}",
]

# With these, a sender finds what is due without reading every body. Older rows work them out when read.
DELIVERY_QUEUE = [
    """ALTER TABLE deliveries
        ADD COLUMN IF NOT EXISTS kind LowCardinality(String) DEFAULT JSONExtractString(body, 'kind'),
        ADD COLUMN IF NOT EXISTS message_id String DEFAULT JSONExtractString(body, 'message_id'),
        ADD COLUMN IF NOT EXISTS created Float64 DEFAULT JSONExtractFloat(body, 'created'),
        ADD COLUMN IF NOT EXISTS next_attempt Float64 DEFAULT JSONExtractFloat(body, 'next_attempt')""",
]

# Older alerts work out their problem when read, as `Alert.problem_id` does. Their acknowledgements start histories.
PROBLEMS = [
    """ALTER TABLE alert_records
        ADD COLUMN IF NOT EXISTS problem_id String DEFAULT substring(lower(hex(SHA256(lower(concat(
            hex(service), ' ', hex(environment), ' ', hex(rule), ' ', hex(tool), ' ', hex(cause)
        ))))), 1, 20),
        ADD COLUMN IF NOT EXISTS version LowCardinality(String) DEFAULT JSONExtractString(body, 'version'),
        ADD COLUMN IF NOT EXISTS began_ms UInt64 DEFAULT created_ms""",
    """CREATE TABLE IF NOT EXISTS histories {on_cluster} (
        kind LowCardinality(String),
        target String,
        revision UInt64,
        erased UInt8,
        service LowCardinality(String),
        action LowCardinality(String),
        at_ms UInt64,
        body String
    ) ENGINE = {replicated}ReplacingMergeTree(erased) ORDER BY (kind, target, revision) SETTINGS {durable}""",
    """INSERT INTO histories (kind, target, revision, action, at_ms, body)
        SELECT 'alert', key, revision, 'acknowledged', updated_ms, body FROM notes FINAL
        WHERE notes.kind = 'acknowledgement'""",
    "ALTER TABLE notes DELETE WHERE kind = 'acknowledgement' SETTINGS mutations_sync = 2",
]

# With these, a sender tells whose turn it is.
DELIVERY_TURNS = [
    """ALTER TABLE deliveries
        ADD COLUMN IF NOT EXISTS critical Bool DEFAULT JSONExtractString(body, 'alert', 'severity') = 'critical',
        ADD COLUMN IF NOT EXISTS regression Bool DEFAULT false""",
]

# Older alerts don't say which calls they wasted. Those of one trace share the largest of their amounts, which is the
# least that it can have been. The row starts after any span, so that it is read with every part of its trace.
WASTED_CALLS = [
    """CREATE TABLE IF NOT EXISTS wasted_calls {on_cluster} (
        trace_id String,
        start_ns UInt64,
        span_id String,
        alert_id String,
        problem_id String,
        tool String,
        service LowCardinality(String),
        environment LowCardinality(String),
        received_ms UInt64,
        cost_usd Nullable(Float64),
        share_usd Nullable(Float64),
        withdrawn Bool,
        revision UInt64
    ) ENGINE = {replicated}ReplacingMergeTree(revision) ORDER BY (trace_id, start_ns, span_id, alert_id)
    SETTINGS index_granularity = 1024, {durable}""",
    """INSERT INTO wasted_calls
        SELECT trace_ids[1], 18446744073709551615, '', id, problem_id, tool, service, environment, created_ms,
            wasted_usd, wasted_usd * max(wasted_usd) OVER trace / sum(wasted_usd) OVER trace, false, 0
        FROM alert_records FINAL WHERE state != 'retracted' AND notEmpty(trace_ids)
            AND (wasted_usd > 0 OR (wasted_usd IS NULL AND rule IN ('tool_loop', 'agent_loop')))
        WINDOW trace AS (PARTITION BY trace_ids[1])""",
]

# Format 13 kept orders in `notes`.
ORDERS = [
    """CREATE TABLE IF NOT EXISTS orders {on_cluster} (
        id String,
        revision UInt64,
        expires_ms UInt64,
        alert_id String,
        keys Array(String),
        body String CODEC(ZSTD(1))
    ) ENGINE = {replicated}ReplacingMergeTree(revision) ORDER BY id SETTINGS index_granularity = 256, {durable}""",
    """INSERT INTO orders
        SELECT key, revision, updated_ms, JSONExtractString(body, 'alert_id'),
            JSONExtract(body, 'keys', 'Array(String)'), body
        FROM notes FINAL WHERE kind = 'order'""",
    "ALTER TABLE notes DELETE WHERE kind = 'order' SETTINGS mutations_sync = 2",
]

# All the spans of an alert that has more than its own record keeps.
ALERT_CALLS = [
    """CREATE TABLE IF NOT EXISTS alert_calls {on_cluster} (
        alert_id String,
        revision UInt64,
        spans Array(Tuple(trace_id String, span_id String)) CODEC(ZSTD(1))
    ) ENGINE = {replicated}ReplacingMergeTree(revision) ORDER BY alert_id SETTINGS index_granularity = 16, {durable}"""
]

IMPORTED = ["ALTER TABLE alert_records ADD COLUMN IF NOT EXISTS imported Bool"]
# SQL rules read this view, and an import must tell no channel.
VIEW_WITHOUT_IMPORTED = [f"CREATE OR REPLACE VIEW alerts {{on_cluster}} AS {_ALERTS} WHERE NOT imported"]

# A store records each step by its number, so steps are never merged or removed.
STEPS = [
    FIRST,
    DELIVERY_QUEUE,
    PROBLEMS,
    DELIVERY_TURNS,
    WASTED_CALLS,
    ORDERS,
    ALERT_CALLS,
    IMPORTED,
    VIEW_WITHOUT_IMPORTED,
]
