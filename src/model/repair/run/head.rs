//! A run that takes messages from the head of a queue that cannot be scanned.
//!
//! The preview has only counted, so a pending item stands for no message until one is taken.

use std::collections::BTreeMap;

use super::{Run, Step};
use crate::model::repair::trial::TRIAL_SIZE;
use crate::model::repair::{
    Criteria, Item, ItemOutcome, ItemState, MessageSummary, TAKEN_UNCONFIRMED,
};
use crate::model::{Name, Timestamp};

/// The most messages that are held unacknowledged at once. A crash returns them to the queue, each
/// with its delivery count raised.
const MAX_UNACKNOWLEDGED: usize = 100;
const PAST_TRIAL: &str = "its queue had a full trial already, and had not yet passed it";

impl Run {
    fn pending(&self) -> impl Iterator<Item = usize> {
        let positions = self.pass.cursor..self.items.len();
        positions.filter(|position| self.items[*position].state == ItemState::Pending)
    }

    /// Any of these queues may be the next message's target, so batches stay as small as a trial
    /// until each has passed its own.
    pub fn note_origins(&mut self, origins: Vec<Name>) {
        self.origins = origins;
    }

    /// The next batch to take. It is never larger than the number of pending items, as a message
    /// that has been taken must not be returned to the queue.
    pub(super) fn next_take(&mut self) -> Option<Step> {
        let first = self.pending().next();
        self.pass.cursor = first.unwrap_or(self.items.len());
        let on_trial = self.breaker.sent_on_trial();
        let most = if on_trial == 0 && self.breaker.have_all_passed(&self.origins) {
            MAX_UNACKNOWLEDGED
        } else {
            TRIAL_SIZE.saturating_sub(on_trial) as usize
        };
        let count = self.pending().take(most.min(self.batch_size())).count();
        (count > 0).then_some(Step::Take(count))
    }

    /// Assigns an item to each message that was taken. Returns each item's position, with a reason
    /// if its message must not be sent. A message that an earlier run had taken gets the same item.
    pub fn assign(
        &mut self,
        taken: &[&MessageSummary],
        criteria: &Criteria,
        duplicate_key: impl Fn(i64) -> i64,
        now: Timestamp,
    ) -> Vec<(usize, Option<Name>)> {
        let mut unanswered: Vec<usize> = self.retried.iter().copied().collect();
        unanswered.retain(|position| self.items[*position].is_open());
        unanswered.sort_unstable();
        let fresh: Vec<usize> = self.pending().take(taken.len()).collect();
        let mut fresh = fresh.into_iter();
        let mut assigned = Vec::new();

        let mut allowances = BTreeMap::<Name, u64>::new();
        for summary in taken {
            let is_same = |item: &Item| {
                item.identity == summary.identity
                    && duplicate_key(item.id) == duplicate_key(summary.id)
            };
            let earlier = unanswered.iter().position(|position| is_same(&self.items[*position]));
            let position = earlier.map(|index| unanswered.remove(index)).or_else(|| fresh.next());
            let position = position.expect("no more messages are taken than are pending");
            let action = self.action;
            let item = self.change(position);
            criteria.fill(item, action, summary, now);
            item.state = ItemState::Acting;
            let mut reason = item.reason.take();
            if let (Some(target), None) = (item.target.clone(), &reason) {
                let allowed = self.breaker.allowance(&target);
                match allowances.entry(target).or_insert(allowed) {
                    0 => reason = Some(PAST_TRIAL.into()),
                    left => *left -= 1,
                }
            }
            assigned.push((position, reason));
        }
        assigned
    }

    /// Records that a message went to the holding queue, and not where the job would have sent it.
    pub fn record_held(&mut self, position: usize, reason: &str) {
        let holding_queue = self.holding_queue.as_deref().unwrap_or_default();
        let reason = format!("{reason}; it is now in {holding_queue}");
        self.record(position, ItemOutcome::Skipped(reason.into()));
    }

    /// The queue is known to be empty, so something else has taken the rest.
    pub fn note_queue_empty(&mut self) {
        for position in 0..self.items.len() {
            if self.items[position].is_open() {
                self.record(position, ItemOutcome::Gone);
            }
        }
    }

    /// Marks the unanswered items as in doubt. Finding out whether their messages are at the head
    /// would mean taking a message that may not belong to the job.
    pub(super) fn give_up_unanswered(&mut self) {
        for position in std::mem::take(&mut self.retried) {
            if self.items[position].is_open() {
                self.change(position).settle(ItemState::InDoubt, Some(TAKEN_UNCONFIRMED));
            }
        }
    }
}
