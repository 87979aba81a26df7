//! Finds the records of a batch in their topic.

use std::collections::BTreeMap;
use std::ops::Range;

use super::candidate::Candidate;
use crate::brokers::repair::Journal;
use crate::model::conventions::dead_letters::Declared;
use crate::model::repair::{Item, ItemOutcome};
use crate::protocols::kafka_record::{Record, place};

/// The most records that are begun at once, and so the most that a crash leaves in doubt.
pub const PART_RECORDS: usize = 500;

/// The items of a batch whose records have not been read yet.
pub struct Unread<'a>(BTreeMap<i64, &'a Item>);

impl<'a> Unread<'a> {
    pub fn of(items: &'a [Item]) -> Self {
        Self(items.iter().map(|item| (item.id, item)).collect())
    }

    /// For each partition, the offsets from its first item through its last.
    pub fn spans(&self) -> BTreeMap<i32, Range<i64>> {
        let mut spans = BTreeMap::new();
        for (partition, offset) in self.0.keys().map(|id| place(*id)) {
            spans.entry(partition).or_insert(offset..offset).end = offset + 1;
        }
        spans
    }

    /// If `record` is one of the unread items, removes that item and returns it.
    pub fn take(
        &mut self,
        declared: &[Declared],
        record: &Record,
    ) -> Option<(&'a Item, Candidate)> {
        let item = *self.0.get(&record.id())?;
        let candidate =
            Some(Candidate::of(declared, record)).filter(|candidate| candidate.is(item))?;
        self.0.remove(&item.id);
        Some((item, candidate))
    }

    /// Records the items that were not found as gone. Call this once all of the spans have been
    /// read.
    pub fn record_as_gone(self, journal: &mut dyn Journal) {
        for id in self.0.into_keys() {
            journal.record(id, ItemOutcome::Gone);
        }
    }
}
