//! Remembers which records of a log have been replayed, since they stay in it.

use foldhash::HashSet;
use rusqlite::Connection;

use super::jobs::update_items;
use super::{Job, JobStore, Result};
use crate::model::repair::{Item, ItemState, REPLAYED};

/// The oldest beyond this many are forgotten.
const MAX_REMEMBERED: i64 = 1_000_000;

impl JobStore {
    /// The marks of a queue's replayed records.
    pub fn replayed(&self, broker: &str, queue: &str) -> Result<HashSet<u64>> {
        let mut select =
            self.0.prepare("SELECT mark FROM rr_replayed WHERE broker = ? AND queue = ?")?;
        select.query_map((broker, queue), |row| row.get(0).map(i64::cast_unsigned))?.collect()
    }

    pub fn skip_replayed(&self, job: &Job, mut items: Vec<Item>) -> Result<Vec<Item>> {
        let mut select = self
            .0
            .prepare("SELECT 1 FROM rr_replayed WHERE broker = ? AND queue = ? AND mark = ?")?;
        for item in &mut items {
            if select.exists((&job.plan.broker, &job.plan.queue, item.mark().cast_signed()))? {
                item.skip(REPLAYED);
            }
        }
        Ok(items)
    }

    /// Writes what has become of some items, and in the same transaction remembers those that are done.
    pub fn update_replayed(&mut self, job: &Job, items: &[Item]) -> Result<()> {
        self.commit(|connection| {
            let done = items.iter().filter(|item| item.state == ItemState::Done);
            remember(connection, &job.plan.broker, &job.plan.queue, done.map(Item::mark))?;
            update_items(connection, job.seq, items)
        })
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

fn remember(
    connection: &Connection,
    broker: &str,
    queue: &str,
    marks: impl Iterator<Item = u64>,
) -> Result<()> {
    let mut insert =
        connection.prepare("INSERT OR IGNORE INTO rr_replayed VALUES (NULL, ?, ?, ?)")?;
    for mark in marks {
        insert.execute((broker, queue, mark.cast_signed()))?;
    }
    let forget = "DELETE FROM rr_replayed WHERE seq <= (SELECT max(seq) FROM rr_replayed) - ?";
    connection.execute(forget, [MAX_REMEMBERED]).map(drop)
}
