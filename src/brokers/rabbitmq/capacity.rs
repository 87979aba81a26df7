//! How far the agent may fill a queue without making the queue discard messages.

use lapin::BasicProperties;
use lapin::types::{AMQPValue, FieldTable};

use super::catalog::Queue;
use super::contents;
use crate::brokers::rabbitmq::settings::Settings;
use crate::protocols::amqp091::fields::bytes_of;

/// A queue that discards expired messages is filled as if its consumers took this long per message.
const MILLIS_PER_MESSAGE: u64 = 2_000;
/// An upper bound on the encoded size of a field's type and length, or of a numeric field.
const FIELD_BYTES: usize = 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capacity {
    pub messages: Option<u64>,
    pub bytes: Option<u64>,
}

impl Capacity {
    /// The capacity for a queue with these settings. A queue that drops its oldest message when
    /// full keeps half of its limit for live traffic.
    pub fn of(settings: &Settings, discards_expired: bool) -> Self {
        let share = |limit: u64| if settings.rejects_publish { limit } else { limit / 2 };
        let ttl = settings.message_ttl.filter(|_| discards_expired);
        let in_time = ttl.map(|ttl| (ttl / MILLIS_PER_MESSAGE).max(1));
        Self {
            messages: settings.max_length.map(share).into_iter().chain(in_time).min(),
            bytes: settings.max_bytes.map(share),
        }
    }

    pub fn is_unlimited(self) -> bool {
        self.messages.or(self.bytes).is_none()
    }

    /// How many messages of these sizes fit behind the queue's ready messages.
    pub fn fitting(self, ready: u64, ready_bytes: u64, sizes: &[u64]) -> usize {
        let mut bytes = ready_bytes;
        let fitting = (ready + 1..).zip(sizes).take_while(|(length, size)| {
            bytes = bytes.saturating_add(**size);
            self.messages.is_none_or(|most| *length <= most)
                && self.bytes.is_none_or(|most| bytes <= most)
        });
        fitting.count()
    }
}

/// The bytes that a message counts towards a queue's `max-length-bytes`. A quorum queue counts the
/// properties as well as the body.
pub fn size(queue: &Queue, properties: &BasicProperties, body: &[u8]) -> u64 {
    if queue.is_classic() || queue.settings.max_bytes.is_none() {
        return body.len() as u64;
    }
    let texts = contents::texts(properties).map(|(_, text)| text.as_str().len() + FIELD_BYTES);
    (body.len() + texts.sum::<usize>() + properties.headers().as_ref().map_or(0, table_size)) as u64
}

fn table_size(table: &FieldTable) -> usize {
    table.into_iter().map(|(name, value)| name.as_str().len() + value_size(value)).sum()
}

fn value_size(value: &AMQPValue) -> usize {
    FIELD_BYTES
        + match value {
            AMQPValue::FieldTable(table) => table_size(table),
            AMQPValue::FieldArray(items) => items.into_iter().map(value_size).sum(),
            _ => bytes_of(value).map_or(0, <[u8]>::len),
        }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_queue_that_drops_its_head_is_filled_to_half_and_one_that_rejects_to_its_limit() {
        let drops =
            Settings { max_length: Some(101), max_bytes: Some(1_000), ..Settings::default() };
        let rejects = Settings { rejects_publish: true, ..drops.clone() };
        let fitting = |settings, ready, bytes, size| {
            Capacity::of(settings, false).fitting(ready, bytes, &[size; 200])
        };
        assert_eq!([fitting(&drops, 10, 0, 1), fitting(&rejects, 10, 0, 1)], [40, 91]);
        assert_eq!([fitting(&drops, 1, 100, 100), fitting(&rejects, 1, 100, 100)], [4, 9]);
        assert_eq!(fitting(&drops, 70, 0, 1), 0);
    }

    #[test]
    fn a_time_to_live_limits_only_a_queue_that_discards_what_expires() {
        let with = |ttl| Settings { message_ttl: Some(ttl), ..Settings::default() };
        assert!(Capacity::of(&with(60_000), false).is_unlimited());
        assert_eq!(Capacity::of(&with(60_000), true).messages, Some(30));
        assert_eq!(Capacity::of(&with(100), true).messages, Some(1));
    }
}
