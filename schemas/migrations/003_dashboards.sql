-- What the console's charts read. `since` and `until` are inclusive, and `step` is in seconds.

CREATE OR REPLACE VIEW calls_over_time AS
SELECT
    toDateTime(intDiv(toUnixTimestamp(time), {step:UInt32}) * {step:UInt32}, 'UTC') AS start,
    count() AS calls,
    countIf(decision = 'pass') AS passed, countIf(decision = 'modify') AS modified,
    countIf(decision = 'redact') AS redacted, countIf(decision = 'block') AS blocked
FROM calls
WHERE time >= {since:DateTime64(6, 'UTC')} AND time <= {until:DateTime64(6, 'UTC')}
GROUP BY start;

-- From a call's arrival to its end, so the server's own time is included. Refused calls are left out.
CREATE OR REPLACE VIEW latency_over_time AS
SELECT
    toDateTime(intDiv(toUnixTimestamp(time), {step:UInt32}) * {step:UInt32}, 'UTC') AS start,
    round((quantilesBFloat16(0.5, 0.95, 0.99)(duration_us) AS us)[1] / 1000, 1) AS p50_ms,
    round(us[2] / 1000, 1) AS p95_ms,
    round(us[3] / 1000, 1) AS p99_ms
FROM calls
WHERE time >= {since:DateTime64(6, 'UTC')} AND time <= {until:DateTime64(6, 'UTC')}
    AND outcome NOT IN ('not_forwarded', 'unknown')
GROUP BY start;

-- The counts are exact for up to 200 classes in each route and direction.
CREATE OR REPLACE VIEW classes_by_server AS
SELECT route, ['arguments', 'results', 'deep'][side] AS direction, tally.1 AS class, tally.2 AS calls
FROM (
    -- topK takes half the time of sumMap or ARRAY JOIN. Grouping by kind spares it filtering the arrays.
    SELECT route, kind, [
        topKArray(200, 2, 'counts')(argument_classes),
        topKArray(200, 2, 'counts')(result_classes),
        topKArray(200, 2, 'counts')(deep_classes)] AS tallies
    FROM summaries FINAL
    WHERE time >= {since:DateTime64(6, 'UTC')} AND time <= {until:DateTime64(6, 'UTC')}
    GROUP BY route, kind
)
ARRAY JOIN [1, 2, 3] AS side
ARRAY JOIN tallies[side] AS tally
WHERE toString(kind) = 'call';

CREATE OR REPLACE VIEW calls_by_agent AS
SELECT
    agent, count() AS calls,
    countIf(decision = 'pass') AS passed, countIf(decision = 'modify') AS modified,
    countIf(decision = 'redact') AS redacted, countIf(decision = 'block') AS blocked
FROM calls
WHERE time >= {since:DateTime64(6, 'UTC')} AND time <= {until:DateTime64(6, 'UTC')} AND agent != ''
GROUP BY agent;

CREATE OR REPLACE VIEW calls_by_tool AS
SELECT
    route, target, count() AS calls,
    countIf(decision = 'pass') AS passed, countIf(decision = 'modify') AS modified,
    countIf(decision = 'redact') AS redacted, countIf(decision = 'block') AS blocked
FROM calls
WHERE time >= {since:DateTime64(6, 'UTC')} AND time <= {until:DateTime64(6, 'UTC')}
    AND method = 'tools/call' AND target != ''
GROUP BY route, target;

CREATE OR REPLACE VIEW blocks_by_rule AS
SELECT rule, count() AS calls
FROM calls
WHERE time >= {since:DateTime64(6, 'UTC')} AND time <= {until:DateTime64(6, 'UTC')} AND decision = 'block'
GROUP BY rule;

-- Such events are rare, so this lets `actions` skip nearly all of the table.
ALTER TABLE records ADD INDEX IF NOT EXISTS by_action kind = 'action' TYPE minmax GRANULARITY 8;

-- What operators and automatic responses did.
CREATE OR REPLACE VIEW actions AS
SELECT DISTINCT
    call_id AS event_id,
    fromUnixTimestamp64Micro(least(greatest(JSONExtractInt(record, 'time'), 0), 4102444800000000), 'UTC') AS time,
    person,
    replaceOne(JSONExtractString(record, 'rule'), 'action.', '') AS action,
    JSONExtractString(record, 'agent') AS agent,
    JSONExtractString(record, 'route') AS route,
    JSONExtractString(record, 'target') AS target,
    JSONExtractString(record, 'detail', 'digest') AS digest,
    JSONExtractString(record, 'detail', 'alert') AS alert,
    JSONExtractString(record, 'reason') AS reason
FROM records
WHERE kind = 'action';

-- Each alert with its triage. One that recurs after it was resolved is open again.
CREATE OR REPLACE VIEW triaged_alerts AS
SELECT
    id, rule, severity, title, message, kind, person, agent, route, target, classes, call_ids, count, time,
    greatest(time, last_time) AS latest,
    multiIf(taken = 'acknowledge', 'acknowledged', taken = 'resolve' AND latest <= taken_at, 'resolved', 'open') AS state,
    taken_by
FROM alerts FINAL
LEFT JOIN (
    SELECT alert, argMax(action, time) AS taken, argMax(person, time) AS taken_by, max(time) AS taken_at
    FROM actions WHERE alert != '' GROUP BY alert
) AS triage ON triage.alert = id;
