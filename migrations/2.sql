-- From format 1 to format 2.

-- A job keeps its deaths and its trial's result, and a move keeps each message's origin.
ALTER TABLE rr_job DROP COLUMN departures;
ALTER TABLE rr_job ADD COLUMN died_again INTEGER NOT NULL DEFAULT 0;
ALTER TABLE rr_job ADD COLUMN skips_trial INTEGER NOT NULL DEFAULT 0;
ALTER TABLE rr_job_item ADD COLUMN origin TEXT;

-- A retired route has the time at which it was retired, so that its row can go with its last totals.
UPDATE rr_expectation SET retired = coalesce((SELECT value FROM rr_meta WHERE key = 'alive_at'), 1) WHERE retired;
CREATE INDEX rr_expectation_by_retired ON rr_expectation (retired);

-- A block's summary is built again when its successes have been deleted.
CREATE INDEX rr_block_unsealed ON rr_block (block) WHERE filter IS NULL;
CREATE INDEX rr_block_route_by_block ON rr_block_route (block);

-- Spans are sent at a pace, failures first. Format 1 put no more than 128 flows in a row.
ALTER TABLE rr_outbox ADD COLUMN traces INTEGER NOT NULL DEFAULT 0;
ALTER TABLE rr_outbox ADD COLUMN stored_at INTEGER NOT NULL DEFAULT 0;
UPDATE rr_outbox SET traces = min(spans, 128), stored_at = coalesce((SELECT value FROM rr_meta WHERE key = 'alive_at'), 0);
CREATE INDEX rr_outbox_in_order ON rr_outbox (has_failures, id, spans);

CREATE TABLE rr_tap (
    broker     TEXT PRIMARY KEY,
    orders     TEXT NOT NULL, -- JSON
    changed_at INTEGER NOT NULL
) WITHOUT ROWID;

-- A dead letter's queue and id have columns. Format 1 had only "message 7 in DLQ" or "in DLQ".
ALTER TABLE rr_event ADD COLUMN queue TEXT;
ALTER TABLE rr_event ADD COLUMN message_id TEXT;
UPDATE rr_event SET queue = substr(detail, 4) WHERE kind = 5 AND detail LIKE 'in %';
UPDATE rr_event SET queue = substr(detail, instr(detail, ' in ') + 4), message_id = substr(detail, 9, instr(detail, ' in ') - 9)
    WHERE kind = 5 AND detail LIKE 'message % in %';

-- Fields of stored requests and replies have new names. Within a JSON string a quote is escaped, so only keys match.
UPDATE rr_open SET request = replace(replace(replace(replace(replace(replace(replace(request,
    '"locators":', '"message_keys":'),
    '"reply_has_generated_name":', '"reply_to_matches_wildcard":'),
    '"is_from_log":false', '"clock":"Agent"'),
    '"is_from_log":true', '"clock":"Record"'),
    '"lingered":', '"was_browsed":'),
    '"passage":{"was_published":', '"transit":{"has_untimed_delivery":false,"expects_delivery":'),
    '"handed_over_after":', '"delivered_after":');
UPDATE rr_kept_reply SET reply = replace(replace(replace(replace(replace(reply,
    '"is_from_log":false', '"clock":"Agent"'),
    '"is_from_log":true', '"clock":"Record"'),
    '"lingered":', '"was_browsed":'),
    '"passage":{"was_published":', '"transit":{"has_untimed_delivery":false,"expects_delivery":'),
    '"handed_over_after":', '"delivered_after":');

-- An audit entry names its job. Format 1 had only a detail that starts with "job ID: ".
ALTER TABLE rr_audit ADD COLUMN job TEXT;
UPDATE rr_audit SET job = substr(detail, 5, instr(detail, ': ') - 5) WHERE detail LIKE 'job %: %';
