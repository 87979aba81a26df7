//! Where a dead letter came from and why, by the headers of whatever wrote it.
//!
//! To add a framework, write one file here that defines `CONVENTION`, and list it in
//! `conventions!`. Browsing, grouping, replay and the link to a flow all follow from that.

pub mod names;
pub mod queues;
mod stack_trace;
pub mod topics;
mod x_death;

use super::Headers;
use crate::model::{Name, Timestamp};

/// Declares each module, and lists its convention in `CONVENTIONS`.
macro_rules! conventions {
    ($($module:ident,)*) => {
        $(mod $module;)*
        const CONVENTIONS: &[Convention] = &[$($module::CONVENTION),*];
    };
}

// Where a message in a queue has the headers of several frameworks, the first of these counts.
conventions! {
    n_service_bus,
    mass_transit,
    eventsource_queue,
    spring_amqp,
    spring_kafka,
    spring_retry_topics,
    kafka_connect,
    eventsource_topic,
}

const LONGEST_CAUSE: usize = 200;

/// How one framework marks its dead letters. A name that ends in `*` is a prefix.
pub struct Convention {
    /// Reads the failure, if the headers are this framework's. The second argument is the queue or
    /// topic that the dead letter is in.
    read: fn(&dyn Headers, &str) -> Option<FailureInfo>,
    /// The headers that a failure adds, and that a replay removes.
    adds: &'static [&'static str],
    origin: OriginKind,
}

enum OriginKind {
    Queue,
    Topic {
        /// The headers that the framework writes anew at each failure. Their position among a
        /// record's headers shows which framework failed last.
        markers: &'static [&'static str],
        /// Headers whose values are big-endian integers, where others are text.
        integers: &'static [(&'static str, Integer)],
        /// The headers to add to a replayed record.
        reset: fn(&dyn Headers) -> Vec<(&'static str, String)>,
    },
}

#[derive(Clone, Copy)]
enum Integer {
    Int,
    Long,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct FailureInfo {
    /// The queue or topic in which the message failed.
    pub origin: Option<Name>,
    pub cause: Option<Name>,
    /// By the broker's clock, to the second.
    pub failed_at: Option<Timestamp>,
    /// The exchange and key that the message was sent with, where no queue was recorded.
    pub route: Option<(Name, Name)>,
    /// The routing key with which the message reached its origin.
    pub routing_key: Option<Name>,
    /// The time to live that the message had there, in milliseconds, and that the broker removed.
    pub expiration: Option<u64>,
    /// The record's partition, offset and timestamp in its origin.
    pub partition: Option<i32>,
    pub offset: Option<i64>,
    pub sent_at: Option<Timestamp>,
}

impl FailureInfo {
    fn new(origin: Option<Name>, cause: Option<&str>) -> Self {
        let cause = cause.map(|text| text[..text.floor_char_boundary(LONGEST_CAUSE)].into());
        Self { origin, cause, ..Self::default() }
    }

    pub fn is_expiry(&self) -> bool {
        self.cause.as_deref() == Some("expired")
    }
}

fn is_listed(patterns: &[&str], name: &[u8]) -> bool {
    patterns.iter().any(|pattern| match pattern.strip_suffix('*') {
        Some(prefix) => name.starts_with(prefix.as_bytes()),
        None => name == pattern.as_bytes(),
    })
}
