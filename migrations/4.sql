-- From format 3 to format 4.

DROP VIEW flows;
DROP VIEW flow_events;

-- On the wire every flow has a delivery and an acknowledgement, so they are columns.
ALTER TABLE rr_flow ADD COLUMN delivered_after INTEGER;
ALTER TABLE rr_flow ADD COLUMN acknowledged_after INTEGER;
ALTER TABLE rr_flow ADD COLUMN redeliveries INTEGER NOT NULL DEFAULT 0;
ALTER TABLE rr_flow ADD COLUMN producer TEXT;
ALTER TABLE rr_flow ADD COLUMN consumer TEXT;

-- Kind 8 is DELIVERED. Kind 11 is REDELIVERED, whose detail starts with the number of deliveries.
UPDATE rr_flow SET delivered_after = e.at - started_at, consumer = e.detail
FROM rr_event e WHERE e.flow = seq AND e.kind = 8;
DELETE FROM rr_event WHERE kind = 8;
UPDATE rr_flow SET redeliveries = CAST(e.detail AS INTEGER) - 1
FROM rr_event e WHERE e.flow = seq AND e.kind = 11;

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
    f.responder,
    CASE WHEN f.latency_source IS NULL THEN f.delivered_after
        ELSE min(f.delivered_after, f.replied_after) END / 1e3 AS queued_ms,
    CASE WHEN f.latency_source IS NOT NULL THEN max(f.replied_after - f.delivered_after, 0) / 1e3 END AS responder_ms,
    f.redeliveries,
    f.producer,
    f.consumer
FROM rr_flow f JOIN rr_expectation r ON r.id = f.route;

CREATE VIEW flow_events AS
SELECT printf('%016x', id) AS flow_id,
    strftime('%Y-%m-%dT%H:%M:%fZ', at / 1000 / 1e3, 'unixepoch') AS at,
    kind,
    detail
FROM (
    SELECT id, started_at AS at, 'REQUESTED' AS kind, producer AS detail FROM rr_flow WHERE timeout IS NOT NULL
    UNION ALL
    SELECT id, started_at + replied_after, 'REPLIED', NULL FROM rr_flow WHERE replied_after IS NOT NULL
    UNION ALL
    SELECT id, started_at + delivered_after, 'DELIVERED', consumer FROM rr_flow WHERE delivered_after IS NOT NULL
    UNION ALL
    SELECT id, started_at + acknowledged_after, 'ACKNOWLEDGED', NULL FROM rr_flow WHERE acknowledged_after IS NOT NULL
    UNION ALL
    SELECT f.id, e.at, (SELECT name FROM rr_name WHERE list = 'event_kind' AND code = e.kind), e.detail
    FROM rr_event e JOIN rr_flow f ON f.seq = e.flow
);
