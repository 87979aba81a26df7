//! Notices when the messages that a replay sends back are dying again.

use std::ops::ControlFlow;
use std::time::Duration;

use foldhash::{HashMap, HashSet};
use tokio::time::Instant;

use super::Outcome;
use crate::brokers::Node;
use crate::brokers::repair::Scope;
use crate::clock;
use crate::model::repair::Item;
use crate::model::repair::{MessageSummary, QueueState};
use crate::model::survey::Counters;
use crate::model::{Micros, Name};

/// Looking for them means reading the whole queue, so the pause is this many times what that took.
const PAUSE_FACTOR: u32 = 4;
/// What a consumer is given to fail, where no counter says when it is through.
const HANDLING_TIME: Micros = Micros::millis(750);

/// What a replay has sent back on one node.
#[derive(Default)]
pub struct Deaths {
    pub replayed: u64,
    pub died: u64,
    identities: HashSet<u64>,
    newest_id: i64,
    /// With each one's counters before its first message, and how many it has had.
    targets: HashMap<Name, (Counters, u64)>,
    /// When the replay began, and its source's counters then.
    start: Option<(Micros, Counters)>,
    killed_at_last_look: u64,
    next_look: Option<Instant>,
}

impl Deaths {
    pub fn add(&mut self, source: &QueueState, target: &QueueState, batch: &[Item]) {
        self.start.get_or_insert((clock::now(), source.counters));
        self.targets.entry(target.name.clone()).or_insert((target.counters, 0)).1 +=
            batch.len() as u64;
        self.replayed += batch.len() as u64;
        self.identities.extend(batch.iter().filter_map(|item| item.identity));
        self.newest_id = batch.iter().fold(self.newest_id, |newest, item| newest.max(item.id));
    }

    pub fn targets(&self) -> Vec<Name> {
        self.targets.keys().cloned().collect()
    }

    /// Whether each target that has a consumer has dealt with as many messages as it was sent.
    pub fn is_settled(&self, now: &[QueueState]) -> bool {
        let dealt_with =
            |counters: &Counters| counters.acknowledged.saturating_add(counters.dead_lettered);
        now.iter().all(|target| {
            let (before, sent) = self.targets.get(&target.name).copied().unwrap_or_default();
            let had_time = self.start.is_some_and(|(at, _)| clock::now() - at > HANDLING_TIME);
            let is_unattended = target.counters.consumers == 0;
            if target.is_log {
                // A log may have readers that it does not list, and their commits come late.
                is_unattended && had_time
            } else if target.lacks_totals {
                is_unattended || (target.counters.waiting() == 0 && had_time)
            } else {
                is_unattended
                    || dealt_with(&target.counters).saturating_sub(dealt_with(&before)) >= sent
            }
        })
    }

    /// Counts again, if the targets have given up on more messages. Those may be other people's.
    pub async fn count(
        &mut self,
        node: &Node,
        source: &str,
        now: &[QueueState],
        is_urgent: bool,
    ) -> Outcome {
        let killed_on = |target: &QueueState| {
            let before =
                self.targets.get(&target.name).map_or(u64::MAX, |(before, _)| before.dead_lettered);
            target.counters.dead_lettered.saturating_sub(before)
        };
        let (began, Some((since, at_start))) = (Instant::now(), self.start) else { return Ok(()) };
        let lacks_totals = now.iter().any(|target| target.lacks_totals);
        let source_now = async || {
            Outcome::Ok(node.dead_letters.queue(source).await?.map(|queue| queue.counters))
        };
        let killed = if now.iter().any(|target| target.is_log) {
            source_now().await?.map_or(0, |counters| counters.added.saturating_sub(at_start.added))
        } else if lacks_totals {
            // All that shows is that the source has shrunk by less than was taken from it.
            let waiting = source_now().await?.map_or(0, |counters| counters.waiting());
            (waiting + self.replayed).saturating_sub(at_start.waiting())
        } else {
            now.iter().map(killed_on).sum()
        };
        if killed == self.killed_at_last_look || (!is_urgent && self.next_look > Some(began)) {
            return Ok(());
        }
        self.killed_at_last_look = killed;
        if !lacks_totals && source_now().await?.is_some_and(|it| it.added == at_start.added) {
            // They go to another queue, or nowhere, so there is no telling whose they are.
            self.died = killed.min(self.replayed);
            return Ok(());
        }
        let mut died = 0;
        let mut visit = |letter: MessageSummary| {
            let is_from_target =
                letter.origin.queue.is_some_and(|queue| self.targets.contains_key(&queue));
            died += u64::from(
                is_from_target && letter.identity.is_none_or(|it| self.identities.contains(&it)),
            );
            ControlFlow::Continue(())
        };
        node.dead_letters
            .scan(source, Scope::Replayed { since, newest_id: self.newest_id }, &mut visit)
            .await?;
        self.died = died;
        self.next_look =
            Some(Instant::now() + Duration::from_millis(500).max(began.elapsed() * PAUSE_FACTOR));
        Ok(())
    }
}
