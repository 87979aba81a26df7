//! Reads one partition with librdkafka's simple consumer.
//!
//! The crate's own consumer needs a group id, whose lookup makes a new cluster create
//! `__consumer_offsets`. It also panics on a header name that is not UTF-8, and does not say at
//! which offset a partition ends.

use std::ffi::CString;
use std::ptr::{NonNull, null, null_mut};
use std::sync::Arc;

use rdkafka::bindings as sys;
use rdkafka::error::RDKafkaErrorCode as Code;

use super::{bytes_of, slice_of};
use crate::brokers::kafka::client::Client;
use crate::model::Timestamp;
use crate::protocols::kafka_record::Record;

/// The bytes that librdkafka keeps beside each record.
const RECORD_OVERHEAD: usize = 400;
const RECORDS_A_MEASUREMENT: usize = 16;

/// A running fetch of one partition. A client may have only one feed at a time for each partition.
pub struct Feed {
    topic: NonNull<sys::rd_kafka_topic_t>,
    partition: i32,
    /// Where the fetched records wait.
    queue: Option<NonNull<sys::rd_kafka_queue_t>>,
    /// Records since the queue was last measured, and their bytes.
    unmeasured: (usize, usize),
    /// Roughly the most bytes that have waited in the queue. 0 until a record has come.
    most_held: usize,
    _client: Arc<Client>,
}

// SAFETY: librdkafka's topic and queue handles may be used from any thread.
unsafe impl Send for Feed {}

pub enum Fetched<T> {
    Record(T),
    /// Every committed record before this offset has been handed over.
    End(i64),
    Failed(Code),
    Nothing,
}

struct Message(NonNull<sys::rd_kafka_message_t>);

impl Feed {
    pub fn open(
        client: &Arc<Client>,
        topic: &str,
        partition: i32,
        offset: i64,
    ) -> Result<Self, Code> {
        let name = CString::new(topic).map_err(|_| Code::InvalidTopic)?;
        // SAFETY: the client is alive, and is kept so for as long as the topic handle.
        unsafe {
            let topic = sys::rd_kafka_topic_new(client.native(), name.as_ptr(), null_mut());
            let topic = NonNull::new(topic).ok_or_else(|| sys::rd_kafka_last_error())?;
            if sys::rd_kafka_consume_start(topic.as_ptr(), partition, offset) != 0 {
                let code = sys::rd_kafka_last_error();
                sys::rd_kafka_topic_destroy(topic.as_ptr());
                return Err(code.into());
            }
            let queue = NonNull::new(sys::rd_kafka_queue_get_partition(
                client.native(),
                name.as_ptr(),
                partition,
            ));
            Ok(Self {
                topic,
                partition,
                queue,
                unmeasured: (0, 0),
                most_held: 0,
                _client: client.clone(),
            })
        }
    }

    /// Passes the next fetched record to `read`, if there is one. Does not block.
    pub fn poll<T>(&mut self, read: impl FnOnce(&Record) -> T) -> Fetched<T> {
        // SAFETY: consuming has been started on this partition, and not stopped.
        let message = unsafe { sys::rd_kafka_consume(self.topic.as_ptr(), self.partition, 0) };
        let Some(message) = NonNull::new(message).map(Message) else { return Fetched::Nothing };
        match message.fields().err.into() {
            Code::NoError => {
                let record = message.record();
                self.measure(&record);
                Fetched::Record(read(&record))
            }
            Code::PartitionEOF => Fetched::End(message.fields().offset),
            code => Fetched::Failed(code),
        }
    }

    /// Updates `most_held`, assuming that the queued records are as large as the last few.
    fn measure(&mut self, record: &Record) {
        let headers =
            record.headers.iter().map(|(name, value)| name.len() + value.map_or(0, <[u8]>::len));
        let payload = [record.key, record.value].into_iter().flatten().map(<[u8]>::len);
        let (count, bytes) = &mut self.unmeasured;
        *count += 1;
        *bytes += RECORD_OVERHEAD + headers.chain(payload).sum::<usize>();
        if self.most_held == 0 || *count == RECORDS_A_MEASUREMENT {
            // SAFETY: the handle is ours until the feed is dropped.
            let waiting =
                self.queue.map_or(0, |queue| unsafe { sys::rd_kafka_queue_length(queue.as_ptr()) });
            self.most_held = self.most_held.max((waiting + 1) * (*bytes / *count));
            self.unmeasured = (0, 0);
        }
    }

    pub fn most_held(&self) -> usize {
        self.most_held
    }
}

impl Drop for Feed {
    fn drop(&mut self) {
        // SAFETY: no message outlives `poll`, and the handle is not used again.
        unsafe {
            if let Some(queue) = self.queue {
                sys::rd_kafka_queue_destroy(queue.as_ptr());
            }
            sys::rd_kafka_consume_stop(self.topic.as_ptr(), self.partition);
            sys::rd_kafka_topic_destroy(self.topic.as_ptr());
        }
    }
}

impl Message {
    fn fields(&self) -> &sys::rd_kafka_message_t {
        // SAFETY: the message is ours until it is dropped.
        unsafe { self.0.as_ref() }
    }

    fn record(&self) -> Record<'_> {
        use sys::rd_kafka_timestamp_type_t as Clock;
        let message = self.0.as_ptr();
        let fields = self.fields();
        // SAFETY: the message owns its key, value and headers, and the record borrows from it.
        unsafe {
            let mut clock = Clock::RD_KAFKA_TIMESTAMP_NOT_AVAILABLE;
            let millis = sys::rd_kafka_message_timestamp(message, &mut clock);
            let mut record = Record {
                partition: fields.partition,
                offset: fields.offset,
                timestamp: (millis > 0).then(|| Timestamp::from_millis(millis)),
                stamped_by: (clock == Clock::RD_KAFKA_TIMESTAMP_LOG_APPEND_TIME)
                    .then(|| sys::rd_kafka_message_broker_id(message)),
                key: slice_of(fields.key.cast(), fields.key_len),
                value: slice_of(fields.payload.cast(), fields.len),
                ..Record::default()
            };
            let mut headers = null_mut();
            if Code::from(sys::rd_kafka_message_headers(message, &mut headers)) == Code::NoError {
                for index in 0..sys::rd_kafka_header_cnt(headers) {
                    let mut name = null();
                    let mut value = null();
                    let mut size = 0;
                    sys::rd_kafka_header_get_all(headers, index, &mut name, &mut value, &mut size);
                    record.headers.push((bytes_of(name), slice_of(value.cast(), size)));
                }
            }
            record
        }
    }
}

impl Drop for Message {
    fn drop(&mut self) {
        // SAFETY: nothing borrows from the message any more.
        unsafe { sys::rd_kafka_message_destroy(self.0.as_ptr()) }
    }
}
