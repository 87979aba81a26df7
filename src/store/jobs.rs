//! Stores jobs, and the messages that each job selected at its preview.
//!
//! These rows are a job's write-ahead record, so every commit is on disk when it returns. Adding a
//! job deletes old ones to keep the tables bounded, but never a job that is running.

use foldhash::HashSet;
use rusqlite::types::Type;
use rusqlite::{Connection, OptionalExtension, Params, Row, TransactionBehavior, params};

use super::replays::remember;
use super::{AuditEntry, Database, Result};
use crate::model::Timestamp;
use crate::model::repair::{Item, ItemState, JobState, ParkedOrigins, Plan, Progress, Replays};

/// Beyond either of these limits, the oldest jobs that are not running are deleted.
const MAX_JOBS: i64 = 1_000;
const MAX_KEPT_ITEMS: i64 = 500_000;
/// The usual size of one message's row.
const ITEM_BYTES: u64 = 80;
/// The [`ItemCounts`] of the job `?1`, as JSON.
const COUNT_ITEMS: &str = "SELECT json_group_array(json_array(state, reason, items)) FROM (
    SELECT state, reason, count(*) AS items FROM rr_job_item WHERE job = ?1 GROUP BY state, reason)";

#[derive(Clone, Debug)]
pub struct Job {
    pub seq: i64,
    pub id: String,
    pub created_at: Timestamp,
    pub state: JobState,
    pub message: Option<String>,
    pub plan: Plan,
    pub progress: Progress,
    pub archive_bytes: u64,
}

/// How many of a job's messages are in each state, by reason.
#[derive(Clone, Debug, Default)]
pub struct ItemCounts(pub Vec<(ItemState, Option<String>, u64)>);

impl ItemCounts {
    pub fn count(&self, wanted: ItemState) -> u64 {
        self.0.iter().filter(|(state, ..)| *state == wanted).map(|(.., count)| count).sum()
    }
}

/// Which jobs to list. All that is given must hold.
#[derive(Clone, Debug, Default)]
pub struct JobFilter {
    /// An empty list matches every state.
    pub states: Vec<JobState>,
    pub queue: Option<String>,
    /// Planned before this time.
    pub before: Option<Timestamp>,
}

pub struct JobStore(pub(super) Connection);

impl JobStore {
    pub fn open(database: &Database) -> Result<Self> {
        database.connect_durably().map(Self)
    }

    /// Runs `change` in one transaction.
    pub(super) fn commit<T>(&mut self, change: impl FnOnce(&Connection) -> Result<T>) -> Result<T> {
        let transaction = self.0.transaction_with_behavior(TransactionBehavior::Immediate)?;
        let outcome = change(&transaction)?;
        transaction.commit().map(|()| outcome)
    }

    /// Stores a new job with its items and its audit entry. Earlier previews are deleted once all
    /// previews together take more than about `preview_bytes`.
    pub fn add(
        &mut self,
        job: &Job,
        items: &[Item],
        entry: &AuditEntry,
        preview_bytes: u64,
    ) -> Result<()> {
        self.commit(|connection| {
            // The preview of an undo replaces the one before.
            delete_jobs(
                connection,
                "SELECT seq FROM rr_job WHERE id = ? AND state IN ('PLANNED', 'CANCELLED')",
                [&job.id],
            )?;
            connection.execute(
                "INSERT INTO rr_job (id, created_at, state, plan) VALUES (?, ?, ?, ?)",
                (
                    &job.id,
                    job.created_at,
                    job.state.to_string(),
                    serde_json::json!(job.plan).to_string(),
                ),
            )?;
            let seq = connection.last_insert_rowid();
            // Delete old jobs first, so that the new items can reuse the freed pages.
            forget_old(connection, seq)?;
            forget_previews(connection, seq, (preview_bytes / ITEM_BYTES).cast_signed())?;
            insert_items(connection, seq, items)?;
            store_counts(connection, seq)?;
            entry.insert(connection)
        })
    }

    pub fn set_state(&mut self, job: &Job, entry: &AuditEntry) -> Result<()> {
        self.commit(|connection| {
            let values = (
                job.state.to_string(),
                &job.message,
                serde_json::json!(job.plan).to_string(),
                job.seq,
            );
            connection.query_row(
                "UPDATE rr_job SET state = ?, message = ?, plan = ?, counts = NULL WHERE seq = ? RETURNING 1",
                values,
                |_| Ok(()),
            )?;
            if job.state != JobState::Running {
                store_counts(connection, job.seq)?;
            }
            entry.insert(connection)
        })
    }

    pub fn set_plan(&mut self, job: &Job) -> Result<()> {
        let plan = serde_json::json!(job.plan).to_string();
        self.0.execute("UPDATE rr_job SET plan = ? WHERE seq = ?", (plan, job.seq)).map(drop)
    }

