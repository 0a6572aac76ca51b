-- Each call with the model's decision that emitted it. From the span that the call names, it walks up the
-- ancestors until one is a decision, or has a decision among its earlier children. Every window is within
-- one person and agent, so a reporter cannot attach its spans to anyone else's calls. ClickHouse moves no
-- filter past a window, so the person is a parameter; an empty one means everyone.
CREATE OR REPLACE VIEW lineage_of AS
WITH RECURSIVE walk AS (
    -- One row for each span and call. A call stands `at` a span, which it reached from a child of `reached`.
    SELECT
        call_id, is_call, time, person, agent, trace_id, span_id, parent_id, facts, own,
        anyLastIf(own, own.decides AND trace_id != '') OVER (PARTITION BY person, agent, trace_id
            ORDER BY time, is_call, call_id DESC ROWS UNBOUNDED PRECEDING) AS traced,
        anyLastIf(own, own.decides) OVER (PARTITION BY person, agent
            ORDER BY time, is_call, call_id DESC ROWS UNBOUNDED PRECEDING) AS earlier,
        toUInt8(0) AS depth, span_id AS at, time AS reached, toUInt8(0) AS done,
        '' AS path, defaultValueOfArgumentType(own) AS found
    FROM (
        SELECT
            call_id, kind = 'call' AS is_call, time, person, agent, trace_id, span_id, parent_id,
            (route, server, method, target, argument_classes, result_classes, decision, cause, outcome) AS facts,
            kind = 'model' AND method NOT IN ('execute_tool', 'invoke_agent', 'invoke_workflow', 'create_agent',
                'embeddings', 'retrieval', 'mcp', 'step') AS decides,
            -- Another decision under the same parent was still running, so time cannot tell the two apart.
            maxIf(addMicroseconds(time, least(duration_us, 86400000000)), decides) OVER (
                PARTITION BY person, agent, trace_id, parent_id
                ORDER BY time, call_id ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) > time AS overlaps,
            CAST((call_id, time, method, target, parent_id, decides, overlaps), 'Tuple(id String,
                time DateTime64(6, \'UTC\'), operation String, name String, parent_id String, decides UInt8,
                overlaps UInt8)') AS own
        FROM summaries FINAL
        WHERE kind != 'deep' AND ({person:String} = '' OR person = {person:String})
    )
    UNION ALL
    SELECT
        call_id, is_call, time, person, agent, trace_id, span_id, parent_id, facts, own, traced, earlier,
        toUInt8(steps + 1), above.parent_id, above.time,
        toUInt8(is_call AND (above.decides OR child.decides OR above.parent_id = '' OR steps = 31)),
        multiIf(above.decides, if(steps = 0, 'span', 'parent'), child.decides, 'sibling', path),
        multiIf(above.decides, above, child.decides, child,
            steps = 0 AND above.operation NOT IN ('mcp', 'step'), above, found)
    FROM (
        SELECT
            *, depth AS steps,
            anyIf(own, NOT is_call AND trace_id != '' AND span_id != '') OVER (
                PARTITION BY person, agent, trace_id, if(is_call, at, span_id)) AS above,
            anyLastIf(own, own.decides AND trace_id != '' AND parent_id != '') OVER (
                PARTITION BY person, agent, trace_id, if(is_call, at, parent_id)
                ORDER BY if(is_call, reached, time), is_call, call_id DESC ROWS UNBOUNDED PRECEDING) AS child,
            max(is_call) OVER (PARTITION BY person, agent, trace_id) AS walking
        FROM walk WHERE NOT done
    )
    WHERE walking
)
SELECT
    call_id, time, person, agent, facts.1 AS route, facts.2 AS server, facts.3 AS method, facts.4 AS target,
    arraySort(facts.5) AS argument_classes, arraySort(facts.6) AS result_classes, facts.7 AS decision,
    extract(facts.8, '(?s)^(?:[^\t]*\t){3}(.*)') AS reason, if(facts.9 = '', 'unknown', facts.9) AS outcome,
    trace_id,
    multiIf(
        path != '', path,
        traced.id != '', 'trace',
        found.id != '', 'span',
        earlier.id != '' AND earlier.time >= time - INTERVAL 1 HOUR, 'time',
        '') AS link,
    link IN ('trace', 'time') OR (link = 'sibling' AND found.overlaps) AS inferred,
    (multiIf(link = 'trace', traced, link = 'time', earlier, found) AS chosen).id AS decision_id,
    if(link = '', NULL, chosen.time) AS decision_time,
    chosen.operation AS operation,
    chosen.name AS model
FROM walk
WHERE done;

-- `lineage_of` for everyone. For one person, that view is far quicker than a filter on this one.
CREATE OR REPLACE VIEW lineage AS SELECT * FROM $database.lineage_of(person = '');

-- What operators and automatic responses did. `person` did it, and `subject` is the person it was done to.
-- Triage also says what its page showed: the alert's count and latest time, and its last action's time.
CREATE OR REPLACE VIEW actions AS
SELECT DISTINCT
    call_id AS event_id,
    fromUnixTimestamp64Micro(least(greatest(JSONExtractInt(record, 'time'), 0), 4102444800000000), 'UTC') AS time,
    person,
    replaceOne(JSONExtractString(record, 'rule'), 'action.', '') AS action,
    JSONExtractString(record, 'agent') AS agent,
    JSONExtractString(record, 'detail', 'person') AS subject,
    JSONExtractString(record, 'route') AS route,
    JSONExtractString(record, 'target') AS target,
    JSONExtractString(record, 'detail', 'digest') AS digest,
    JSONExtractString(record, 'detail', 'alert') AS alert,
    JSONExtractString(record, 'approval') AS approval,
    JSONExtractString(record, 'reason') AS reason,
    JSONExtractUInt(record, 'detail', 'seen', 'events') AS seen_count,
    if(seen_count = 0, time, fromUnixTimestamp64Micro(
        least(greatest(JSONExtractInt(record, 'detail', 'seen', 'latest'), 0), 4102444800000000), 'UTC')) AS seen_latest,
    if(seen_count = 0, toUnixTimestamp64Micro(time) - 1, JSONExtractInt(record, 'detail', 'seen', 'action'))
        AS seen_action
FROM records
WHERE kind = 'action';

-- What an alert is about: its rule, person, agent, route and target.
ALTER TABLE alerts ADD COLUMN IF NOT EXISTS matter UInt64 MATERIALIZED sipHash64(rule, person, agent,
    if(rule = 'trifecta', '', route), if(rule = 'trifecta', '', target), if(kind = 'pipeline', id, ''));

ALTER TABLE alerts MATERIALIZE COLUMN matter;

-- Each matter with its triage, under its first alert's id: so one that recurs is open again, with its
-- history. Of two actions taken from the same state, resolving wins. Approving or rejecting a definition
-- resolves its alert.
CREATE OR REPLACE VIEW triaged_alerts AS
-- Grouping is slow, so it is spared the matters that have one alert and no triage.
WITH eventful AS (
    SELECT matter FROM alerts GROUP BY matter HAVING count() > 1
    UNION ALL
    SELECT matter FROM alerts WHERE id IN (SELECT alert FROM actions)
)
SELECT
    id, toString(rule) AS rule, toString(severity) AS severity, title, message, toString(kind) AS kind, person,
    toString(agent) AS agent, toString(route) AS route, target, classes, call_ids, count, time,
    greatest(time, last_time) AS latest, 'open' AS state, '' AS taken_by, toDateTime64(0, 6, 'UTC') AS taken_at,
    [id] AS ids
FROM alerts FINAL WHERE matter NOT IN eventful
UNION ALL
SELECT
    oldest.2 AS id, about.1 AS rule, shown.1 AS severity, shown.2 AS title, shown.3 AS message, shown.4 AS kind,
    about.2 AS person, about.3 AS agent, place.1 AS route, place.2 AS target, shown.5 AS classes,
    arrayDistinct(arrayConcat(first_calls, last_calls)) AS call_ids, total AS count, began AS time, latest,
    multiIf(
        taken.1 = 'acknowledge' AND recurred <= taken.3, 'acknowledged',
        taken.1 IN ('resolve', 'approve', 'reject') AND latest <= taken.3 AND (taken.4 = 0 OR total <= taken.4),
        'resolved', 'open') AS state,
    taken.2 AS taken_by, taken_at, ids
FROM (
    SELECT
        any((a.rule, a.person, a.agent)) AS about,
        min((a.time, a.id)) AS oldest,
        argMax((a.severity, a.title, a.message, a.kind, a.classes), a.time) AS shown,
        argMax((a.route, a.target), a.time) AS place,
        argMin(a.call_ids, a.time) AS first_calls, argMax(a.call_ids, a.time) AS last_calls,
        sum(a.count) AS total, min(a.time) AS began, max(a.time) AS recurred,
        max(greatest(a.time, a.last_time)) AS latest,
        argMax(triage.taken, triage.rank) AS taken, max(triage.taken_at) AS taken_at, groupArray(a.id) AS ids
    FROM alerts AS a FINAL
    LEFT JOIN (
        SELECT
            alert, max((seen_action, action = 'resolve', time)) AS rank, max(time) AS taken_at,
            argMax((action, person, seen_latest, seen_count), (seen_action, action = 'resolve', time)) AS taken
        FROM actions WHERE alert != '' GROUP BY alert
    ) AS triage ON triage.alert = a.id
    WHERE matter IN eventful
    GROUP BY matter
);
