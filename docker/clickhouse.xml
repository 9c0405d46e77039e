<!-- By default ClickHouse keeps log tables for ever, and gigabytes of log files. Loopwatch's several queries a second
     would fill them, and their text can hold a name that was erased. -->
<clickhouse>
    <logger>
        <level>warning</level>
        <size>20M</size>
        <count>3</count>
    </logger>
    <aggregated_zookeeper_log remove="1"/>
    <asynchronous_insert_log remove="1"/>
    <asynchronous_metric_log remove="1"/>
    <azure_queue_log remove="1"/>
    <background_schedule_pool_log remove="1"/>
    <backup_log remove="1"/>
    <blob_storage_log remove="1"/>
    <crash_log remove="1"/>
    <delta_lake_metadata_log remove="1"/>
    <error_log remove="1"/>
    <filesystem_cache_log remove="1"/>
    <iceberg_metadata_log remove="1"/>
    <instrumentation_trace_log remove="1"/>
    <latency_log remove="1"/>
    <metric_log remove="1"/>
    <opentelemetry_span_log remove="1"/>
    <part_log remove="1"/>
    <processors_profile_log remove="1"/>
    <query_log remove="1"/>
    <query_metric_log remove="1"/>
    <query_thread_log remove="1"/>
    <query_views_log remove="1"/>
    <s3queue_log remove="1"/>
    <session_log remove="1"/>
    <text_log remove="1"/>
    <trace_log remove="1"/>
    <transposed_metric_log remove="1"/>
    <zookeeper_connection_log remove="1"/>
    <zookeeper_log remove="1"/>
    <!-- ClickHouse can drop nothing from a disk with no room at all, so inserts stop before that. -->
    <merge_tree>
        <min_free_disk_bytes_to_perform_insert>268435456</min_free_disk_bytes_to_perform_insert>
    </merge_tree>
</clickhouse>
