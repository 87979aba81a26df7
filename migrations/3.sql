-- From format 2 to format 3.

DROP VIEW flows;
DROP VIEW route_stats;
DROP VIEW route_minutes;

-- A flow has the names that its framework gives it.
ALTER TABLE rr_flow ADD COLUMN convention TEXT;
ALTER TABLE rr_flow ADD COLUMN operation TEXT;
ALTER TABLE rr_flow ADD COLUMN error_type TEXT;
ALTER TABLE rr_flow ADD COLUMN requester TEXT;
ALTER TABLE rr_flow ADD COLUMN responder TEXT;

-- The same totals for each operation, kept for as long as flows are.
CREATE TABLE rr_rollup_operation (
    span      INTEGER NOT NULL,
    start     INTEGER NOT NULL,
    route     INTEGER NOT NULL REFERENCES rr_expectation,
    operation TEXT NOT NULL, -- '(other)' for those beyond the first 100 of the period
    states    TEXT NOT NULL, -- JSON: the number of flows in each state
    latencies BLOB NOT NULL,
    PRIMARY KEY (span, start, route, operation)
) WITHOUT ROWID;

-- The spans of error replies rank between those of successes and those of other failures.
ALTER TABLE rr_outbox RENAME COLUMN has_failures TO class;
UPDATE rr_outbox SET class = 2 WHERE class = 1;

CREATE VIEW flows AS
SELECT printf('%016x', f.id) AS id,
    r.broker,
    nullif(r.request_address, '') AS request_address,
    f.reply_address,
    (SELECT name FROM rr_name WHERE list = 'reply_kind' AND code = f.reply_kind) AS reply_kind,
    (SELECT name FROM rr_name WHERE list = 'state' AND code = f.state) AS state,
    (SELECT name FROM rr_name WHERE list = 'reason' AND code = f.reason) AS reason,
    f.correlation_id,
    f.request_message_id,
    CASE WHEN f.timeout IS NOT NULL THEN
        strftime('%Y-%m-%dT%H:%M:%fZ', f.started_at / 1000 / 1e3, 'unixepoch') END AS requested_at,
    strftime('%Y-%m-%dT%H:%M:%fZ', (f.started_at + f.replied_after) / 1000 / 1e3, 'unixepoch') AS replied_at,
    strftime('%Y-%m-%dT%H:%M:%fZ', (f.started_at + f.timeout) / 1000 / 1e3, 'unixepoch') AS deadline_at,
    (SELECT name FROM rr_name WHERE list = 'deadline_source' AND code = f.deadline_source) AS deadline_source,
    CASE WHEN f.latency_source IS NOT NULL THEN f.replied_after / 1e3 END AS latency_ms,
    f.latency_error / 1e3 AS latency_error_ms,
    (SELECT name FROM rr_name WHERE list = 'latency_source' AND code = f.latency_source) AS latency_source,
    (SELECT name FROM rr_name WHERE list = 'matched_by' AND code = f.matched_by) AS matched_by,
    f.reply_count,
    (SELECT name FROM rr_name WHERE list = 'capture' AND code = f.capture) AS capture,
    lower(hex(f.trace_id)) AS trace_id,
    nullif(lower(hex(f.linked_trace_id)), '') AS linked_trace_id,
    f.convention,
    f.operation,
    f.error_type,
    f.requester,
    f.responder
FROM rr_flow f JOIN rr_expectation r ON r.id = f.route;

CREATE VIEW route_minutes AS
SELECT r.broker,
    nullif(r.request_address, '') AS request_address,
    strftime('%Y-%m-%dT%H:%M:%fZ', m.start, 'unixepoch') AS minute,
    coalesce(sum(s.flows), 0) AS flows,
    coalesce(sum(s.flows) FILTER (WHERE s.state = 0), 0) AS completed,
    coalesce(sum(s.flows) FILTER (WHERE s.state = 1), 0) AS late_reply,
    coalesce(sum(s.flows) FILTER (WHERE s.state = 2), 0) AS dead_lettered,
    coalesce(sum(s.flows) FILTER (WHERE s.state = 3), 0) AS awaiting_reply,
    coalesce(sum(s.flows) FILTER (WHERE s.state = 4), 0) AS unknown,
    coalesce(sum(s.flows) FILTER (WHERE s.state = 5), 0) AS orphaned,
    coalesce(sum(s.flows) FILTER (WHERE s.state = 6), 0) AS responder_dropped,
    coalesce(sum(s.flows) FILTER (WHERE s.state = 7), 0) AS timed_out,
    coalesce(sum(s.flows) FILTER (WHERE s.state = 8), 0) AS orphaned_reply,
    m.seen AS requests_seen,
    max(m.counted, 0) AS requests_total,
    min(1.0, 1.0 * m.seen / nullif(max(m.counted, 0), 0)) AS coverage,
    coalesce(sum(s.flows) FILTER (WHERE s.state = 9), 0) AS error_reply
FROM rr_rollup m
    JOIN rr_expectation r ON r.id = m.route
    LEFT JOIN rr_rollup_state s ON (s.span, s.start, s.route) = (m.span, m.start, m.route)
WHERE m.span = 60
GROUP BY m.start, m.route;

CREATE VIEW route_stats AS
SELECT broker,
    request_address,
    min(minute) AS first_minute,
    max(minute) AS last_minute,
    sum(flows) AS flows,
    sum(completed) AS completed,
    sum(late_reply) AS late_reply,
    sum(dead_lettered) AS dead_lettered,
    sum(awaiting_reply) AS awaiting_reply,
    sum(unknown) AS unknown,
    sum(orphaned) AS orphaned,
    sum(responder_dropped) AS responder_dropped,
    sum(timed_out) AS timed_out,
    sum(orphaned_reply) AS orphaned_reply,
    sum(requests_seen) AS requests_seen,
    sum(requests_total) AS requests_total,
    min(1.0, 1.0 * sum(requests_seen) / nullif(sum(requests_total), 0)) AS coverage,
    sum(error_reply) AS error_reply
FROM route_minutes
GROUP BY broker, request_address;
