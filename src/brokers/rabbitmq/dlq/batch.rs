//! Carries out one batch of a job in one pass through the queue.
//!
//! The batch is handled a part at a time. Each part is archived, begun in the journal, published,
//! confirmed, acknowledged and recorded, in that order. An original is thus acknowledged only after
//! its copy is confirmed, so a crash can duplicate a message but not lose it. Every message that is
//! not acknowledged is requeued at the end of the job, or sooner.

use std::collections::{BTreeMap, VecDeque};

use foldhash::HashMap;
use lapin::message::Delivery;

use super::copy::Routing;
use super::fanout::{self, Fanout};
use super::taker::CHUNK_BYTES;
use super::unacked_read::{LARGEST_CHUNK, UnackedRead};
use super::{RabbitDlq, letter, summary};
use crate::brokers::BrokerError;
use crate::brokers::rabbitmq::contents;
use crate::brokers::rabbitmq::publisher::{self, Confirm, Room};
use crate::brokers::repair::{Batch, Journal};
use crate::model::Name;
use crate::model::message::Message;
use crate::model::repair::{Changes, Item, ItemOutcome, ScanEnd};

/// A message of the batch that has been taken from the queue and is not yet acknowledged.
struct Found<'a> {
    item: &'a Item,
    delivery: Delivery,
    routing: Routing,
    /// The message as it is in the queue, if `delivery` has been edited.
    original: Option<Box<Message>>,
}

/// The messages of a batch that have not been found yet. Duplicates are taken in order.
struct Wanted<'a> {
    items: HashMap<(i64, Option<u64>), VecDeque<&'a Item>>,
    headers: &'a [(String, String)],
    changes: Option<&'a Changes>,
    count: usize,
    /// How many messages that are not in the batch have been read.
    passed_over: usize,
}

impl<'a> Wanted<'a> {
    fn new(batch: &Batch<'a>) -> Self {
        let mut items = HashMap::<_, VecDeque<_>>::default();
        for item in batch.items {
            let key = (summary::duplicate_key(item.id), item.identity);
            items.entry(key).or_default().push_back(item);
        }
        let Batch { headers, changes, .. } = *batch;
        Self { items, headers, changes, count: batch.items.len(), passed_over: 0 }
    }

    fn claim(&mut self, delivery: &Delivery) -> Option<&'a Item> {
        let (key, identity) = summary::fingerprint(delivery);
        let duplicates = self.items.get_mut(&(key, Some(identity)))?;
        // An id does not cover every property that a selection can name.
        let has = |(name, value): &(String, String)| {
            contents::value_of(delivery, name).as_ref() == Some(value)
        };
        let matches = self.headers.iter().all(has);
        duplicates.pop_front_if(|_| matches)
    }

    /// Finds as many more of the batch's messages as fit in memory. The result is empty at the end
    /// of the batch or of the queue.
    async fn next(&mut self, read: &mut UnackedRead) -> Result<Vec<Found<'a>>, BrokerError> {
        let mut found = Vec::new();
        let mut bytes = 0;
        while self.count > 0 && found.len() < LARGEST_CHUNK / 2 && bytes < CHUNK_BYTES / 2 {
            let most = self.count.max(self.passed_over).min(LARGEST_CHUNK - found.len());
            let chunk = read.next(most).await?;
            if chunk.is_empty() {
                break;
            }
            let mut chunk = chunk.into_iter();
            while self.count > 0
                && let Some(mut delivery) = chunk.next()
            {
                let Some(item) = self.claim(&delivery) else {
                    self.passed_over += 1;
                    continue;
                };
                self.count -= 1;
                bytes += delivery.data.len();
                let routing = Routing::from_handle(item.handle.as_deref()).unwrap_or_default();
                let mut original = None;
                if let Some(changes) = self.changes {
                    original = Some(contents::describe(&delivery, item.id, usize::MAX).into());
                    contents::edit(&mut delivery, changes).map_err(BrokerError::input)?;
                }
                found.push(Found { item, delivery, routing, original });
            }
            read.put_back(chunk);
        }
        Ok(found)
    }

    /// Stops looking for the items that `is_meant` picks, and returns them.
    fn give_up(&mut self, is_meant: impl Fn(&Item) -> bool) -> Vec<&'a Item> {
        let mut meant = Vec::new();
        for duplicates in self.items.values_mut() {
            meant.extend(duplicates.iter().filter(|item| is_meant(item)));
            duplicates.retain(|item| !is_meant(item));
        }
        self.count -= meant.len();
        meant
    }
}

struct Pass<'a> {
    dlq: &'a RabbitDlq,
    batch: &'a Batch<'a>,
    journal: &'a mut dyn Journal,
    read: UnackedRead,
    targets: HashMap<Vec<Name>, Fanout>,
}

pub async fn apply(
    dlq: &RabbitDlq,
    batch: &Batch<'_>,
    journal: &mut dyn Journal,
) -> Result<(), BrokerError> {
    let mut wanted = Wanted::new(batch);
    loop {
        let read = UnackedRead::resume(dlq, &batch.source.name).await?;
        let mut pass = Pass { dlq, batch, journal, read, targets: HashMap::default() };
        let outcome = pass.run(&mut wanted).await;
        let Pass { read, journal, .. } = pass;
        if outcome.is_err() || journal.should_stop() {
            return outcome.and(read.release().await.map(drop));
        } else if wanted.count == 0 {
            return read.pause().await;
        }
        // The rest may be among those that the read had passed before it was resumed.
        read.release().await?;
    }
}

