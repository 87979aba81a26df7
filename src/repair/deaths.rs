//! Notices when the messages that a replay sends back are dying again.

use std::ops::ControlFlow;
use std::time::Duration;

use foldhash::{HashMap, HashSet};
use tokio::time::Instant;

use super::Outcome;
use crate::brokers::Node;
use crate::brokers::repair::Scope;
use crate::model::Name;
use crate::model::job::Item;
use crate::model::letter::{Letter, QueueState};
use crate::model::survey::Counters;

/// Looking for them means reading the whole queue, so the pause is this many times what that took.
const PAUSE_FACTOR: u32 = 4;

/// What a replay has sent back on one node.
#[derive(Default)]
pub struct Deaths {
    pub replayed: u64,
    pub died: u64,
    identities: HashSet<u64>,
    newest_id: i64,
    /// With each one's counters before its first message, and how many it has had.
    targets: HashMap<Name, (Counters, u64)>,
    source_added: Option<u64>,
    killed_at_last_look: u64,
    next_look: Option<Instant>,
}

impl Deaths {
    pub fn add(&mut self, source: &QueueState, target: &QueueState, batch: &[Item]) {
        self.source_added.get_or_insert(source.counters.added);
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
            target.counters.consumers == 0
                || dealt_with(&target.counters).saturating_sub(dealt_with(&before)) >= sent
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
        let (killed, began) = (now.iter().map(killed_on).sum::<u64>(), Instant::now());
        if killed == self.killed_at_last_look || (!is_urgent && self.next_look > Some(began)) {
            return Ok(());
        }
        self.killed_at_last_look = killed;
        if node.dead_letters.queue(source).await?.map(|queue| queue.counters.added)
            == self.source_added
        {
            // They go to another queue, or nowhere, so there is no telling whose they are.
            self.died = killed.min(self.replayed);
            return Ok(());
        }
        let mut died = 0;
        let mut visit = |letter: Letter| {
            let is_from_target =
                letter.origin.queue.is_some_and(|queue| self.targets.contains_key(&queue));
            died += u64::from(
                is_from_target && letter.identity.is_none_or(|it| self.identities.contains(&it)),
            );
            ControlFlow::Continue(())
        };
        node.dead_letters.scan(source, Scope::QueuedAfter(self.newest_id), &mut visit).await?;
        self.died = died;
        self.next_look =
            Some(Instant::now() + Duration::from_millis(500).max(began.elapsed() * PAUSE_FACTOR));
        Ok(())
    }
}
