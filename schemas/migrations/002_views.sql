-- What analysts read. No view here touches `bodies`.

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
    reinterpretAsUInt64(reverse(substring(first_link, 21, 8))) AS seq
FROM summaries AS s FINAL
WHERE kind = 'call';

CREATE OR REPLACE VIEW spans AS
SELECT
    call_id AS event_id, time, person, agent, method AS operation, target AS name,
    arraySort(argument_classes) AS classes, duration_us, trace_id, span_id, parent_id,
    lower(hex(substring(first_link, 5, 16))) AS chain,
    reinterpretAsUInt64(reverse(substring(first_link, 21, 8))) AS seq
FROM summaries FINAL
WHERE kind = 'model';

-- Every link. An event that was resent has two, with the same call_id, kind and n.
CREATE OR REPLACE VIEW events AS
SELECT
    chain, seq, lower(hex(r.hash)) AS hash, call_id, kind, person,
    JSONExtractUInt(record, 'n') AS n,
    fromUnixTimestamp64Micro(least(greatest(JSONExtractInt(record, 'time'), 0), 4102444800000000), 'UTC') AS time,
    record
FROM records AS r FINAL;

-- Each chain as its newest checkpoint describes it. Only `customs audit verify` checks the signature.
CREATE OR REPLACE VIEW chains AS
SELECT
    chain, JSONExtractString(statement, 'source') AS source, JSONExtractUInt(statement, 'first') AS first,
    seq AS last, time AS signed_at, CAST(role = 'final', 'UInt8') AS closed, signed
FROM (
    SELECT chain, seq, time, role, signed, JSONExtractString(signed, 'statement') AS statement
    FROM checkpoints
    WHERE (chain, intDiv(seq, 1024)) IN (SELECT chain, intDiv(max(seq), 1024) FROM checkpoints GROUP BY chain)
    ORDER BY seq DESC, role = 'final' DESC, time DESC, role = 'anchor'
    LIMIT 1 BY chain
);

-- Each call with the model's decision that emitted it. Every window is within one person and agent, so a
-- reporter cannot attach its spans to anyone else's calls. ClickHouse moves no filter past a window, so
-- the person is a parameter; an empty one means everyone.
CREATE OR REPLACE VIEW lineage_of AS
SELECT
    call_id, time, person, agent, route, server, method, target,
    arraySort(arguments) AS argument_classes, arraySort(results) AS result_classes, decision,
    extract(cause, '(?s)^(?:[^\t]*\t){3}(.*)') AS reason, if(reported = '', 'unknown', reported) AS outcome,
    trace_id,
    multiIf(
        named.id != '' AND named.decides, 'span',
        parent.id != '', 'parent',
        sibling.id != '', 'sibling',
        traced.id != '', 'trace',
        named.id != '', 'span',
        earlier.id != '' AND earlier.time >= time - INTERVAL 1 HOUR, 'time',
        '') AS link,
    link = 'time' AS inferred,
    (multiIf(link = 'span', named, link = 'parent', parent, link = 'sibling', sibling, link = 'trace', traced,
        link = 'time', earlier, defaultValueOfArgumentType(named)) AS chosen).id AS decision_id,
    if(link = '', NULL, chosen.time) AS decision_time,
    chosen.operation AS operation,
    chosen.name AS model
FROM (
    SELECT
        *,
        anyIf(own, own.decides AND in_trace) OVER (
            PARTITION BY person, agent, trace_id, if(kind = 'call', named.parent_id, span_id)) AS parent,
        anyLastIf(own, own.decides AND in_trace AND parent_id != '') OVER (
            PARTITION BY person, agent, trace_id, if(kind = 'call', named.parent_id, parent_id)
            ORDER BY if(kind = 'call', named.time, time), kind DESC, call_id DESC ROWS UNBOUNDED PRECEDING) AS sibling
    FROM (
        SELECT
            *,
            anyIf(own, kind = 'model' AND in_trace) OVER (PARTITION BY person, agent, trace_id, span_id) AS named,
            anyLastIf(own, own.decides AND in_trace) OVER (PARTITION BY person, agent, trace_id
                ORDER BY time, kind DESC, call_id DESC ROWS UNBOUNDED PRECEDING) AS traced,
            anyLastIf(own, own.decides) OVER (PARTITION BY person, agent
                ORDER BY time, kind DESC, call_id DESC ROWS UNBOUNDED PRECEDING) AS earlier
        FROM (
            SELECT
                call_id, kind, time, person, agent, route, server, method, target, decision, cause,
                argument_classes AS arguments, result_classes AS results, outcome AS reported,
                trace_id, span_id, parent_id, trace_id != '' AND span_id != '' AS in_trace,
                CAST(
                    (call_id, time, method, target, parent_id, kind = 'model' AND method NOT IN (
                        'execute_tool', 'invoke_agent', 'invoke_workflow', 'create_agent', 'embeddings', 'retrieval')),
                    'Tuple(id String, time DateTime64(6, \'UTC\'), operation String, name String, parent_id String, decides UInt8)'
                ) AS own
            FROM summaries FINAL
            WHERE kind != 'deep' AND ({person:String} = '' OR person = {person:String})
        )
    )
)
WHERE kind = 'call';

-- `lineage_of` for everyone. For one person, that view is far quicker than a filter on this one.
CREATE OR REPLACE VIEW lineage AS SELECT * FROM $database.lineage_of(person = '');
