//! Reconciles a run with what earlier runs of the same job did, or may have done.

use foldhash::HashMap;

use super::Run;
use crate::model::repair::{Action, CAME_BACK, ItemState, MessageSummary, UNCONFIRMED};

/// The finished items of one node, by duplicate key and identity.
#[derive(Debug, Default)]
pub struct Finished(HashMap<(i64, Option<u64>), Duplicates>);

#[derive(Debug, Default)]
struct Duplicates {
    /// How many such messages the job expects to be in the queue still.
    staying: usize,
    done: Vec<usize>,
}

impl Finished {
    pub fn is_empty(&self) -> bool {
        self.0.values().all(|duplicates| duplicates.done.is_empty())
    }
}

impl Run {
    pub(super) fn take_up_unanswered(&mut self) {
        let all: Vec<usize> = (0..self.items.len()).collect();
        self.note_unanswered(&all);
    }

    /// Handles an item whose try got no outcome, by marking it for a retry. A record that is copied
    /// stays in its log, so nothing can show whether the copy was made. Such an item is in doubt,
    /// and is not sent again.
    pub(super) fn take_up(&mut self, position: usize) {
        if self.action.copies_from(&self.source) {
            self.change(position).settle(ItemState::InDoubt, Some(UNCONFIRMED));
        } else {
            self.retried.insert(position);
        }
    }

    /// The items that should have left a node's queue. A broker that crashed may have brought some
    /// back.
    pub fn finished_on(&self, node: &str, duplicate_key: impl Fn(i64) -> i64) -> Finished {
        let mut finished = Finished::default();
        let leaves_source =
            self.action != Action::Restore && !self.action.copies_from(&self.source);
        if self.holding_queue.is_some() || !leaves_source {
            return finished;
        }
        for (position, item) in self.items.iter().enumerate().filter(|(_, it)| *it.node == *node) {
            let duplicates = finished.0.entry((duplicate_key(item.id), item.identity)).or_default();
            match item.state {
                ItemState::Done => duplicates.done.push(position),
                _ => duplicates.staying += 1,
            }
        }
        finished
    }

    /// Records a message that a scan has found, whose id has the duplicate key `key`.
    pub fn note_present(&mut self, finished: &mut Finished, key: i64, summary: &MessageSummary) {
        let Some(duplicates) = finished.0.get_mut(&(key, summary.identity)) else { return };
        if duplicates.staying > 0 {
            duplicates.staying -= 1;
        } else if let Some(position) = duplicates.done.pop() {
            // Without atomic moves or a log, an id is derived from the message's content, so this
            // may be a duplicate that was never selected.
            if self.source.semantics.moves_atomically || self.source.semantics.retains_consumed {
                self.change(position).settle(ItemState::Pending, None);
            } else {
                self.change(position).settle(ItemState::InDoubt, Some(CAME_BACK));
            }
        }
    }
}