impl Pass<'_> {
    async fn run(&mut self, wanted: &mut Wanted<'_>) -> Result<(), BrokerError> {
        while !self.journal.should_stop() {
            let found = wanted.next(&mut self.read).await?;
            self.dlq.lookup.allow_reuse();
            if found.is_empty() && self.read.is_resumed() {
                break;
            } else if found.is_empty() {
                let outcome = match self.read.end() {
                    Some(ScanEnd::Partial(reason)) => ItemOutcome::Deferred(reason.as_str().into()),
                    _ => ItemOutcome::Gone,
                };
                self.record(wanted.give_up(|_| true), &outcome);
                break;
            }
            let mut by_targets = BTreeMap::<Option<Vec<Name>>, Vec<&Found<'_>>>::new();
            for message in &found {
                let Found { item, delivery, routing, .. } = message;
                if let Some(reason) = letter::why_incomplete(delivery) {
                    self.journal.record(item.id, ItemOutcome::Skipped(reason.into()));
                } else {
                    let queues = |target| fanout::queues(self.batch.action, target, routing);
                    by_targets.entry(item.target.as_ref().map(queues)).or_default().push(message);
                }
            }
            for (targets, messages) in by_targets {
                let Some(targets) = targets else {
                    self.begin(&messages).await?;
                    self.finish(&messages).await?;
                    continue;
                };
                if let Some(reason) = self.send(&targets, messages).await? {
                    let rest = wanted.give_up(|item| item.target.as_ref() == targets.first());
                    self.record(rest, &ItemOutcome::Deferred(reason));
                }
            }
        }
        Ok(())
    }

    fn record<'i>(&mut self, items: impl IntoIterator<Item = &'i Item>, outcome: &ItemOutcome) {
        for item in items {
            self.journal.record(item.id, outcome.clone());
        }
    }

    fn defer(&mut self, messages: &[&Found<'_>], reason: Name) -> Option<Name> {
        self.record(messages.iter().map(|it| it.item), &ItemOutcome::Deferred(reason.clone()));
        Some(reason)
    }

    async fn begin(&mut self, messages: &[&Found<'_>]) -> Result<(), BrokerError> {
        for Found { item, delivery, original, .. } in messages {
            match original {
                Some(original) => self.journal.archive(item.id, original)?,
                None => self
                    .journal
                    .archive(item.id, &contents::describe(delivery, item.id, usize::MAX))?,
            }
        }
        let ids: Vec<i64> = messages.iter().map(|message| message.item.id).collect();
        self.journal.begin(&ids).await
    }

    async fn finish(&mut self, messages: &[&Found<'_>]) -> Result<(), BrokerError> {
        let tags: Vec<u64> = messages.iter().map(|it| it.delivery.delivery_tag).collect();
        self.read.acknowledge(&tags).await?;
        self.record(messages.iter().map(|message| message.item), &ItemOutcome::Done);
        Ok(())
    }

    /// Sends copies to the queues `names`. Returns the reason if one of them takes no more for now.
    async fn send(
        &mut self,
        names: &[Name],
        messages: Vec<&Found<'_>>,
    ) -> Result<Option<Name>, BrokerError> {
        let fanout = match self.targets.remove(names) {
            Some(fanout) => Ok(fanout),
            None => Fanout::open(self.dlq, self.batch.action, self.read.queue(), names).await?,
        };
        let mut fanout = match fanout {
            Ok(fanout) => fanout,
            Err(reason) => return Ok(self.defer(&messages, reason)),
        };

        let mut due = Vec::new();
        let mut copies = fanout.no_copies();
        for message in messages {
            let Found { item, delivery, routing, .. } = message;
            match fanout.add(&mut copies, item.id, delivery, routing).await? {
                Ok(()) => due.push(message),
                Err(reason) => self.journal.record(item.id, ItemOutcome::Skipped(reason)),
            }
        }

        // Only the first queue's refusal leaves a message pending.
        let name = &names[0];
        while !due.is_empty() && !self.journal.should_stop() {
            let room = match fanout.room(&copies).await? {
                Room::For(room) => room,
                Room::None(reason) => return Ok(self.defer(&due, reason)),
            };
            let part: Vec<_> = due.drain(..room).collect();
            self.begin(&part).await?;
            let published = fanout.publish(&mut copies, room).await;
            let with = |wanted: Confirm| -> Vec<_> {
                let pairs = part.iter().zip(&published.confirms);
                pairs.filter(|(_, confirm)| **confirm == wanted).map(|(it, _)| *it).collect()
            };
            let refused = with(Confirm::Refused);
            let full = self.defer(&refused, publisher::full(name));
            let finished = self.finish(&with(Confirm::Stored)).await;
            published.error.map_or(finished, Err)?;
            if !refused.is_empty() {
                self.defer(&due, publisher::full(name));
                return Ok(full);
            }
        }
        self.targets.insert(names.to_vec(), fanout);
        Ok(None)
    }
}
