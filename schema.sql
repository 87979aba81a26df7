-- brokerscope's database. Read it through the views at the end: they are the stable part.
-- In the tables, times are microseconds since the Unix epoch, and states, reasons and the like are
-- the numbers that rr_name lists.

PRAGMA application_id = 0x62736370; -- "bscp"

CREATE TABLE rr_meta (
    key   TEXT PRIMARY KEY, -- next_row, alive_at, hours_until, and the size limit's progress
    value INTEGER NOT NULL
) WITHOUT ROWID;

-- The name of each state, reason and other code. The agent fills this in each time it starts.
CREATE TABLE rr_name (
    list TEXT NOT NULL,
    code INTEGER NOT NULL,
    name TEXT NOT NULL,
    PRIMARY KEY (list, code)
) WITHOUT ROWID;

-- Routes: the request addresses that are traced.
CREATE TABLE rr_expectation (
    id              INTEGER PRIMARY KEY,
    broker          TEXT NOT NULL,
    request_address TEXT NOT NULL,              -- '' holds orphan replies that fit several routes
    declared        INTEGER NOT NULL DEFAULT 0, -- 0: discovered
    confirmed       INTEGER NOT NULL DEFAULT 0, -- a request and its reply have been seen
    retired         INTEGER NOT NULL DEFAULT 0, -- when tracing stopped; 0 while still traced
    timeout         INTEGER,
    expect_replies  INTEGER NOT NULL DEFAULT 1,
    traced_since    INTEGER NOT NULL,
    UNIQUE (broker, request_address)
);
CREATE INDEX rr_expectation_by_retired ON rr_expectation (retired);

-- One row for each flow. No id is indexed, because an index on a random key would cost more than
-- all other work on a flow. Searches by id use rr_block.
CREATE TABLE rr_flow (
    seq                INTEGER PRIMARY KEY,
    id                 INTEGER NOT NULL,
    route              INTEGER NOT NULL REFERENCES rr_expectation,
    state              INTEGER NOT NULL,
    reason             INTEGER,
    started_at         INTEGER NOT NULL, -- when the request, or an orphan reply, was sent
    seen_after         INTEGER NOT NULL, -- this and the next two count from started_at
    timeout            INTEGER,
    replied_after      INTEGER,
    deadline_source    INTEGER,
    latency_error      INTEGER,
    latency_source     INTEGER,          -- set when replied_after is a measured latency
    matched_by         INTEGER,
    reply_count        INTEGER NOT NULL,
    capture            INTEGER NOT NULL,
    exported           INTEGER NOT NULL, -- its spans have been put in rr_outbox
    reply_kind         INTEGER NOT NULL,
    reply_address      TEXT NOT NULL,
    correlation_id     TEXT,
    request_message_id TEXT,
    trace_id           BLOB NOT NULL,    -- the trace that holds its spans
    parent_span_id     BLOB,             -- the caller's span
    linked_trace_id    BLOB,             -- the caller's trace, if that was not sampled
    convention         TEXT,
    operation          TEXT,
    error_type         TEXT,
    requester          TEXT,
    responder          TEXT,
    delivered_after    INTEGER,          -- this and the next count from started_at
    acknowledged_after INTEGER,
    redeliveries       INTEGER NOT NULL DEFAULT 0,
    producer           TEXT,             -- the client that sent the request,
    consumer           TEXT              -- and the one that it was first delivered to
);
CREATE INDEX rr_flow_by_time ON rr_flow (started_at);
CREATE INDEX rr_flow_trouble_by_time ON rr_flow (started_at, id, state, route) WHERE state <> 0;
-- The flows that were first seen more than a minute after they were sent.
CREATE INDEX rr_flow_seen_late ON rr_flow (started_at + seen_after, started_at) WHERE seen_after > 60000000;

-- A Bloom filter of the flow, correlation, message and trace ids in each run of 4,096 seq numbers,
-- and of its operations, requesters and responders.
CREATE TABLE rr_block (
    block  INTEGER PRIMARY KEY,
    filter BLOB -- NULL until the run is full, and again after it changes
);
CREATE INDEX rr_block_unsealed ON rr_block (block) WHERE filter IS NULL;

-- The range of start times of each route's flows in a block. Valid only while the block has a
-- filter.
CREATE TABLE rr_block_route (
    route         INTEGER NOT NULL REFERENCES rr_expectation,
    block         INTEGER NOT NULL REFERENCES rr_block,
    earliest      INTEGER NOT NULL,
    latest        INTEGER NOT NULL,
    has_successes INTEGER NOT NULL, -- some are COMPLETED, or still await their reply
    PRIMARY KEY (route, block)
) WITHOUT ROWID;
CREATE INDEX rr_block_route_by_block ON rr_block_route (block);

