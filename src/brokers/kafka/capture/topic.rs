//! One followed topic: its partition readers, and the feeds that fill them.
//!
//! `partition_readers` and `feeds` are both indexed by partition number. A feed can be closed at
//! any time, as the next probe opens it again at the reader's next offset. If the topic was deleted
//! and created again, which its incarnation shows, all offsets are dropped and a loss is reported.

use std::sync::Arc;

use rdkafka::error::RDKafkaErrorCode as Code;

use super::partition::{Entry, Hole, PartitionReader};
use crate::brokers::BrokerError;
use crate::brokers::kafka::capture::watermarks::Probe;
use crate::brokers::kafka::client::Client;
use crate::brokers::kafka::errors;
use crate::brokers::kafka::native::{Feed, Fetched};
use crate::brokers::kafka::view::{self, Conventions, TopicContext};
use crate::clock;
use crate::model::capture::offsets::{Loss, Purpose, TopicOffsets};
use crate::model::capture::partition_assignment::PartitionAssignment;
use crate::model::conventions::dead_letters::topics;
use crate::model::event::Stage;
use crate::model::{Observation, Timestamp};
use crate::protocols::kafka_record::Record;

pub struct Topic {
    pub topic_context: TopicContext,
    pub purpose: Purpose,
    pub since: Timestamp,
    pub needed_at: Timestamp,
    pub partition_readers: Vec<PartitionReader>,
    feeds: Vec<Option<Feed>>,
    incarnation: u64,
    assignment: Option<PartitionAssignment>,
    /// The time through which the topic counts as read while this member reads none of its
    /// partitions.
    pub empty_through: Timestamp,
    /// Why the topic could not be described at the last probe.
    pub describe_error: Option<Code>,
    /// The partition that last failed to be read, and why.
    unread: Option<(usize, Code)>,
}

impl Topic {
    pub fn resume(
        position: TopicOffsets,
        assignment: Option<PartitionAssignment>,
        conventions: &Conventions,
    ) -> Self {
        let TopicOffsets {
            topic,
            purpose,
            incarnation,
            offsets,
            since,
            through,
            reached,
            needed_at,
            ..
        } = position;
        let mut resumed = Self {
            assignment,
            topic_context: conventions.topic_context(&topic),
            purpose,
            since,
            needed_at,
            feeds: Vec::new(),
            partition_readers: Vec::new(),
            incarnation,
            empty_through: through,
            describe_error: None,
            unread: None,
        };
        for next in offsets {
            resumed.add_partition_reader(PartitionReader::new(next, through));
        }
        for reader in &mut resumed.partition_readers {
            reader.reached = reached;
        }
        resumed
    }

    fn add_partition_reader(&mut self, mut reader: PartitionReader) {
        let partition = self.partition_readers.len();
        reader.is_foreign = self
            .assignment
            .as_ref()
            .is_some_and(|it| !it.includes(&self.topic_context.topic, partition));
        self.partition_readers.push(reader);
        self.feeds.push(None);
    }

    pub fn own_partition_readers(&self) -> impl Iterator<Item = &PartitionReader> {
        self.partition_readers.iter().filter(|reader| !reader.is_foreign)
    }

    pub fn position(&self) -> TopicOffsets {
        let is_gone = !self.partition_readers.is_empty()
            && self.describe_error.is_some_and(errors::is_missing);
        TopicOffsets {
            topic: self.topic_context.topic.clone(),
            purpose: self.purpose,
            incarnation: self.incarnation,
            offsets: self.partition_readers.iter().map(|reader| reader.next).collect(),
            since: self.since,
            through: self.through(),
            reached: self
                .own_partition_readers()
                .map(|reader| reader.reached)
                .fold(self.through(), Timestamp::max),
            needed_at: self.needed_at,
            is_unreadable: is_gone || self.error().is_some_and(|error| error.is_permanent()),
        }
    }

    pub fn through(&self) -> Timestamp {
        self.own_partition_readers()
            .map(|reader| reader.through)
            .min()
            .unwrap_or(self.empty_through)
    }

    /// Why the topic cannot be read. A missing topic is no error, as it holds nothing that could be
    /// missed.
    pub fn error(&self) -> Option<BrokerError> {
        let code = self.describe_error.or(self.unread.map(|(_, code)| code));
        code.filter(|code| !errors::is_missing(*code))
            .map(|code| errors::of_topic(&self.topic_context.topic, "Read", code))
    }

    pub fn close_feeds(&mut self) {
        self.feeds.fill_with(|| None);
        for reader in &mut self.partition_readers {
            reader.unplace();
        }
    }

    pub fn has_feed(&self, partition: usize) -> bool {
        self.feeds[partition].is_some()
    }

    /// For each feed, the most memory that it has taken, and whether its reader is starved.
    pub fn feed_loads(&self) -> impl Iterator<Item = (usize, bool)> {
        let feeds = self.feeds.iter().zip(&self.partition_readers);
        feeds.filter_map(|(feed, reader)| Some((feed.as_ref()?.most_held(), reader.is_starved())))
    }

