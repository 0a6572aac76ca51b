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
    first_link.chain AS chain,
    first_link.seq AS seq
FROM summaries AS s FINAL
WHERE kind = 'call';

CREATE OR REPLACE VIEW spans AS
SELECT
    call_id AS event_id, time, person, agent, method AS operation, target AS name,
    arraySort(argument_classes) AS classes, duration_us, trace_id, span_id, parent_id,
    first_link.chain AS chain, first_link.seq AS seq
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
