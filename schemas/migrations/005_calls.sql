-- New columns come last, in the same order in the table and in the SELECT that fills it.
ALTER TABLE summaries ADD COLUMN IF NOT EXISTS unattended SimpleAggregateFunction(max, UInt8);
ALTER TABLE summaries ADD COLUMN IF NOT EXISTS approval SimpleAggregateFunction(max, String) CODEC(ZSTD(1));
ALTER TABLE summaries ADD COLUMN IF NOT EXISTS approved_by SimpleAggregateFunction(max, LowCardinality(String));
ALTER TABLE summaries ADD COLUMN IF NOT EXISTS server_version SimpleAggregateFunction(max, LowCardinality(String));

-- Verification runs this SELECT again, from this file, and compares the result with the table.
ALTER TABLE derive_summaries MODIFY QUERY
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
    arrayDistinct(groupArrayArrayIf(r.classes, event = 'deep')) AS deep_classes,
    max(toUInt8(r.unattended)) AS unattended,
    max(r.approval) AS approval,
    max(r.approved_by) AS approved_by,
    max(r.server_version) AS server_version
FROM (
    SELECT
        chain, seq, call_id, person, toString(kind) AS event,
        JSONExtract(record, 'Tuple(n UInt32, time Int64, issuer String, person_name String, agent String,
            route String, server String, method String, target String, protocol_version String,
            policy_version String, trace_id String, span_id String, parent_id String, decision String,
            step String, rule String, reason String, classes Array(String), shadow_version String,
            shadow_decision String, shadow_reason String, outcome String, status UInt16,
            duration_us UInt64, cut Bool, unattended Bool, approval String, approved_by String,
            server_version String)') AS r,
        toInt8(if(event = 'deep', 0, indexOf(['modify', 'redact', 'block'], r.decision))) AS strength
    FROM records
    WHERE kind IN ('call', 'message', 'close', 'deep', 'model')
)
GROUP BY call_id, person;

-- One row for each call. `unattended`: no person was present, and `person` is who answers for the agent.
CREATE OR REPLACE VIEW calls AS
SELECT
    call_id, time, person, person_name, issuer, agent, route, server, method, target,
    arraySort(s.argument_classes) AS argument_classes,
    arraySort(s.result_classes) AS result_classes,
    arraySort(s.deep_classes) AS deep_classes,
    deep_cut,
    decision,
    extract(cause, '^[^\t]*\t([^\t]*)') AS step,
    extract(cause, '^(?:[^\t]*\t){2}([^\t]*)') AS rule,
    extract(cause, '(?s)^(?:[^\t]*\t){3}(.*)') AS reason,
    if(s.outcome = '', 'unknown', s.outcome) AS outcome,
    status, duration_us, protocol_version, policy_version,
    extract(shadow, '^[^\t]*\t([^\t]*)') AS shadow_decision,
    extract(shadow, '^(?:[^\t]*\t){2}([^\t]*)') AS shadow_version,
    extract(shadow, '(?s)^(?:[^\t]*\t){3}(.*)') AS shadow_reason,
    trace_id, span_id,
    lower(hex(substring(first_link, 5, 16))) AS chain,
    reinterpretAsUInt64(reverse(substring(first_link, 21, 8))) AS seq,
    toBool(s.unattended) AS unattended, approval, approved_by, server_version
FROM summaries AS s FINAL
WHERE kind = 'call';
