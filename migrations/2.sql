-- From format 1: a job keeps its deaths and its trial's result, and a move keeps each message's origin.

ALTER TABLE rr_job DROP COLUMN departures;
ALTER TABLE rr_job ADD COLUMN died_again INTEGER NOT NULL DEFAULT 0;
ALTER TABLE rr_job ADD COLUMN skips_trial INTEGER NOT NULL DEFAULT 0;
ALTER TABLE rr_job_item ADD COLUMN origin TEXT;

PRAGMA user_version = 2;
