//! Runs adapters that still have one trait for all repairs.
#![allow(dead_code)]

use std::ops::ControlFlow;
use std::sync::Arc;

use async_trait::async_trait;
use foldhash::HashMap;

use super::Fault;
use super::repair::*;
use crate::model::message::Message;
use crate::model::repair::*;
use crate::model::{Micros, Name, Observation, Survey};

#[derive(Clone, Copy, Debug)]
pub enum Scope<'a> {
    All,
    Filter(&'a str),
    /// Dead letters that may come from a replay which began at `since`, and whose newest message had
    /// the id `newest_id`.
    Replayed {
        since: Micros,
        newest_id: i64,
    },
}

impl<'a> Scope<'a> {
    pub fn filter(self) -> Option<&'a str> {
        if let Self::Filter(filter) = self { Some(filter) } else { None }
    }
}

/// What became of a batch.
#[derive(Clone, Debug)]
pub enum Acted {
    /// The broker says only how many it acted on.
    Count(u64),
    /// By id. A message that is not named had left the queue.
    Each(HashMap<i64, Fate>),
}

#[derive(Clone, Debug)]
pub enum Fate {
    Done,
    /// It is where it was, for this reason.
    Left(Name),
    /// Its copy was sent and not confirmed.
    Unconfirmed,
    /// The call ended before its turn.
    Untried,
}

#[async_trait]
pub trait DeadLetters: Send + Sync {
    /// Reads the settings of up to `most` addresses that are new or due, so that later surveys tell
    /// their dead-letter and expiry queues. Returns whether none is left.
    async fn learn(&self, survey: &Survey, most: usize) -> Result<bool, Fault>;

    /// Whether new dead letters should be looked for by reading a queue again and again.
    async fn may_watch(&self, _address: &str) -> bool {
        false
    }

    /// What people's reads have shown of requests that died, since the last call.
    fn take_noticed(&self) -> Vec<Observation> {
        Vec::new()
    }

    async fn queue(&self, name: &str) -> Result<Option<QueueState>, Fault>;

    /// Goes through a queue's waiting messages in order, leaving them in it.
    async fn scan(
        &self,
        queue: &str,
        scope: Scope<'_>,
        visit: Visitor<'_, MessageSummary>,
    ) -> Result<(), Fault>;

    /// `passed_over` messages are not acted on but may lie ahead of some that are. A job that could
    /// harm the broker is refused.
    async fn limits(
        &self,
        queue: &QueueState,
        action: Action,
        passed_over: u64,
    ) -> Result<Limits, Fault>;

    /// What an id shares with those of its twins: messages that differ only by their places, and
    /// whose ids therefore shift as earlier ones leave.
    fn duplicate_key(&self, id: i64) -> i64 {
        id
    }

    /// How many of these, from the first, one call can take. They have one target.
    fn batch_length(&self, items: &[Item]) -> usize;

    /// Goes through those of a batch that are there, with their whole bodies.
    async fn read_whole(
        &self,
        queue: &str,
        batch: &[Item],
        visit: Visitor<'_, (i64, Message)>,
    ) -> Result<(), Fault>;

    /// A message leaves the queue only once its target, if it has one, holds it.
    async fn act(&self, queue: &QueueState, action: Action, batch: &[Item])
    -> Result<Acted, Fault>;
}

pub struct Bridge(pub Arc<dyn DeadLetters>);

#[async_trait]
impl DlqDiscovery for Bridge {
    async fn learn(&self, survey: &Survey, most: usize) -> Result<bool, Fault> {
        self.0.learn(survey, most).await
    }
    async fn may_watch(&self, address: &str) -> bool {
        self.0.may_watch(address).await
    }
    fn take_noticed(&self) -> Vec<Observation> {
        self.0.take_noticed()
    }
}

#[async_trait]
impl QueueReader for Bridge {
    async fn queue(&self, name: &str) -> Result<Option<QueueState>, Fault> {
        self.0.queue(name).await
    }
    async fn scan(
        &self,
        queue: &str,
        filter: Option<&str>,
        visit: Visitor<'_, MessageSummary>,
    ) -> Result<ScanEnd, Fault> {
        self.0
            .scan(queue, filter.map_or(Scope::All, Scope::Filter), visit)
            .await
            .map(|()| ScanEnd::Complete)
    }
    fn duplicate_key(&self, id: i64) -> i64 {
        self.0.duplicate_key(id)
    }
}

#[async_trait]
impl QueueMutator for Bridge {
    async fn limits(
        &self,
        queue: &QueueState,
        action: Action,
        passed_over: u64,
    ) -> Result<Limits, Fault> {
        self.0.limits(queue, action, passed_over).await
    }
    async fn check_target(&self, transfer: &Transfer<'_>) -> Result<TargetCheck, Fault> {
        Ok(TargetCheck {
            has_consumers: transfer.target.counters.consumers > 0,
            ..TargetCheck::default()
        })
    }
    async fn apply(&self, batch: &Batch<'_>, journal: &mut dyn Journal) -> Result<(), Fault> {
        let mut rest = batch.items;
        while let [first, ..] = rest {
            let same = rest.iter().take_while(|item| item.target == first.target).count();
            let part;
            (part, rest) = rest.split_at(self.0.batch_length(&rest[..same]));
            let (mut ids, mut written) = (Vec::new(), Ok(()));
            let mut visit = |(id, message): (i64, Message)| {
                ids.push(id);
                written = journal.archive(id, &message);
                if written.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
            };
            self.0.read_whole(&batch.source.name, part, &mut visit).await?;
            written?;
            journal.begin(&ids).await?;
            let acted = self.0.act(batch.source, batch.action, part).await?;
            for item in part {
                let outcome = match &acted {
                    Acted::Count(_) if ids.contains(&item.id) => ItemOutcome::Done,
                    Acted::Count(_) => ItemOutcome::Gone,
                    Acted::Each(fates) => match fates.get(&item.id) {
                        Some(Fate::Done) => ItemOutcome::Done,
                        Some(Fate::Left(reason)) => ItemOutcome::Skipped(reason.clone()),
                        Some(_) => continue,
                        None => ItemOutcome::Gone,
                    },
                };
                journal.record(item.id, outcome);
            }
        }
        Ok(())
    }
    fn monitor(&self, _: &QueueState) -> Box<dyn ReplayMonitor> {
        Box::new(Bridge(self.0.clone()))
    }
}

#[async_trait]
impl ReplayMonitor for Bridge {
    async fn expect(&mut self, _: &[Item]) -> Result<(), Fault> {
        Ok(())
    }
    async fn consumption(&mut self, _: &str, _: u64) -> Result<Consumption, Fault> {
        Ok(Consumption::Unknown("this adapter cannot tell".to_owned()))
    }
    async fn count_deaths(&mut self) -> Result<Vec<(Name, u64)>, Fault> {
        Ok(Vec::new())
    }
}
