<!-- ClickHouse's own log tables share the record's volume, and by default most of them grow for ever. -->
<clickhouse>
    <logger>
        <level>information</level>
        <size>100M</size>
        <count>3</count>
    </logger>
    <query_log replace="replace">
        <database>system</database>
        <table>query_log</table>
        <partition_by>event_date</partition_by>
        <ttl>event_date + INTERVAL 3 DAY DELETE</ttl>
    </query_log>
    <aggregated_zookeeper_log remove="remove"/>
    <asynchronous_insert_log remove="remove"/>
    <asynchronous_metric_log remove="remove"/>
    <azure_queue_log remove="remove"/>
    <background_schedule_pool_log remove="remove"/>
    <backup_log remove="remove"/>
    <blob_storage_log remove="remove"/>
    <crash_log remove="remove"/>
    <dead_letter_queue remove="remove"/>
    <delta_lake_metadata_log remove="remove"/>
    <error_log remove="remove"/>
    <filesystem_cache_log remove="remove"/>
    <filesystem_read_prefetches_log remove="remove"/>
    <iceberg_metadata_log remove="remove"/>
    <latency_log remove="remove"/>
    <metric_log remove="remove"/>
    <opentelemetry_span_log remove="remove"/>
    <part_log remove="remove"/>
    <predicate_statistics_log remove="remove"/>
    <processors_profile_log remove="remove"/>
    <query_metric_log remove="remove"/>
    <query_plan_log remove="remove"/>
    <query_thread_log remove="remove"/>
    <query_views_log remove="remove"/>
    <s3queue_log remove="remove"/>
    <session_log remove="remove"/>
    <text_log remove="remove"/>
    <trace_log remove="remove"/>
    <transactions_info_log remove="remove"/>
    <transposed_metric_log remove="remove"/>
    <zookeeper_connection_log remove="remove"/>
    <zookeeper_log remove="remove"/>
</clickhouse>
