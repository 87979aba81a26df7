//! Reads topics for jobs, and carries jobs out: a replay or a move copies records, and a purge cuts a log's start off.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::sync::Arc;

use async_trait::async_trait;
use foldhash::HashMap;

use crate::brokers::Fault;
use crate::brokers::bridge::{Acted, DeadLetters, Fate, Scope};
use crate::brokers::filter::Filter;
use crate::brokers::kafka::messages::{self, Messages};
use crate::brokers::kafka::record::{Record, place};
use crate::brokers::kafka::scout::Scout;
use crate::brokers::kafka::topology::Surveyor;
use crate::brokers::kafka::walk::{Extent, Walk, total};
use crate::brokers::kafka::{contents, faults, publisher};
use crate::brokers::repair::{Limits, Visitor};
use crate::model::message::Message;
use crate::model::repair::{Action, Item};
use crate::model::repair::{MessageSummary, QueueState};
use crate::model::survey::Counters;
use crate::model::{Name, Survey};

/// A crash leaves at most this many in doubt.
const BATCH: usize = 500;
/// Copies are sent whenever they come to this many bytes.
const CHUNK_BYTES: usize = 4 << 20;

pub struct KafkaDlq {
    pub messages: Messages,
    pub topology: Arc<Surveyor>,
    pub scout: Arc<Scout>,
}

/// The records of a batch. A topic that was made again has others under the same ids.
struct Wanted(BTreeMap<i64, Option<u64>>);

impl Wanted {
    fn of(batch: &[Item]) -> Self {
        Self(batch.iter().map(|item| (item.id, item.identity)).collect())
    }

    fn includes(&self, record: &Record) -> bool {
        self.0
            .get(&record.id())
            .is_some_and(|identity| *identity == Some(contents::identity(record)))
    }

    async fn walk(&self, messages: &Messages, topic: &str) -> Result<Walk, Fault> {
        let mut ids = self.0.keys().copied();
        let first = ids.next().unwrap_or_default();
        messages.walk(topic, first, ids.next_back().unwrap_or(first)).await
    }
}

impl KafkaDlq {
    /// What has become of each record goes into `fates`, whatever the outcome.
    async fn copy(
        &self,
        source: &str,
        action: Action,
        target: &Name,
        wanted: &Wanted,
        fates: &mut HashMap<i64, Fate>,
    ) -> Result<(), Fault> {
        let connection = &self.messages.connection;
        let (link, mut walk) =
            (connection.link().await?, wanted.walk(&self.messages, source).await?);
        while !walk.is_over() {
            let (mut ids, mut copies, mut bytes) = (Vec::new(), Vec::new(), 0);
            let read = walk.each(|record| {
                match wanted.includes(record).then(|| contents::for_replay(record)) {
                    Some(Ok(mut copy)) => {
                        // Another topic has partitions of its own.
                        copy.partition.take_if(|_| action == Action::Move);
                        bytes += copy.size();
                        ids.push(record.id());
                        copies.push(copy);
                    }
                    Some(Err(why)) => drop(fates.insert(record.id(), Fate::Left(why.into()))),
                    None => {}
                }
                if bytes < CHUNK_BYTES { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
            });
            read.await?;
            let mut stopper = None;
            for (id, outcome) in
                ids.into_iter().zip(publisher::publish(connection, &link, target, copies).await?)
            {
                match outcome.map_err(|code| (code, messages::refusal(code))) {
                    Ok(()) => drop(fates.insert(id, Fate::Done)),
                    Err((_, Some(why))) => drop(fates.insert(id, Fate::Left(why.into()))),
                    Err((code, None)) => {
                        fates.extend(
                            (!publisher::is_refusal(code)).then_some((id, Fate::Unconfirmed)),
                        );
                        stopper = Some(code);
                    }
                }
            }
            stopper.map_or(Ok(()), |code| Err(faults::of_topic(target, "Write", code)))?;
        }
        Ok(())
    }

    /// Kafka deletes all that lies before an offset, so that must be nothing but the batch.
    async fn purge(&self, topic: &Name, wanted: &Wanted) -> Result<Acted, Fault> {
        let ends: BTreeMap<i32, i64> = wanted
            .0
            .keys()
            .map(|id| place(*id))
            .map(|(partition, last)| (partition, last + 1))
            .collect();
        let link = self.messages.connection.link().await?;
        let extent = Extent::existing(&link, topic)
            .await?
            .within(|partition| 0..ends.get(&partition).copied().unwrap_or(0));
        let cuts = (0..).zip(&extent.offsets).filter(|(_, offsets)| !offsets.is_empty());
        let cuts: Vec<_> =
            cuts.map(|(partition, offsets)| ((topic.clone(), partition), offsets.end)).collect();
        let (mut fates, mut stranger) = (HashMap::default(), None);
        let mut walk = Walk::new(&self.messages.connection, &link, extent)?;
        let read = walk.each(|record| {
            if !wanted.includes(record) {
                stranger = Some(record.id());
                return ControlFlow::Break(());
            }
            fates.insert(record.id(), Fate::Done);
            ControlFlow::Continue(())
        });
        read.await?;
        if let Some(id) = stranger {
            return Err(Fault::setup(format!(
                "record {id} of {topic} is not in the job, and would go with those that are; plan a new purge"
            )));
        }
        if !cuts.is_empty() {
            let deleted = link.client.ask(move |client| {
                client.delete_before(&cuts)?.into_values().try_for_each(|low| low.map(drop))
            });
            deleted.await.map_err(|code| faults::of_topic(topic, "Delete", code))?;
        }
        Ok(Acted::Each(fates))
    }
}

fn impossible(action: Action) -> Fault {
    Fault::input(format!("Kafka cannot {action} single records; leave them, or purge the topic"))
}

#[async_trait]
impl DeadLetters for KafkaDlq {
    async fn learn(&self, _: &Survey, _: usize) -> Result<bool, Fault> {
        let link = self.messages.connection.link().await?;
        let Some(census) = self.topology.latest.borrow().clone() else { return Ok(false) };
        Ok(self.scout.look_around(&link, &census.watermarks).await)
    }

