//! Carries out a replay or a move: reads each record once, archives it, and writes its copy.
//!
//! Records are copied in parts, and each part is marked as begun in the journal before it is sent.
//! A record whose copy may or may not have been written gets no outcome, and so stays in doubt. A
//! record that was certainly not sent is deferred, or skipped if the cause is the record's own.

use std::collections::BTreeMap;
use std::ops::ControlFlow;

use super::KafkaDlq;
use super::batch::{PART_RECORDS, Unread};
use super::candidate::Candidate;
use super::target::Target;
use crate::brokers::BrokerError;
use crate::brokers::kafka::publisher::{self, Outgoing};
use crate::brokers::kafka::range_scan::{OffsetRanges, RangeScan};
use crate::brokers::kafka::{contents, errors};
use crate::brokers::repair::{Batch, Journal};
use crate::model::Name;
use crate::model::repair::ItemOutcome;

/// A part also ends when its records come to this many bytes.
const PART_BYTES: u64 = 4 << 20;

/// Records for one target, in order. Both lists have one entry for each record.
#[derive(Default)]
struct Part {
    candidates: Vec<Candidate>,
    copies: Vec<Outgoing>,
}

pub async fn apply(
    dlq: &KafkaDlq,
    batch: &Batch<'_>,
    journal: &mut dyn Journal,
) -> Result<(), BrokerError> {
    let link = dlq.connection().link().await?;
    let declared = dlq.messages.conventions.get().dead_letters.clone();
    let mut unread = Unread::of(batch.items);
    let spans = unread.spans();
    let ranges = OffsetRanges::existing(&link, &batch.source.name).await?;
    let ranges = ranges.within(|partition| spans.get(&partition).cloned().unwrap_or(0..0));
    let mut range_scan = RangeScan::new(dlq.connection(), &link, ranges)?;
    let mut copier = Copier { dlq, source: &batch.source.name, targets: BTreeMap::new() };

    while !range_scan.is_over() {
        if journal.should_stop() {
            return Ok(());
        }
        let mut parts = BTreeMap::<Name, Part>::new();
        let mut records = 0;
        let mut bytes = 0;
        let mut archived = Ok(());
        let read = range_scan.each(|record| {
            let found = unread.take(&declared, record);
            let Some((target, candidate)) =
                found.and_then(|(item, it)| Some((item.target.as_ref()?, it)))
            else {
                return ControlFlow::Continue(());
            };
            records += 1;
            bytes += candidate.size;
            let copy = contents::copy(&declared, record, candidate.is_from(target));
            match copy.map_err(str::to_owned).and_then(|copy| match batch.changes {
                Some(changes) => contents::edited(copy, changes),
                None => Ok(copy),
            }) {
                Err(reason) => journal.record(candidate.id, ItemOutcome::Skipped(reason.into())),
                Ok(copy) => {
                    let part = parts.entry(target.clone()).or_default();
                    part.candidates.push(candidate.relative_to(target));
                    part.copies.push(copy);
                    if batch.is_archived {
                        archived = journal
                            .archive(record.id(), &dlq.messages.describe(record, usize::MAX));
                    }
                }
            }
            let goes_on = archived.is_ok() && records < PART_RECORDS && bytes < PART_BYTES;
            if goes_on { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        });
        read.await?;
        archived?;
        for (topic, part) in parts {
            copier.send(topic, part, journal).await?;
        }
    }
    unread.record_as_gone(journal);
    Ok(())
}

struct Copier<'a> {
    dlq: &'a KafkaDlq,
    source: &'a Name,
    /// Each target, or why it is unavailable. An unavailable target gets no later part, which keeps
    /// its records in order.
    targets: BTreeMap<Name, Result<Target<'a>, Name>>,
}