    /// Applies the topic's incarnation and partition count, as the cluster describes them. `room`
    /// is how many more partition readers may be created.
    pub fn describe(
        &mut self,
        described: Result<(u64, usize), Code>,
        asked_at: Timestamp,
        room: &mut usize,
    ) {
        self.describe_error = described.err();
        let Ok((incarnation, partitions)) = described else {
            // The offsets are kept: a broker that has just started may not know the topic yet.
            self.close_feeds();
            if self.describe_error.is_some_and(errors::is_missing) {
                self.empty_through = asked_at;
            }
            return;
        };

        let through = self.through();
        // Brokers before 2.8 give no id.
        let is_replaced = ![0, incarnation].contains(&self.incarnation) && incarnation != 0;
        if is_replaced {
            self.feeds.clear();
            self.partition_readers.clear();
            self.since = through;
            self.empty_through = through;
            self.unread = None;
        }

        let Some(rest) = room.checked_sub(partitions.saturating_sub(self.partition_readers.len()))
        else {
            self.describe_error = Some(Code::QueueFull);
            return;
        };
        *room = rest;
        self.incarnation = incarnation;
        while self.partition_readers.len() < partitions {
            let mut reader = PartitionReader::new(None, through);
            reader.hole = is_replaced.then_some(Hole::Lost(0));
            self.add_partition_reader(reader);
        }
    }

    /// Gives each partition reader its watermarks, and a feed if it has none.
    pub fn add_probe(&mut self, probe: &Probe, client: &Arc<Client>) {
        for (partition, (reader, feed)) in
            (0..).zip(self.partition_readers.iter_mut().zip(&mut self.feeds))
        {
            let place = (self.topic_context.topic.clone(), partition);
            let Some((stable, high)) = probe.ends(&place) else { continue };
            if feed.is_none()
                && let Some((low, first)) = probe.starts(&place, reader.next.is_none())
            {
                let start = reader.place(low..high, first.unwrap_or(high).min(high));
                match Feed::open(client, &place.0, partition, start) {
                    Ok(opened) => *feed = Some(opened),
                    Err(_) => reader.unplace(),
                }
            }
            reader.add_watermarks(stable, high, probe.asked_at);
        }
    }

    /// Fills a partition's reader if it is running low, advances the reader, and adds any lost
    /// records to `losses`.
    pub fn fill(
        &mut self,
        partition: usize,
        conventions: &Conventions,
        losses: &mut Vec<Loss>,
        now: Timestamp,
    ) {
        let reader = &mut self.partition_readers[partition];
        let has_failed_before = self.unread.is_some_and(|(failed, _)| failed == partition);
        if let Some(feed) = &mut self.feeds[partition] {
            let topic_context = &self.topic_context;
            let purpose = self.purpose;
            let earliest = reader.through;
            let mut failure = None;
            let mut has_answered = false;
            if reader.is_running_low() {
                reader.fill(|| {
                    let fetched = match feed
                        .poll(|record| entry(record, topic_context, purpose, earliest, conventions))
                    {
                        Fetched::Record(entry) => Ok(entry),
                        Fetched::End(end) => Err(end),
                        Fetched::Failed(code) => {
                            failure = Some(code);
                            return None;
                        }
                        Fetched::Nothing => return None,
                    };
                    has_answered = true;
                    Some(fetched)
                });
            }
            match failure {
                Some(Code::AutoOffsetReset) => {
                    self.feeds[partition] = None;
                    reader.unplace();
                    reader.is_out_of_range = true;
                }
                Some(code) => {
                    self.unread = Some((partition, code));
                    reader.give_up_waiting();
                }
                None if has_answered && has_failed_before => self.unread = None,
                None => {}
            }
        }

        if let Some((hole, period)) = reader.settle(now) {
            self.since = self.since.max(period.through);
            if let Hole::Lost(offsets) = hole {
                losses.push(Loss { topic: self.topic_context.topic.clone(), period, offsets });
            }
        }
    }
}

fn entry(
    record: &Record,
    topic_context: &TopicContext,
    purpose: Purpose,
    earliest: Timestamp,
    conventions: &Conventions,
) -> Entry {
    let sent = view::time_bounds(record, Some(earliest), clock::now());
    let observation = match purpose {
        Purpose::DeadLetters => {
            dead_letter_event(record, topic_context, sent.estimate(), conventions)
        }
        _ => conventions
            .event(topic_context, (record.partition, record.offset), record, sent)
            .map(|event| Observation::Message(Box::new(event))),
    };
    Entry { offset: record.offset, time: sent.estimate(), observation }
}

/// Only a dead letter that was a request bears on a flow.
fn dead_letter_event(
    record: &Record,
    topic_context: &TopicContext,
    at: Timestamp,
    conventions: &Conventions,
) -> Option<Observation> {
    let failure = topics::read(&conventions.dead_letters, record)?;
    let origin = failure.origin?;
    let place = failure.partition.zip(failure.offset)?;
    let sent = view::time_bounds(record, None, at);
    let request = conventions.event(&conventions.topic_context(&origin), place, record, sent)?;
    request.asks_for_reply().filter(|_| conventions.rules.may_trace(&origin))?;
    let stage = Stage::dead_lettered(topic_context.topic.clone(), Some(record.id()));
    Some(request.removed(stage, at).into())
}