    async fn queue(&self, name: &str) -> Result<Option<QueueState>, Fault> {
        let link = self.messages.connection.link().await?;
        let Some(Extent { topic, offsets, held_back, .. }) = Extent::read(&link, name).await?
        else {
            return Ok(None);
        };
        let census = self.topology.latest.borrow().clone();
        let groups = census
            .iter()
            .flat_map(|census| census.groups.all())
            .filter(|group| group.topic == topic);
        let counters = Counters {
            added: total(offsets.iter().map(|held| held.end)),
            expired: total(offsets.iter().map(|held| held.start)),
            depth: total(offsets.iter().map(|held| held.end.saturating_sub(held.start)))
                .saturating_add(held_back),
            scheduled: held_back,
            consumers: groups.map(|group| group.members.len() as u64).sum(),
            ..Counters::default()
        };
        Ok(Some(QueueState {
            kind: self.topology.kind_of(&topic),
            address: topic.clone(),
            name: topic,
            counters,
            caveat: Some(
                "is a topic, so what is put on it reaches every consumer group there, not only one that failed",
            ),
            lacks_totals: true,
            is_log: true,
            ..QueueState::default()
        }))
    }

    async fn scan(
        &self,
        topic: &str,
        scope: Scope<'_>,
        visit: Visitor<'_, MessageSummary>,
    ) -> Result<(), Fault> {
        let Messages { connection, conventions, .. } = &self.messages;
        let filter = Filter::parse(scope.filter())?;
        let link = connection.link().await?;
        let mut extent = Extent::existing(&link, topic).await?;
        if let Scope::Replayed { since, .. } = scope {
            extent = extent.since(&link, since).await?;
        }
        let mut walk = Walk::new(connection, &link, extent)?;
        let read = walk.each(|record| match self.messages.matches(&filter, record) {
            true => visit(contents::letter(record, conventions)),
            false => ControlFlow::Continue(()),
        });
        read.await
    }

    async fn limits(
        &self,
        queue: &QueueState,
        action: Action,
        passed_over: u64,
    ) -> Result<Limits, Fault> {
        let warning = match action {
            Action::Replay | Action::Move => format!("the records are copied, and stay in {}; a later replay or move skips them unless it is forced", queue.name),
            Action::Purge if passed_over == 0 => "the records go for every consumer group, also those that have not read them; those that arrive after this preview stay".to_owned(),
            Action::Purge => return Err(Fault::input(
                "Kafka deletes only from the start of a partition, which would take records that are not selected; purge with no selection, or with a limit",
            )),
            Action::Delete | Action::Expire => return Err(impossible(action)),
        };
        Ok(Limits { warnings: vec![warning], can_archive: true })
    }

    fn batch_length(&self, items: &[Item]) -> usize {
        items.len().min(BATCH)
    }

    async fn read_whole(
        &self,
        topic: &str,
        batch: &[Item],
        visit: Visitor<'_, (i64, Message)>,
    ) -> Result<(), Fault> {
        let wanted = Wanted::of(batch);
        let mut walk = wanted.walk(&self.messages, topic).await?;
        let read = walk.each(|record| match wanted.includes(record) {
            true => visit((record.id(), self.messages.describe(record, usize::MAX))),
            false => ControlFlow::Continue(()),
        });
        read.await
    }

    async fn act(
        &self,
        queue: &QueueState,
        action: Action,
        batch: &[Item],
    ) -> Result<Acted, Fault> {
        let (wanted, mut fates) = (Wanted::of(batch), HashMap::default());
        let target = match (action, batch.first().and_then(|item| item.target.as_ref())) {
            (Action::Purge, _) => return self.purge(&queue.name, &wanted).await,
            (Action::Replay | Action::Move, Some(target)) => target,
            _ => return Err(impossible(action)),
        };
        match self.copy(&queue.name, action, target, &wanted, &mut fates).await {
            Err(fault) if fates.is_empty() => return Err(fault),
            Err(_) => {
                for id in wanted.0.keys() {
                    fates.entry(*id).or_insert(Fate::Untried);
                }
            }
            Ok(()) => {}
        }
        Ok(Acted::Each(fates))
    }
}