impl<'a> Copier<'a> {
    async fn send(
        &mut self,
        topic: Name,
        part: Part,
        journal: &mut dyn Journal,
    ) -> Result<(), BrokerError> {
        let target = match self.targets.remove(&topic) {
            Some(target) => target,
            None => self.open(&topic).await?,
        };
        let target = match target {
            Ok(mut target) => match self.write(&mut target, part, journal).await? {
                None => Ok(target),
                Some(reason) => Err(reason),
            },
            Err(reason) => {
                for candidate in part.candidates {
                    journal.record(candidate.id, ItemOutcome::Deferred(reason.clone()));
                }
                Err(reason)
            }
        };
        self.targets.insert(topic, target);
        Ok(())
    }

    async fn open(&self, topic: &Name) -> Result<Result<Target<'a>, Name>, BrokerError> {
        let reason = match Target::read(self.dlq, topic).await {
            Ok(Some(target)) if !target.lacks_replicas() => return Ok(Ok(target)),
            Ok(Some(_)) => format!(
                "{topic} has fewer replicas in sync than its min.insync.replicas; start its brokers, which `brokerscope topology` names"
            ),
            Ok(None) => format!("the topic {topic} does not exist"),
            Err(error) if error.is_permanent() => return Err(error),
            Err(error) => error.to_string(),
        };
        Ok(Err(reason.into()))
    }

    /// Writes one part. Returns why the target is unavailable, if the write showed that it is.
    async fn write(
        &self,
        target: &mut Target<'_>,
        Part { candidates, copies }: Part,
        journal: &mut dyn Journal,
    ) -> Result<Option<Name>, BrokerError> {
        let link = self.dlq.connection().link().await?;
        let mut routes = target.route(&candidates).await?;
        let routed = candidates.iter().zip(&routes).filter(|(_, route)| route.is_ok());
        let begun: Vec<i64> = routed.map(|(candidate, _)| candidate.id).collect();
        if !begun.is_empty() {
            journal.begin(&begun).await?;
        }
        // Writing the journal takes time, in which a newer value may have arrived.
        let checked = target.protect_newer_values(&candidates, &mut routes).await;
        checked.inspect_err(|error| defer(&begun, error, journal))?;

        let mut sent = Vec::new();
        let mut records = Vec::new();
        for ((candidate, copy), route) in candidates.iter().zip(copies).zip(routes) {
            match route {
                Ok(partition) => {
                    sent.push(candidate);
                    records.push(Outgoing { partition, ..copy });
                }
                Err(outcome) => journal.record(candidate.id, outcome),
            }
        }

        let topic = target.name();
        let ids: Vec<i64> = sent.iter().map(|candidate| candidate.id).collect();
        let receipts = publisher::publish(self.dlq.connection(), &link, topic, records).await;
        let receipts = receipts.inspect_err(|error| defer(&ids, error, journal))?;

        let mut written = Vec::new();
        let mut fatal_error = None;
        let mut unavailable = None;
        for (candidate, receipt) in sent.into_iter().zip(receipts) {
            let code = match receipt {
                Ok(place) => {
                    journal.record(candidate.id, ItemOutcome::Done);
                    written.push((candidate, place));
                    continue;
                }
                Err(code) => code,
            };
            if let Some(reason) = publisher::error_of_record(code) {
                journal.record(candidate.id, ItemOutcome::Skipped(reason.into()));
            } else if !publisher::is_refusal(code) {
                // The copy may have been written, so its record gets no outcome.
                fatal_error = Some(errors::of_topic(topic, "Write", code));
            } else {
                let error = errors::of_topic(topic, "Write", code);
                defer(&[candidate.id], &error, journal);
                match errors::is_unauthorized(code) {
                    true => fatal_error = Some(error),
                    false => unavailable = Some(error.to_string().into()),
                }
            }
        }

        self.dlq.copies.add(self.source, topic, written.iter().map(|(_, place)| *place));
        match fatal_error {
            Some(error) => Err(error),
            None => target.check_written(&written).await.map(|()| unavailable),
        }
    }
}

/// Defers records that were begun, and certainly not sent.
fn defer(ids: &[i64], error: &BrokerError, journal: &mut dyn Journal) {
    let reason = Name::from(error.to_string());
    for id in ids {
        journal.record(*id, ItemOutcome::Deferred(reason.clone()));
    }
}