-- What else was seen between a request and its reply, and each verdict except a first-time success.
CREATE TABLE rr_event (
    flow   INTEGER NOT NULL REFERENCES rr_flow,
    kind   INTEGER NOT NULL,
    state  INTEGER NOT NULL, -- for a verdict; else -1
    at     INTEGER NOT NULL,
    detail TEXT,
    queue  TEXT,     -- for a dead letter: its dead-letter queue,
    message_id TEXT, -- and its id there
    PRIMARY KEY (flow, kind, state)
) WITHOUT ROWID;

-- Unanswered flows that the agent still follows, with what it needs to resume after a restart.
CREATE TABLE rr_open (
    flow    INTEGER PRIMARY KEY REFERENCES rr_flow,
    request TEXT NOT NULL -- JSON
);

-- The flow of each message that was found in a queue, so that finding the message again makes no
-- second flow.
CREATE TABLE rr_sighting (
    id   INTEGER PRIMARY KEY,
    flow INTEGER NOT NULL REFERENCES rr_flow
);
CREATE INDEX rr_sighting_by_flow ON rr_sighting (flow);

-- Totals for each minute, which outlive their flows, and for each second of the last hour.
-- The minutes before rr_meta's hours_until are also summed by the hour.
CREATE TABLE rr_rollup (
    span      INTEGER NOT NULL, -- in seconds: 1, 60 or 3600
    start     INTEGER NOT NULL, -- in seconds since the epoch
    route     INTEGER NOT NULL REFERENCES rr_expectation,
    seen      INTEGER NOT NULL, -- requests first seen in this period
    counted   INTEGER NOT NULL, -- messages that the broker's counters showed in it, less those seen to be no requests
    latencies BLOB NOT NULL,    -- a histogram: pairs of a 16-bit bucket and a 32-bit count
    PRIMARY KEY (span, start, route)
) WITHOUT ROWID;

CREATE TABLE rr_rollup_state (
    span   INTEGER NOT NULL,
    start  INTEGER NOT NULL,
    route  INTEGER NOT NULL REFERENCES rr_expectation,
    state  INTEGER NOT NULL,
    reason INTEGER NOT NULL, -- 0 for none
    flows  INTEGER NOT NULL,
    PRIMARY KEY (span, start, route, state, reason)
) WITHOUT ROWID;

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

-- The same totals by who called what, and who answered. '' stands for what is not known.
CREATE TABLE rr_rollup_call (
    span      INTEGER NOT NULL,
    start     INTEGER NOT NULL,
    route     INTEGER NOT NULL REFERENCES rr_expectation,
    requester TEXT NOT NULL, -- all three are '(other)' for those beyond the first 200 of the period
    operation TEXT NOT NULL,
    responder TEXT NOT NULL,
    flows     INTEGER NOT NULL,
    failed    INTEGER NOT NULL,
    unknown   INTEGER NOT NULL,
    PRIMARY KEY (span, start, route, requester, operation, responder)
) WITHOUT ROWID;

-- Each route's last counter on each node, so that a restart counts no request twice.
CREATE TABLE rr_counter (
    route           INTEGER NOT NULL REFERENCES rr_expectation,
    node            TEXT NOT NULL,
    read_at         INTEGER NOT NULL,
    node_started_at INTEGER NOT NULL,
    epoch           INTEGER NOT NULL,
    added           INTEGER NOT NULL,
    depth           INTEGER NOT NULL,
    PRIMARY KEY (route, node)
) WITHOUT ROWID;

-- The offsets up to which each Kafka topic has been read, written in the same transaction as the
-- topic's flows.
CREATE TABLE rr_bookmark (
    broker   TEXT NOT NULL,
    topic    TEXT NOT NULL,
    bookmark TEXT NOT NULL, -- JSON
    PRIMARY KEY (broker, topic)
) WITHOUT ROWID;

-- Replies before the offsets in rr_bookmark, which will not be read again, whose flow still awaits
-- its request or further replies.
CREATE TABLE rr_kept_reply (
    id     INTEGER PRIMARY KEY,
    broker TEXT NOT NULL,
    reply  TEXT NOT NULL -- JSON
);

-- Gaps: periods in which the agent may have missed messages.
CREATE TABLE rr_gap (
    started_at INTEGER NOT NULL,
    broker     TEXT NOT NULL,
    cause      INTEGER NOT NULL,
    node       TEXT NOT NULL, -- '' for every node
    address    TEXT NOT NULL, -- '' for every address
    ended_at   INTEGER NOT NULL,
    PRIMARY KEY (started_at, broker, cause, node, address)
) WITHOUT ROWID;
CREATE INDEX rr_gap_by_end ON rr_gap (ended_at);

-- Spans that the trace store has not accepted yet, written in the same transaction as their flows.
CREATE TABLE rr_outbox (
    id           INTEGER PRIMARY KEY AUTOINCREMENT,
    spans        INTEGER NOT NULL,
    class        INTEGER NOT NULL, -- 0 for successes, 1 for error replies, 2 for other failures
    request      BLOB NOT NULL, -- an encoded ExportTraceServiceRequest, as one zstd frame
    traces       INTEGER NOT NULL DEFAULT 0, -- an upper bound on the distinct traces
    stored_at    INTEGER NOT NULL DEFAULT 0
);
CREATE INDEX rr_outbox_in_order ON rr_outbox (class, id, spans);