    /// Writes the new states of `items`, together with the job's progress and its archive's length.
    /// With `is_copy`, the items that are done are also recorded as replayed.
    pub fn update(&mut self, job: &Job, items: &[Item], is_copy: bool) -> Result<()> {
        self.commit(|connection| {
            let Progress { died_again, skips_trial } = job.progress;
            connection.execute(
                "UPDATE rr_job SET archive_bytes = ?, died_again = ?, skips_trial = ?, counts = NULL WHERE seq = ?",
                (job.archive_bytes.cast_signed(), died_again.cast_signed(), skips_trial, job.seq),
            )?;
            if is_copy {
                let done = items.iter().filter(|item| item.state == ItemState::Done).map(Item::mark);
                let edited = done.clone().filter(|_| job.plan.edited).map(Replays::edited);
                remember(connection, &job.plan.broker, &job.plan.queue, done.chain(edited))?;
            }
            match job.plan.holding_queue {
                // An item of a job that reads from the queue's head gets its id and target only
                // when its message is taken, so the whole row is written.
                Some(_) => insert_items(connection, job.seq, items),
                None => update_items(connection, job.seq, items),
            }
        })
    }

    /// The origins of the messages that the jobs on record have moved to a queue.
    pub fn parked_in(&self, broker: &str, queue: &str) -> Result<ParkedOrigins> {
        let mut select = self.0.prepare(
            "WITH move AS MATERIALIZED (
                SELECT seq, plan ->> 'queue' AS source FROM rr_job
                WHERE state <> 'PLANNED' AND plan ->> 'broker' = ? AND plan ->> 'target' = ?
            )
            SELECT source, id, identity, origin FROM move CROSS JOIN rr_job_item ON job = seq
            WHERE origin IS NOT NULL AND state IN ('ACTING', 'DONE', 'IN_DOUBT')",
        )?;
        let mut parked = ParkedOrigins::default();
        let mut rows = select.query((broker, queue))?;
        while let Some(row) = rows.next()? {
            let identity = row.get::<_, Option<i64>>("identity")?.map(i64::cast_unsigned);
            let origin = parsed(row, "origin", |text| serde_json::from_str(text))?;
            parked.add(row.get_ref("source")?.as_str()?, row.get("id")?, identity, origin);
        }
        Ok(parked)
    }

    pub fn find(&self, id: &str) -> Result<Option<Job>> {
        self.0.query_row("SELECT * FROM rr_job WHERE id = ?", [id], read_job).optional()
    }

    /// Newest first.
    pub fn jobs(&self, filter: &JobFilter, limit: u32) -> Result<Vec<Job>> {
        let mut select = self.0.prepare(
            "SELECT * FROM rr_job WHERE (?1 = '[]' OR state IN (SELECT value FROM json_each(?1)))
            AND (?2 IS NULL OR plan ->> 'queue' = ?2) AND created_at < ?3 ORDER BY seq DESC LIMIT ?4",
        )?;
        let states = serde_json::json!(filter.states).to_string();
        let before = filter.before.unwrap_or(Timestamp::MAX);
        select.query_map((states, &filter.queue, before, limit), read_job)?.collect()
    }

    pub fn in_state(&self, state: JobState) -> Result<Vec<Job>> {
        self.jobs(&JobFilter { states: vec![state], ..JobFilter::default() }, u32::MAX)
    }

    /// A job that is not running has its counts stored, so that a list of jobs reads no items.
    pub fn counts(&self, job: &Job) -> Result<ItemCounts> {
        let query = format!(
            "SELECT coalesce((SELECT counts FROM rr_job WHERE seq = ?1), ({COUNT_ITEMS})) AS counts"
        );
        let read = |row: &Row| parsed(row, "counts", |text| serde_json::from_str(text));
        self.0.prepare_cached(&query)?.query_row([job.seq], read).map(ItemCounts)
    }

    /// Returns a job's items in queue order, from the position `from` on. An empty `states` matches
    /// every state.
    pub fn items(
        &self,
        job: &Job,
        states: &[ItemState],
        from: i64,
        limit: usize,
    ) -> Result<Vec<Item>> {
        let query = "SELECT * FROM rr_job_item WHERE job = ?1 AND position >= ?2
            AND (?3 = '[]' OR state IN (SELECT value FROM json_each(?3))) ORDER BY position LIMIT ?4";
        let mut select = self.0.prepare(query)?;
        select
            .query_map(
                (job.seq, from, serde_json::json!(states).to_string(), limit as i64),
                read_item,
            )?
            .collect()
    }
}

fn store_counts(connection: &Connection, job: i64) -> Result<()> {
    connection
        .execute(&format!("UPDATE rr_job SET counts = ({COUNT_ITEMS}) WHERE seq = ?1"), [job])
        .map(drop)
}

fn insert_items(connection: &Connection, job: i64, items: &[Item]) -> Result<()> {
    let mut insert = connection.prepare(
        "INSERT OR REPLACE INTO rr_job_item
            (job, position, state, reason, node, id, handle, identity, target, deadline, archived, origin)
         VALUES (?,?,?,?,?,?,?,?,?,?,?,?)",
    )?;
    for item in items {
        insert.execute(params![
            job,
            item.position,
            item.state.to_string(),
            item.reason,
            item.node,
            item.id,
            item.handle,
            item.identity.map(u64::cast_signed),
            item.target,
            item.deadline,
            item.is_archived,
            item.origin,
        ])?;
    }
    Ok(())
}

