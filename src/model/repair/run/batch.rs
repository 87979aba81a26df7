//! Updates the items of a batch from the adapter's reports.

use super::Run;
use crate::model::Timestamp;
use crate::model::repair::{ANSWER_LOST, GONE, ItemOutcome, ItemState, Replays, SENT_AGAIN, STALE};

impl Run {
    /// Skips the requests whose deadline has passed since the preview.
    pub fn skip_stale(&mut self, positions: &[usize], now: Timestamp) {
        for position in positions {
            if self.items[*position].deadline.is_some_and(|deadline| deadline < now) {
                self.record(*position, ItemOutcome::Skipped(STALE.into()));
            }
        }
    }

    /// Skips the records that another job has copied since the preview.
    pub fn skip_replayed(&mut self, replays: &Replays) {
        for position in 0..self.items.len() {
            let item = &self.items[position];
            if let Some(reason) = replays.obstacle(item.mark()).filter(|_| item.is_open()) {
                self.record(position, ItemOutcome::Skipped(reason.into()));
            }
        }
    }

    pub fn set_archived(&mut self, position: usize, is_archived: bool) {
        self.change(position).is_archived = is_archived;
    }

    /// Marks an item as acting, just before the broker is asked to act on it.
    pub fn begin(&mut self, position: usize) {
        self.change(position).settle(ItemState::Acting, None);
    }

    /// Reverts a `begin` that could not be saved, in which case the broker was never asked.
    pub fn undo_begin(&mut self, position: usize) {
        if !self.retried.contains(&position) {
            self.change(position).state = ItemState::Pending;
        }
    }

    pub fn record(&mut self, position: usize, outcome: ItemOutcome) {
        let is_retried = self.retried.contains(&position);
        let target = self.items[position].target.clone();
        // Only with an atomic move does a message that is still in the source show that an earlier
        // try did nothing.
        let may_have_been_sent =
            is_retried && target.is_some() && !self.source.semantics.moves_atomically;
        if let (ItemOutcome::Done, Some(target)) = (&outcome, &target) {
            self.breaker.note_sent(target);
        }
        let (state, reason) = match outcome {
            ItemOutcome::Done if may_have_been_sent => {
                (ItemState::InDoubt, Some(SENT_AGAIN.into()))
            }
            ItemOutcome::Done => (ItemState::Done, None),
            ItemOutcome::Gone if is_retried => (ItemState::InDoubt, Some(ANSWER_LOST.into())),
            ItemOutcome::Gone => (ItemState::Skipped, Some(GONE.into())),
            // The skip may have been decided without reading the queue.
            ItemOutcome::Skipped(reason) if is_retried => {
                let reason = format!("an earlier try may have acted on it, and now {reason}");
                (ItemState::InDoubt, Some(reason.into()))
            }
            ItemOutcome::Skipped(reason) => (ItemState::Skipped, Some(reason)),
            ItemOutcome::InDoubt(reason) => (ItemState::InDoubt, Some(reason)),
            ItemOutcome::Deferred(reason) => {
                self.deferral = Some(reason);
                (if is_retried { ItemState::Acting } else { ItemState::Pending }, None)
            }
        };
        if self.items[position].state != state {
            let item = self.change(position);
            item.state = state;
            item.reason = reason;
        }
    }

    /// Notes which of these items were begun and got no outcome, so that a retry allows for the
    /// earlier try.
    pub fn note_unanswered(&mut self, positions: &[usize]) {
        for position in positions {
            if self.items[*position].state == ItemState::Acting {
                self.take_up(*position);
            }
        }
    }
}
