-- Any insert may be repeated, so every table collapses repeats. Every table is synced to disk on insert
-- and on merge, because the journal is trimmed once an insert has returned.

-- The chains. `hash` is in the key so that a fork stands beside the original instead of replacing it.
CREATE TABLE IF NOT EXISTS records (
    chain LowCardinality(String),
    seq UInt64 CODEC(DoubleDelta, ZSTD(1)),
    hash FixedString(32) CODEC(NONE),
    record String CODEC(ZSTD(3)),
    call_id String CODEC(ZSTD(1)),
    kind LowCardinality(String) CODEC(ZSTD(1)),
    person LowCardinality(String) CODEC(ZSTD(1)),
    INDEX by_call call_id TYPE minmax GRANULARITY 1
)
ENGINE = ReplacingMergeTree
PARTITION BY intDiv(seq, 4194304)
ORDER BY (chain, seq, hash)
SETTINGS index_granularity = 1024, fsync_after_insert = 1, fsync_part_directory = 1,
    min_rows_to_fsync_after_merge = 1, old_parts_lifetime = 1, cleanup_delay_period = 1,
    max_cleanup_delay_period = 5, cleanup_delay_period_random_add = 0;

CREATE TABLE IF NOT EXISTS bodies (
    chain LowCardinality(String),
    seq UInt64 CODEC(DoubleDelta, ZSTD(1)),
    body String CODEC(ZSTD(1)),
    -- What an erasure selects by. The embedded engine's mutations cannot read another table.
    call_id String CODEC(ZSTD(1)),
    person LowCardinality(String) CODEC(ZSTD(1))
)
ENGINE = ReplacingMergeTree
PARTITION BY intDiv(seq, 4194304)
ORDER BY (chain, seq)
SETTINGS index_granularity = 1024, index_granularity_bytes = 1048576,
    fsync_after_insert = 1, fsync_part_directory = 1,
    min_rows_to_fsync_after_merge = 1, old_parts_lifetime = 1, cleanup_delay_period = 1,
    max_cleanup_delay_period = 5, cleanup_delay_period_random_add = 0;

-- Every batch is signed. Of those checkpoints, the last in each second and in each run of 1,024 records
-- stays. An idle chain's checkpoint replaces the idle one before it.
CREATE TABLE IF NOT EXISTS checkpoints (
    chain LowCardinality(String),
    seq UInt64,
    role LowCardinality(String),
    time DateTime64(6, 'UTC'),
    signed String CODEC(ZSTD(3))
)
ENGINE = ReplacingMergeTree(seq)
ORDER BY (chain, intDiv(seq, 1024), role, if(role = 'idle', 0, toUnixTimestamp(time)))
SETTINGS index_granularity = 1024, fsync_after_insert = 1, fsync_part_directory = 1,
    min_rows_to_fsync_after_merge = 1, old_parts_lifetime = 1, cleanup_delay_period = 1,
    max_cleanup_delay_period = 5, cleanup_delay_period_random_add = 0;

CREATE TABLE IF NOT EXISTS erasures (signed String)
ENGINE = ReplacingMergeTree
ORDER BY signed
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1;

