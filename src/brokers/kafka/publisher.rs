//! Writes records, and learns of each whether all in-sync replicas have it.

use std::time::{Duration, Instant};

use rdkafka::error::RDKafkaErrorCode as Code;
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{BaseRecord, Producer};

use super::connection::{Connection, Link};
use crate::brokers::BrokerError;
use crate::brokers::kafka::producer::{ProducerClient, Receipt, Receipts};
use crate::lock;
use crate::model::Name;

const SETTINGS: [(&str, &str); 8] = [
    // A retry then writes nothing twice, and keeps the order.
    ("enable.idempotence", "true"),
    ("acks", "all"),
    ("message.timeout.ms", "20000"),
    // Keys go where the Java client would put them.
    ("partitioner", "murmur2_random"),
    // The topic's own limit is the one that counts.
    ("message.max.bytes", "100000000"),
    ("batch.size", "65536"),
    // A record may fit its topic only when compressed. Every client can read gzip, while some need
    // a further library for each of the other codecs.
    ("compression.type", "gzip"),
    ("compression.level", "1"),
];
const DELIVERY_TIMEOUT: Duration = Duration::from_secs(25);
const POLL_PAUSE: Duration = Duration::from_millis(2);

pub const NO_PARTITION: &str =
    "its topic has no such partition; add partitions, or send it without one";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Outgoing {
    pub partition: Option<i32>,
    pub key: Option<Vec<u8>>,
    pub value: Option<Vec<u8>>,
    pub headers: Vec<(String, Option<Vec<u8>>)>,
}

/// Whether the broker has certainly not written a record that failed in this way.
pub fn is_refusal(code: Code) -> bool {
    is_of_batch(code)
        || matches!(
            code,
            Code::PurgeQueue
                | Code::UnknownPartition
                | Code::UnknownTopic
                | Code::TopicAuthorizationFailed
                | Code::ClusterAuthorizationFailed
        )
}

/// Why a record was refused, if the cause is the record's own.
pub fn error_of_record(code: Code) -> Option<&'static str> {
    match code {
        Code::MessageSizeTooLarge => {
            Some("it is too large for its topic; raise that topic's max.message.bytes")
        }
        Code::InvalidRecord => {
            Some("its topic refuses it; a compacted one takes only records with a key")
        }
        _ => None,
    }
}

/// Whether the broker refuses a whole batch with this error, which just one of its records may have
/// caused.
fn is_of_batch(code: Code) -> bool {
    matches!(code, Code::MessageSizeTooLarge | Code::InvalidRecord | Code::InvalidDifferentRecord)
}

/// Sends `records`, and returns what became of each. An `Err` means that none was sent.
pub async fn publish(
    connection: &Connection,
    link: &Link,
    topic: &Name,
    records: Vec<Outgoing>,
) -> Result<Vec<Receipt>, BrokerError> {
    let create = || connection.settings.create(&SETTINGS, Receipts::default());
    let producer_client = link.producer_client.take().map_or_else(create, Ok)?;
    let topic = topic.clone();
    let count = records.len();
    let sent = tokio::task::spawn_blocking(move || {
        (send_all(&producer_client, &topic, &records), producer_client)
    })
    .await;
    let Ok((outcomes, producer_client)) = sent else { return Ok(vec![Err(Code::Fail); count]) };
    // A producer that has failed may still hold records, or be unusable, so it is not reused.
    if outcomes.iter().all(Result::is_ok) {
        link.producer_client.put(producer_client);
    }
    Ok(outcomes)
}

fn send_all(producer_client: &ProducerClient, topic: &str, records: &[Outgoing]) -> Vec<Receipt> {
    let mut outcomes = send(producer_client, topic, records);
    let is_in_doubt = |outcome: &Receipt| outcome.is_err_and(|code| !is_refusal(code));
    let mut has_failed = outcomes.iter().any(is_in_doubt);
    for (outcome, record) in outcomes.iter_mut().zip(records.chunks(1)) {
        if records.len() > 1 && outcome.is_err_and(is_of_batch) {
            *outcome = if has_failed {
                Err(Code::PurgeQueue)
            } else {
                send(producer_client, topic, record)[0]
            };
            has_failed |= is_in_doubt(outcome);
        }
    }
    outcomes
}

fn send(producer_client: &ProducerClient, topic: &str, records: &[Outgoing]) -> Vec<Receipt> {
    let receipts = &producer_client.context().0;
    for (index, Outgoing { partition, key, value, headers }) in records.iter().enumerate() {
        let mut record = BaseRecord::<[u8], [u8], usize>::with_opaque_to(topic, index);
        record.partition = *partition;
        record.key = key.as_deref();
        record.payload = value.as_deref();
        let add = |all: OwnedHeaders, (name, value): &(String, Option<Vec<u8>>)| {
            all.insert(Header { key: name, value: value.as_deref() })
        };
        if let Err((error, _)) =
            producer_client.send(record.headers(headers.iter().fold(OwnedHeaders::new(), add)))
        {
            lock(receipts).push((index, Err(error.rdkafka_error_code().unwrap_or(Code::Fail))));
        }
    }
    let began = Instant::now();
    while lock(receipts).len() < records.len() && began.elapsed() < DELIVERY_TIMEOUT {
        producer_client.poll(POLL_PAUSE);
    }
    // A user who may write to no topic is refused before anything is sent.
    let is_barred = producer_client
        .client()
        .fatal_error()
        .is_some_and(|(code, _)| code == Code::ClusterAuthorizationFailed);
    let mut outcomes = vec![Err(Code::MessageTimedOut); records.len()];
    for (index, outcome) in lock(receipts).drain(..) {
        outcomes[index] =
            outcome.map_err(|code| if is_barred { Code::ClusterAuthorizationFailed } else { code });
    }
    outcomes
}
