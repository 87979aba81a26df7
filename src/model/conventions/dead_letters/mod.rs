//! Where a dead letter came from and why, by the headers of whatever wrote it.
//!
//! To add a framework, write one file here that defines `CONVENTION`, and list it in
//! `conventions!`. Listing, browsing, grouping, replay and the link to a flow all follow from that.

mod declared;
pub mod dramatiq;
pub mod envelopes;
pub mod error_text;
pub mod holders;
pub mod names;
pub mod queues;
mod stack_trace;
pub mod topics;
mod values;
mod x_death;

pub use self::declared::Declared;
use self::envelopes::{Envelope, Unwrapped};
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
    rebus,
    eventsource_queue,
    spring_cloud_stream_queue,
    spring_amqp,
    easy_net_q,
    sneakers,
    spring_kafka,
    spring_retry_topics,
    spring_cloud_stream_topic,
    kafka_connect,
    kafka_streams,
    quarkus,
    quarkus_retry_topics,
    eventsource_topic,
}

const LONGEST_CAUSE: usize = 200;
/// The cause of a failure whose framework recorded none.
const FAILED: &str = "failed";

/// How one framework marks its dead letters. A header name that ends in `*` is a prefix.
pub struct Convention {
    /// Reads the failure, if the headers are this framework's.
    read: fn(&dyn Headers, Place) -> Option<FailureInfo>,
    /// The headers that a failure adds, and that a replay removes.
    adds: &'static [&'static str],
    /// The queues or topics in which the framework puts its dead letters by default.
    holders: &'static [Holder],
    origin: OriginKind,
}

enum OriginKind {
    Queue,
    /// A queue, whose failed message the framework wraps in a message of its own.
    Envelope(fn(&Envelope) -> Option<Unwrapped>),
    Topic {
        /// The headers that the framework writes anew at each failure. Their position among a
        /// record's headers shows which framework failed last.
        markers: &'static [&'static str],
        order: Order,
        /// Headers whose values are big-endian integers, where others are text.
        integers: &'static [(&'static str, Integer)],
        /// The headers to add to a replayed record.
        reset: fn(&dyn Headers) -> Vec<(&'static str, String)>,
    },
}

/// Where a framework puts its own headers, among those of the record that failed.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Order {
    Appends,
    Prepends,
}

#[derive(Clone, Copy)]
enum Integer {
    Int,
    Long,
}

/// The name of a queue or topic that holds dead letters.
enum Holder {
    Named(&'static str),
    Prefix(&'static str),
    /// A queue's own name and this suffix. It counts only while that queue exists.
    AfterOrigin(&'static str),
    /// A prefix that other topics have too, so that the topic's records must decide.
    LikelyPrefix(&'static str),
}

/// The queue that a dead letter is in, and the exchange and key that it came there by. What is not
/// known is empty.
#[derive(Clone, Copy, Debug, Default)]
pub struct Place<'a> {
    pub queue: &'a str,
    pub exchange: &'a str,
    pub key: &'a str,
}

impl<'a> Place<'a> {
    pub fn in_queue(queue: &'a str) -> Self {
        Self { queue, ..Self::default() }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct FailureInfo {
    /// The queue or topic in which the message failed.
    pub origin: Option<Name>,
    pub cause: Option<Name>,
    /// The first line of the error's text.
    pub text: Option<Name>,
    /// The dead letter's own timestamp is the time of the failure, and no copy of the record's.
    pub is_stamped_at_failure: bool,
    /// By the clock of the broker or framework that recorded the failure.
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

    /// A failure that is known by the exchange and key that its message was sent with.
    fn of_route(exchange: Option<&str>, key: Option<Name>, cause: Option<&str>) -> Self {
        match exchange {
            // The default exchange leads to the queue that the key names.
            Some("") => Self::new(names::queue_name(key.as_deref()), cause),
            Some(exchange) => Self {
                route: Some((exchange.into(), key.unwrap_or_default())),
                ..Self::new(None, cause)
            },
            None => Self::new(None, cause),
        }
    }

    fn with_text(self, text: Option<&str>) -> Self {
        Self { text: text.and_then(error_text::summarised), ..self }
    }

    pub fn is_expiry(&self) -> bool {
        self.cause.as_deref() == Some("expired")
    }
}

fn is_listed(patterns: &[impl AsRef<str>], name: &[u8]) -> bool {
    patterns.iter().map(AsRef::as_ref).any(|pattern| match pattern.strip_suffix('*') {
        Some(prefix) => name.starts_with(prefix.as_bytes()),
        None => name == pattern.as_bytes(),
    })
}