-- One row for each call and each reported span. Every merge function gives the same answer in any order
-- and however often an event is repeated. A partition holds three days of ids, and is merged into one part
-- once it is quiet. FINAL then has nothing to do there, which makes a month's charts four times as quick.
CREATE TABLE IF NOT EXISTS summaries (
    -- What charts and filters scan is in LZ4, which is larger but quicker to read.
    call_id String CODEC(ZSTD(1)),
    person LowCardinality(String) CODEC(LZ4),
    kind SimpleAggregateFunction(max, Enum8('deep' = 0, 'call' = 1, 'model' = 2)) CODEC(LZ4),
    time SimpleAggregateFunction(min, DateTime64(6, 'UTC')) CODEC(Delta, LZ4),
    -- n, chain and seq, in 4, 16 and 8 big-endian bytes. FINAL does not merge a tuple's elements as one value.
    first_link SimpleAggregateFunction(min, FixedString(28)) CODEC(ZSTD(1)),
    issuer SimpleAggregateFunction(max, LowCardinality(String)),
    person_name SimpleAggregateFunction(max, LowCardinality(String)) CODEC(ZSTD(1)),
    agent SimpleAggregateFunction(max, LowCardinality(String)) CODEC(LZ4),
    route SimpleAggregateFunction(max, LowCardinality(String)) CODEC(LZ4),
    server SimpleAggregateFunction(max, LowCardinality(String)) CODEC(ZSTD(1)),
    method SimpleAggregateFunction(max, LowCardinality(String)) CODEC(LZ4),
    target SimpleAggregateFunction(max, LowCardinality(String)) CODEC(LZ4),
    protocol_version SimpleAggregateFunction(max, LowCardinality(String)),
    policy_version SimpleAggregateFunction(max, LowCardinality(String)),
    trace_id SimpleAggregateFunction(max, String) CODEC(ZSTD(1)),
    span_id SimpleAggregateFunction(max, String) CODEC(ZSTD(1)),
    parent_id SimpleAggregateFunction(max, String) CODEC(ZSTD(1)),
    decision SimpleAggregateFunction(max, Enum8('pass' = 0, 'modify' = 1, 'redact' = 2, 'block' = 3)) CODEC(LZ4),
    -- The strongest decision's step, rule and reason, behind digits that make it the greatest value. One
    -- dictionary-coded string is far quicker to scan than a tuple.
    cause SimpleAggregateFunction(max, LowCardinality(String)) CODEC(LZ4),
    shadow SimpleAggregateFunction(max, LowCardinality(String)) CODEC(ZSTD(1)),
    outcome SimpleAggregateFunction(max, LowCardinality(String)) CODEC(LZ4),
    status SimpleAggregateFunction(max, UInt16),
    duration_us SimpleAggregateFunction(max, UInt64) CODEC(T64, LZ4),
    deep_cut SimpleAggregateFunction(max, UInt8),
    argument_classes SimpleAggregateFunction(groupUniqArrayArray, Array(String)) CODEC(LZ4),
    result_classes SimpleAggregateFunction(groupUniqArrayArray, Array(String)) CODEC(LZ4),
    deep_classes SimpleAggregateFunction(groupUniqArrayArray, Array(String)) CODEC(LZ4),
    INDEX by_time time TYPE minmax GRANULARITY 8
)
ENGINE = AggregatingMergeTree
PARTITION BY left(call_id, 5)
ORDER BY (call_id, person)
SETTINGS index_granularity = 2048, min_compress_block_size = 65536, fsync_after_insert = 1,
    min_age_to_force_merge_seconds = 120, min_age_to_force_merge_on_partition_only = 1,
    fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1, old_parts_lifetime = 1,
    cleanup_delay_period = 1, max_cleanup_delay_period = 5, cleanup_delay_period_random_add = 0;

-- Verification runs this SELECT again, from this file, and compares the result with the table.
CREATE MATERIALIZED VIEW IF NOT EXISTS derive_summaries TO summaries AS
SELECT
    call_id,
    person,
    CAST(max(transform(event, ['deep', 'model'], [0, 2], 1)), 'Enum8(\'deep\' = 0, \'call\' = 1, \'model\' = 2)') AS kind,
    fromUnixTimestamp64Micro(min(least(greatest(r.time, 0), 4102444800000000)), 'UTC') AS time,
    min(toFixedString(concat(
        reverse(reinterpretAsFixedString(toUInt32(if(event = 'deep', 4294967295, r.n)))),
        toFixedString(substring(unhex(toString(chain)), 1, 16), 16),
        reverse(reinterpretAsFixedString(seq))), 28)) AS first_link,
    max(r.issuer) AS issuer,
    max(r.person_name) AS person_name,
    max(r.agent) AS agent,
    max(r.route) AS route,
    max(r.server) AS server,
    max(r.method) AS method,
    max(r.target) AS target,
    max(r.protocol_version) AS protocol_version,
    max(if(event = 'call', r.policy_version, '')) AS policy_version,
    max(r.trace_id) AS trace_id,
    max(r.span_id) AS span_id,
    max(r.parent_id) AS parent_id,
    CAST(max(strength), 'Enum8(\'pass\' = 0, \'modify\' = 1, \'redact\' = 2, \'block\' = 3)') AS decision,
    max(if(event = 'deep' OR (strength = 0 AND r.rule = '' AND r.reason = ''), '', concat(
        toString(strength), if(r.rule = '' AND r.reason = '', '0', if(event = 'call', '2', '1')),
        '\t', r.step, '\t', r.rule, '\t', r.reason))) AS cause,
    max(if(r.shadow_decision = '', '', concat(
        toString(indexOf(['modify', 'redact', 'block'], r.shadow_decision)),
        '\t', r.shadow_decision, '\t', r.shadow_version, '\t', r.shadow_reason))) AS shadow,
    max(r.outcome) AS outcome,
    max(r.status) AS status,
    max(r.duration_us) AS duration_us,
    max(toUInt8(event = 'deep' AND r.cut)) AS deep_cut,
    arrayDistinct(groupArrayArrayIf(r.classes, event IN ('call', 'model'))) AS argument_classes,
    arrayDistinct(groupArrayArrayIf(r.classes, event IN ('message', 'close'))) AS result_classes,
    arrayDistinct(groupArrayArrayIf(r.classes, event = 'deep')) AS deep_classes