/// Adjacent items mostly have the same outcome, so each run of them is updated in one statement.
fn update_items(connection: &Connection, job: i64, items: &[Item]) -> Result<()> {
    let mut update = connection.prepare(
        "UPDATE rr_job_item SET state = ?, reason = ?, archived = ?
         WHERE job = ? AND position IN (SELECT value FROM json_each(?))",
    )?;
    let have_same_outcome = |left: &Item, right: &Item| {
        (left.state, &left.reason, left.is_archived)
            == (right.state, &right.reason, right.is_archived)
    };
    for run in items.chunk_by(have_same_outcome) {
        let positions =
            serde_json::Value::from_iter(run.iter().map(|item| item.position)).to_string();
        let Item { state, reason, is_archived, .. } = &run[0];
        update.execute(params![state.to_string(), reason, is_archived, job, positions])?;
    }
    Ok(())
}

/// Deletes jobs beyond the limits. Older previews go before jobs that ran, and jobs that can be
/// resumed go last.
fn forget_old(connection: &Connection, newest: i64) -> Result<()> {
    let excess = "SELECT seq FROM (
            SELECT seq, state, count(*) OVER kept AS jobs, sum(plan ->> 'count') OVER kept AS items FROM rr_job
            WINDOW kept AS (ORDER BY seq <> ?1, state NOT IN ('RUNNING', 'INTERRUPTED', 'FAILED'), state = 'PLANNED' AND seq < ?1 - 10, seq DESC)
        ) WHERE state <> 'RUNNING' AND (jobs > ?2 OR items > ?3)";
    delete_jobs(connection, excess, (newest, MAX_JOBS, MAX_KEPT_ITEMS))
}

fn forget_previews(connection: &Connection, newest: i64, most_items: i64) -> Result<()> {
    let excess = "SELECT seq FROM (
            SELECT seq, sum(plan ->> 'count') OVER (ORDER BY seq DESC) AS items FROM rr_job WHERE state = 'PLANNED'
        ) WHERE seq <> ?1 AND items > ?2";
    delete_jobs(connection, excess, (newest, most_items))
}

pub(super) fn delete_previews_before(connection: &Connection, time: Timestamp) -> Result<()> {
    delete_jobs(
        connection,
        "SELECT seq FROM rr_job WHERE state = 'PLANNED' AND created_at < ?",
        [time],
    )
}

fn delete_jobs(connection: &Connection, query: &str, values: impl Params + Copy) -> Result<()> {
    for table in ["rr_job_item WHERE job", "rr_job WHERE seq"] {
        connection.prepare_cached(&format!("DELETE FROM {table} IN ({query})"))?.execute(values)?;
    }
    Ok(())
}

fn parsed<T, E: std::error::Error + Send + Sync + 'static>(
    row: &Row,
    column: &str,
    parse: impl Fn(&str) -> std::result::Result<T, E>,
) -> Result<T> {
    parse(row.get_ref(column)?.as_str()?)
        .map_err(|error| rusqlite::Error::FromSqlConversionFailure(0, Type::Text, error.into()))
}

fn read_job(row: &Row) -> Result<Job> {
    Ok(Job {
        seq: row.get("seq")?,
        id: row.get("id")?,
        created_at: row.get("created_at")?,
        state: parsed(row, "state", str::parse)?,
        message: row.get("message")?,
        plan: parsed(row, "plan", |text| serde_json::from_str(text))?,
        progress: Progress {
            died_again: row.get("died_again").map(i64::cast_unsigned)?,
            skips_trial: row.get("skips_trial")?,
        },
        archive_bytes: row.get("archive_bytes").map(i64::cast_unsigned)?,
    })
}

fn read_item(row: &Row) -> Result<Item> {
    Ok(Item {
        position: row.get(1)?,
        state: parsed(row, "state", str::parse)?,
        reason: row.get(3)?,
        node: row.get(4)?,
        id: row.get(5)?,
        handle: row.get(6)?,
        identity: row.get::<_, Option<i64>>(7)?.map(i64::cast_unsigned),
        target: row.get(8)?,
        deadline: row.get(9)?,
        is_archived: row.get(10)?,
        origin: row.get(11)?,
    })
}

impl JobStore {
    /// The replay keys ([`Item::mark`]) of the records that have been replayed from a queue.
    pub fn replayed(&self, broker: &str, queue: &str) -> Result<HashSet<u64>> {
        let mut select =
            self.0.prepare("SELECT mark FROM rr_replayed WHERE broker = ? AND queue = ?")?;
        select.query_map((broker, queue), |row| row.get(0).map(i64::cast_unsigned))?.collect()
    }

    pub fn remember_replayed(
        &mut self,
        broker: &str,
        queue: &str,
        marks: HashSet<u64>,
    ) -> Result<()> {
        self.commit(|connection| remember(connection, broker, queue, marks.into_iter()))
    }
}
