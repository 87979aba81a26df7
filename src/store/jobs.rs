//! Jobs and their frozen selections. Every commit is on disk when it returns.

use rusqlite::types::Type;
use rusqlite::{Connection, OptionalExtension, Row, TransactionBehavior, params};

use super::{AuditEntry, Database, Result};
use crate::model::Micros;
use crate::model::repair::{Item, ItemState, JobState, Plan};

/// Past either of these the oldest jobs that are not under way are forgotten.
const MAX_JOBS: i64 = 1_000;
const MAX_KEPT_ITEMS: i64 = 500_000;

#[derive(Clone, Debug)]
pub struct Job {
    pub seq: i64,
    pub id: String,
    pub created_at: Micros,
    pub state: JobState,
    pub message: Option<String>,
    pub plan: Plan,
    pub departures: u64,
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

    pub fn add(&mut self, job: &Job, items: &[Item], entry: &AuditEntry) -> Result<()> {
        self.commit(|connection| {
            connection.execute(
                "INSERT INTO rr_job (id, created_at, state, plan, departures) VALUES (?, ?, ?, ?, ?)",
                (&job.id, job.created_at, job.state.to_string(), serde_json::json!(job.plan).to_string(), job.departures.cast_signed()),
            )?;
            let seq = connection.last_insert_rowid();
            insert_items(connection, seq, items)?;
            forget_old(connection, seq)?;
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
                "UPDATE rr_job SET state = ?, message = ?, plan = ? WHERE seq = ? RETURNING 1",
                values,
                |_| Ok(()),
            )?;
            entry.insert(connection)
        })
    }

    /// Writes what has become of some items, together with the archive's length.
    pub fn update(&mut self, job: &Job, items: &[Item]) -> Result<()> {
        self.commit(|connection| {
            connection.execute(
                "UPDATE rr_job SET archive_bytes = ? WHERE seq = ?",
                (job.archive_bytes.cast_signed(), job.seq),
            )?;
            update_items(connection, job.seq, items)
        })
    }

    pub fn find(&self, id: &str) -> Result<Option<Job>> {
        self.0.query_row("SELECT * FROM rr_job WHERE id = ?", [id], read_job).optional()
    }

    /// Newest first.
    pub fn jobs(&self, state: Option<JobState>, limit: u32) -> Result<Vec<Job>> {
        let mut select = self.0.prepare(
            "SELECT * FROM rr_job WHERE state = coalesce(?, state) ORDER BY seq DESC LIMIT ?",
        )?;
        select.query_map((state.map(|state| state.to_string()), limit), read_job)?.collect()
    }

    pub fn counts(&self, job: &Job) -> Result<ItemCounts> {
        let mut select = self.0.prepare(
            "SELECT state, reason, count(*) FROM rr_job_item WHERE job = ? GROUP BY state, reason",
        )?;
        let counts = select.query_map([job.seq], |row| {
            Ok((parsed(row, "state", str::parse)?, row.get(1)?, row.get::<_, u32>(2)?.into()))
        })?;
        counts.collect::<Result<_>>().map(ItemCounts)
    }

    /// In queue order, from the position `from` on. With no states given, all of them.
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

fn insert_items(connection: &Connection, job: i64, items: &[Item]) -> Result<()> {
    let mut insert =
        connection.prepare("INSERT INTO rr_job_item VALUES (?,?,?,?,?,?,?,?,?,?,?)")?;
    for Item {
        position,
        node,
        id,
        handle,
        identity,
        target,
        deadline,
        is_archived,
        state,
        reason,
    } in items
    {
        let (state, identity) = (state.to_string(), identity.map(u64::cast_signed));
        insert.execute(params![
            job,
            position,
            state,
            reason,
            node,
            id,
            handle,
            identity,
            target,
            deadline,
            is_archived
        ])?;
    }
    Ok(())
}

/// Neighbours mostly share their fate, so each run of them takes one statement.
pub(super) fn update_items(connection: &Connection, job: i64, items: &[Item]) -> Result<()> {
    let mut update = connection.prepare(
        "UPDATE rr_job_item SET state = ?, reason = ?, archived = ?
         WHERE job = ? AND position IN (SELECT value FROM json_each(?))",
    )?;
    let share_a_fate = |left: &Item, right: &Item| {
        (left.state, &left.reason, left.is_archived)
            == (right.state, &right.reason, right.is_archived)
    };
    for run in items.chunk_by(share_a_fate) {
        let positions =
            serde_json::Value::from_iter(run.iter().map(|item| item.position)).to_string();
        let Item { state, reason, is_archived, .. } = &run[0];
        update.execute(params![state.to_string(), reason, is_archived, job, positions])?;
    }
    Ok(())
}

/// Previews go before jobs that ran, and one that can be resumed goes last.
fn forget_old(connection: &Connection, newest: i64) -> Result<()> {
    let excess = "SELECT seq FROM (
            SELECT seq, state, count(*) OVER kept AS jobs, sum(plan ->> 'count') OVER kept AS items FROM rr_job
            WINDOW kept AS (ORDER BY seq <> ?1, state NOT IN ('RUNNING', 'INTERRUPTED', 'FAILED'), state = 'PLANNED' AND seq < ?1 - 10, seq DESC)
        ) WHERE state <> 'RUNNING' AND (jobs > ?2 OR items > ?3)";
    for table in ["rr_job_item WHERE job", "rr_job WHERE seq"] {
        connection.execute(
            &format!("DELETE FROM {table} IN ({excess})"),
            (newest, MAX_JOBS, MAX_KEPT_ITEMS),
        )?;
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
        departures: row.get("departures").map(i64::cast_unsigned)?,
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
    })
}
