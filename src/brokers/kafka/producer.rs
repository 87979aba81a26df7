//! The client that sends records, and collects a delivery report for each.

use crate::brokers::kafka::client::Handle;
use crate::lock;
use rdkafka::Message;
use rdkafka::client::ClientContext;
use rdkafka::error::RDKafkaErrorCode as Code;
use rdkafka::message::DeliveryResult;
use rdkafka::producer::BaseProducer;
use rdkafka::producer::ProducerContext;
use std::sync::Mutex;

/// The partition and offset at which a record was written.
pub type Receipt = Result<(i32, i64), Code>;

#[derive(Default)]
pub struct Receipts(pub Mutex<Vec<(usize, Receipt)>>);

impl ClientContext for Receipts {}

impl ProducerContext for Receipts {
    type DeliveryOpaque = usize;

    fn delivery(&self, result: &DeliveryResult<'_>, index: usize) {
        let receipt = match result {
            Ok(record) => Ok((record.partition(), record.offset())),
            Err((error, _)) => Err(error.rdkafka_error_code().unwrap_or(Code::Fail)),
        };
        lock(&self.0).push((index, receipt));
    }
}

pub type ProducerClient = Handle<BaseProducer<Receipts>>;
