-- From format 4 to format 5.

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

-- The console's sessions that have been signed out, until their cookies expire.
CREATE TABLE rr_sign_out (
    session TEXT PRIMARY KEY,
    until   INTEGER NOT NULL
) WITHOUT ROWID;

-- The flows that were first seen more than a minute after they were sent.
CREATE INDEX rr_flow_seen_late ON rr_flow (started_at + seen_after, started_at) WHERE seen_after > 60000000;

ALTER TABLE rr_job ADD COLUMN counts TEXT;
UPDATE rr_job SET counts = (
    SELECT json_group_array(json_array(state, reason, items)) FROM (
        SELECT state, reason, count(*) AS items FROM rr_job_item WHERE job = rr_job.seq GROUP BY state, reason
    )
) WHERE state <> 'RUNNING';

-- The filters now also hold each flow's operation and services. The agent builds them again.
UPDATE rr_block SET filter = NULL;
