//! Writes records, and learns of each whether all in-sync replicas have it.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use rdkafka::client::ClientContext;
use rdkafka::error::RDKafkaErrorCode as Code;
use rdkafka::message::{DeliveryResult, Header, OwnedHeaders};
use rdkafka::producer::{BaseProducer, BaseRecord, Producer, ProducerContext};

use super::client::Background;
use super::connection::{Connection, Link};
use crate::brokers::Fault;
use crate::lock;
use crate::model::Name;

const SETTINGS: [(&str, &str); 6] = [
    // A retry then writes nothing twice, and keeps the order.
    ("enable.idempotence", "true"),
    ("acks", "all"),
    ("message.timeout.ms", "20000"),
    // Keys go where the Java client would put them.
    ("partitioner", "murmur2_random"),
    // The topic's own limit is the one that counts.
    ("message.max.bytes", "100000000"),
    ("batch.size", "65536"),
];
const PATIENCE: Duration = Duration::from_secs(25);
const POLL_PAUSE: Duration = Duration::from_millis(2);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Outgoing {
    pub partition: Option<i32>,
    pub key: Option<Vec<u8>>,
    pub value: Option<Vec<u8>>,
    pub headers: Vec<(String, Option<Vec<u8>>)>,
}

impl Outgoing {
    pub fn size(&self) -> usize {
        let values = self.headers.iter().map(|(_, value)| value).chain([&self.key, &self.value]);
        values.flatten().map(Vec::len).sum()
    }
}

#[derive(Default)]
pub struct Receipts(Mutex<Vec<(usize, Result<(), Code>)>>);

impl ClientContext for Receipts {}

impl ProducerContext for Receipts {
    type DeliveryOpaque = usize;

    fn delivery(&self, result: &DeliveryResult<'_>, index: usize) {
        let failure = result
            .as_ref()
            .err()
            .map(|(error, _)| error.rdkafka_error_code().unwrap_or(Code::Fail));
        lock(&self.0).push((index, failure.map_or(Ok(()), Err)));
    }
}

pub type Outlet = Background<BaseProducer<Receipts>>;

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

/// The broker refuses a whole batch for these, which may be the fault of just one of its records.
fn is_of_batch(code: Code) -> bool {
    matches!(code, Code::MessageSizeTooLarge | Code::InvalidRecord | Code::InvalidDifferentRecord)
}

/// Returns what became of each record. A fault means that none was sent.
pub async fn publish(
    connection: &Connection,
    link: &Link,
    topic: &Name,
    records: Vec<Outgoing>,
) -> Result<Vec<Result<(), Code>>, Fault> {
    let create = || {
        connection.settings.create(&SETTINGS, Receipts::default()).map(|it| Background(Some(it)))
    };
    let (outlet, topic, count) =
        (link.outlet.take().map_or_else(create, Ok)?, topic.clone(), records.len());
    let sent =
        tokio::task::spawn_blocking(move || (send_all(&outlet, &topic, &records), outlet)).await;
    let Ok((outcomes, outlet)) = sent else { return Ok(vec![Err(Code::Fail); count]) };
    // One that has failed may still hold records, or be beyond use.
    if outcomes.iter().all(Result::is_ok) {
        link.outlet.put(outlet);
    }
    Ok(outcomes)
}

fn send_all(outlet: &Outlet, topic: &str, records: &[Outgoing]) -> Vec<Result<(), Code>> {
    let mut outcomes = send(outlet, topic, records);
    let is_in_doubt = |outcome: &Result<(), Code>| outcome.is_err_and(|code| !is_refusal(code));
    let mut has_failed = outcomes.iter().any(is_in_doubt);
    for (outcome, record) in outcomes.iter_mut().zip(records.chunks(1)) {
        if records.len() > 1 && outcome.is_err_and(is_of_batch) {
            *outcome =
                if has_failed { Err(Code::PurgeQueue) } else { send(outlet, topic, record)[0] };
            has_failed |= is_in_doubt(outcome);
        }
    }
    outcomes
}

fn send(outlet: &Outlet, topic: &str, records: &[Outgoing]) -> Vec<Result<(), Code>> {
    let receipts = &outlet.context().0;
    for (index, Outgoing { partition, key, value, headers }) in records.iter().enumerate() {
        let mut record = BaseRecord::<[u8], [u8], usize>::with_opaque_to(topic, index);
        (record.partition, record.key, record.payload) =
            (*partition, key.as_deref(), value.as_deref());
        let add = |all: OwnedHeaders, (name, value): &(String, Option<Vec<u8>>)| {
            all.insert(Header { key: name, value: value.as_deref() })
        };
        if let Err((error, _)) =
            outlet.send(record.headers(headers.iter().fold(OwnedHeaders::new(), add)))
        {
            lock(receipts).push((index, Err(error.rdkafka_error_code().unwrap_or(Code::Fail))));
        }
    }
    let began = Instant::now();
    while lock(receipts).len() < records.len() && began.elapsed() < PATIENCE {
        outlet.poll(POLL_PAUSE);
    }
    // A user who may write to no topic is refused before anything is sent.
    let is_barred = outlet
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