FROM (
    SELECT
        chain, seq, call_id, person, toString(kind) AS event,
        JSONExtract(record, 'Tuple(n UInt32, time Int64, issuer String, person_name String, agent String,
            route String, server String, method String, target String, protocol_version String,
            policy_version String, trace_id String, span_id String, parent_id String, decision String,
            step String, rule String, reason String, classes Array(String), shadow_version String,
            shadow_decision String, shadow_reason String, outcome String, status UInt16,
            duration_us UInt64, cut Bool)') AS r,
        toInt8(if(event = 'deep', 0, indexOf(['modify', 'redact', 'block'], r.decision))) AS strength
    FROM records
    WHERE kind IN ('call', 'message', 'close', 'deep', 'model')
)
GROUP BY call_id, person;

-- Which events held a value. Derived from the bodies, and erased with them.
CREATE TABLE IF NOT EXISTS fingerprints (
    fingerprint FixedString(8) CODEC(LZ4),
    chain LowCardinality(String),
    seq UInt64 CODEC(T64, ZSTD(1)),
    class LowCardinality(String),
    action LowCardinality(String),
    call_id String CODEC(ZSTD(1)),
    person LowCardinality(String) CODEC(ZSTD(1))
)
ENGINE = ReplacingMergeTree
PARTITION BY intDiv(seq, 4194304)
ORDER BY (fingerprint, chain, seq, class, action)
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1,
    old_parts_lifetime = 1, cleanup_delay_period = 1, max_cleanup_delay_period = 5,
    cleanup_delay_period_random_add = 0;

CREATE MATERIALIZED VIEW IF NOT EXISTS derive_fingerprints TO fingerprints AS
SELECT
    toFixedString(unhex(found.1), 8) AS fingerprint, chain, seq, found.2 AS class, found.3 AS action,
    call_id, person
FROM (SELECT * FROM bodies WHERE position(body, '"fingerprints"') > 0)
ARRAY JOIN arrayDistinct(arrayFlatten(arrayMap(
    finding -> arrayMap(value -> (value, finding.1, finding.2), finding.3),
    JSONExtract(body, 'findings', 'Array(Tuple(cls String, action String, fingerprints Array(String)))')
))) AS found
WHERE length(found.1) = 16;

-- How far the deep tier has read each source.
CREATE TABLE IF NOT EXISTS classified (
    source LowCardinality(String),
    first UInt64 CODEC(Delta, ZSTD(1)),
    last UInt64 CODEC(Delta, ZSTD(1)),
    call_id String CODEC(ZSTD(1))
)
ENGINE = ReplacingMergeTree
ORDER BY (source, last, first, call_id)
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1,
    old_parts_lifetime = 1, cleanup_delay_period = 1, max_cleanup_delay_period = 5,
    cleanup_delay_period_random_add = 0;

CREATE MATERIALIZED VIEW IF NOT EXISTS derive_classified TO classified AS
SELECT DISTINCT
    JSONExtractString(record, 'source') AS source,
    JSONExtractUInt(record, 'first') AS first,
    JSONExtractUInt(record, 'last') AS last,
    call_id
FROM records
WHERE kind = 'classified';

-- The columns of schemas.alerts.Alert. Read with FINAL: of an id's rows, the highest count wins.
CREATE TABLE IF NOT EXISTS alerts (
    id String,
    rule LowCardinality(String),
    severity LowCardinality(String),
    title String,
    message String,
    kind LowCardinality(String),
    person String,
    agent LowCardinality(String),
    route LowCardinality(String),
    target String,
    classes Array(String),
    call_ids Array(String),
    count UInt64,
    time DateTime64(6, 'UTC'),
    last_time DateTime64(6, 'UTC'),
    ocsf String CODEC(ZSTD(3))
)
ENGINE = ReplacingMergeTree(count)
ORDER BY id
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1, min_rows_to_fsync_after_merge = 1,
    old_parts_lifetime = 1, cleanup_delay_period = 1, max_cleanup_delay_period = 5,
    cleanup_delay_period_random_add = 0;