-- The taps that users have requested, so that they survive a restart.
CREATE TABLE rr_tap (
    broker     TEXT PRIMARY KEY,
    orders     TEXT NOT NULL, -- JSON
    changed_at INTEGER NOT NULL
) WITHOUT ROWID;

-- The console's sessions that have been signed out, until their cookies expire.
CREATE TABLE rr_sign_out (
    session TEXT PRIMARY KEY,
    until   INTEGER NOT NULL
) WITHOUT ROWID;

-- The audit log: what was done to a broker on a person's behalf.
CREATE TABLE rr_audit (
    id      INTEGER PRIMARY KEY,
    at      INTEGER NOT NULL,
    actor   TEXT NOT NULL,
    action  TEXT NOT NULL,
    broker  TEXT NOT NULL,
    subject TEXT NOT NULL,
    detail  TEXT,
    job     TEXT
);

-- Jobs: what each one plans to do to a queue, and its progress.
CREATE TABLE rr_job (
    seq           INTEGER PRIMARY KEY AUTOINCREMENT,
    id            TEXT NOT NULL UNIQUE,
    created_at    INTEGER NOT NULL,
    state         TEXT NOT NULL,
    message       TEXT,             -- why it stopped
    plan          TEXT NOT NULL,    -- JSON
    archive_bytes INTEGER NOT NULL DEFAULT 0, -- how much of the archive is safely on disk
    died_again    INTEGER NOT NULL DEFAULT 0,
    skips_trial   INTEGER NOT NULL DEFAULT 0,
    counts        TEXT              -- JSON: its items by state and reason; NULL while it runs
);

-- The messages that a job selected at its preview, in queue order.
CREATE TABLE rr_job_item (
    job      INTEGER NOT NULL REFERENCES rr_job,
    position INTEGER NOT NULL,
    state    TEXT NOT NULL,
    reason   TEXT,
    node     TEXT NOT NULL,
    id       INTEGER NOT NULL, -- the broker's id for the message
    handle   TEXT,             -- the adapter's note on how to select or route it
    identity INTEGER,          -- a hash of its sender's id
    target   TEXT,
    deadline INTEGER,
    archived INTEGER NOT NULL,
    origin   TEXT,             -- JSON; where it was dead-lettered, if the move overwrites that
    PRIMARY KEY (job, position)
) WITHOUT ROWID;

-- Dead letters that were replayed from a log. A replay does not remove them from the log.
CREATE TABLE rr_replayed (
    seq    INTEGER PRIMARY KEY,
    broker TEXT NOT NULL,
    queue  TEXT NOT NULL,
    mark   INTEGER NOT NULL, -- a hash of the record's position and content
    UNIQUE (broker, queue, mark)
);

-- The newest changes of streams' leaders and members.
CREATE TABLE rr_stream_change (
    id     INTEGER PRIMARY KEY,
    at     INTEGER NOT NULL,
    broker TEXT NOT NULL,
    stream TEXT NOT NULL,
    change TEXT NOT NULL
);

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

-- One row for each route and minute. Flows count in the minute in which they were first seen.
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

-- One row for each route, over all the minutes that are kept.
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

CREATE VIEW coverage_gaps AS
SELECT broker,
    nullif(node, '') AS node,
    nullif(address, '') AS address,
    (SELECT name FROM rr_name WHERE list = 'gap_cause' AND code = cause) AS reason,
    strftime('%Y-%m-%dT%H:%M:%fZ', started_at / 1000 / 1e3, 'unixepoch') AS started_at,
    strftime('%Y-%m-%dT%H:%M:%fZ', ended_at / 1000 / 1e3, 'unixepoch') AS ended_at,
    (ended_at - started_at) / 1e6 AS seconds
FROM rr_gap;

CREATE VIEW audit AS
SELECT id,
    strftime('%Y-%m-%dT%H:%M:%fZ', at / 1000 / 1e3, 'unixepoch') AS at,
    actor,
    action,
    broker,
    subject,
    detail
FROM rr_audit;

-- What became of each message of each job.
CREATE VIEW job_messages AS
SELECT j.id AS job_id,
    j.plan ->> 'action' AS action,
    j.plan ->> 'broker' AS broker,
    j.plan ->> 'queue' AS queue,
    i.node,
    CAST(i.id AS TEXT) AS message_id,
    i.target,
    i.state,
    i.reason
FROM rr_job j JOIN rr_job_item i ON i.job = j.seq;

CREATE VIEW stream_changes AS
SELECT strftime('%Y-%m-%dT%H:%M:%fZ', at / 1000 / 1e3, 'unixepoch') AS at, broker, stream, change
FROM rr_stream_change;
