//! Remembers which records of a log have been replayed, since they stay in it.

use foldhash::HashSet;

use super::jobs::update_items;
use super::{Job, JobStore, Result};
use crate::model::job::{Item, ItemState, REPLAYED};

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
            let mut insert =
                connection.prepare("INSERT OR IGNORE INTO rr_replayed VALUES (NULL, ?, ?, ?)")?;
            for item in items.iter().filter(|item| item.state == ItemState::Done) {
                insert.execute((&job.plan.broker, &job.plan.queue, item.mark().cast_signed()))?;
            }
            connection.execute(
                "DELETE FROM rr_replayed WHERE seq <= (SELECT max(seq) FROM rr_replayed) - ?",
                [MAX_REMEMBERED],
            )?;
            update_items(connection, job.seq, items)
        })
    }
}
