//! Carries out a purge. Kafka deletes all that lies before an offset, so each partition is read
//! from its start, and is cut only as far as it holds nothing but the job's records.

use std::collections::BTreeMap;
use std::ops::ControlFlow;

use rdkafka::error::RDKafkaErrorCode as Code;

use super::KafkaDlq;
use super::batch::{PART_RECORDS, Unread};
use crate::brokers::BrokerError;
use crate::brokers::kafka::connection::Link;
use crate::brokers::kafka::errors;
use crate::brokers::kafka::range_scan::{OffsetRanges, RangeScan};
use crate::brokers::repair::{Batch, Journal};
use crate::model::Name;
use crate::model::repair::ItemOutcome;
use crate::protocols::kafka_record::place;

pub async fn apply(
    dlq: &KafkaDlq,
    batch: &Batch<'_>,
    journal: &mut dyn Journal,
) -> Result<(), BrokerError> {
    let link = dlq.connection().link().await?;
    let topic = &batch.source.name;
    let declared = dlq.messages.conventions.get().dead_letters.clone();
    let mut unread = Unread::of(batch.items);
    let spans = unread.spans();
    let ranges = OffsetRanges::existing(&link, topic).await?;
    let ranges = ranges.within(|partition| 0..spans.get(&partition).map_or(0, |span| span.end));
    let mut range_scan = RangeScan::new(dlq.connection(), &link, ranges)?;
    // For each partition, the id of its first record that is not in the batch.
    let mut foreign = BTreeMap::new();
    while !range_scan.is_over() {
        if journal.should_stop() {
            return Ok(());
        }
        let mut ids = Vec::new();
        let mut archived = Ok(());
        let mut blocked_by = None;
        let read = range_scan.each(|record| {
            if unread.take(&declared, record).is_none() {
                foreign.entry(record.partition).or_insert(record.id());
                return ControlFlow::Continue(());
            }
            blocked_by = foreign.get(&record.partition).copied();
            if blocked_by.is_some() {
                return ControlFlow::Break(());
            }
            if batch.is_archived {
                archived = journal.archive(record.id(), &dlq.messages.describe(record, usize::MAX));
            }
            ids.push(record.id());
            let goes_on = archived.is_ok() && ids.len() < PART_RECORDS;
            if goes_on { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        });
        read.await?;
        archived?;
        cut(&link, topic, &ids, journal).await?;
        if let Some(id) = blocked_by {
            return Err(BrokerError::config(format!("record {id} of {topic} lies before those that are left to purge, and would be deleted with them")).with_remedy("if the broker has restarted, resume the job, and otherwise plan a new purge"));
        }
    }
    unread.record_as_gone(journal);
    Ok(())
}

/// Deletes each partition through the last of `ids` that lies in it.
async fn cut(
    link: &Link,
    topic: &Name,
    ids: &[i64],
    journal: &mut dyn Journal,
) -> Result<(), BrokerError> {
    if ids.is_empty() {
        return Ok(());
    }
    let places = ids.iter().map(|id| place(*id));
    let ends: BTreeMap<_, _> =
        places.map(|(partition, last)| ((topic.clone(), partition), last + 1)).collect();
    journal.begin(ids).await?;
    let answers = link.client.ask(move |client| client.delete_before(&Vec::from_iter(ends))).await;
    let mut failure = None;
    for id in ids {
        let answer = match &answers {
            Ok(answers) => {
                answers.get(&(topic.clone(), place(*id).0)).copied().unwrap_or(Err(Code::Partial))
            }
            Err(code) => Err(*code),
        };
        let Err(code) = answer else {
            journal.record(*id, ItemOutcome::Done);
            continue;
        };
        let error = errors::of_topic(topic, "Delete", code);
        // After any other failure, the records may have been deleted.
        if errors::is_unauthorized(code) || code == Code::PolicyViolation {
            journal.record(*id, ItemOutcome::Deferred(error.to_string().into()));
        }
        failure = Some(error);
    }
    failure.map_or(Ok(()), Err)
}
