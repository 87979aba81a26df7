//! What a job must know of a record to decide whether to copy it, and to which partition.

use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD as BASE64;
use serde::{Deserialize, Serialize};

use super::headers;
use super::partitioning::KeyHashes;
use crate::model::conventions::dead_letters::{Declared, FailureInfo, topics};
use crate::model::ids::hash;
use crate::model::repair::Item;
use crate::protocols::kafka_record::Record;

/// A record that a job may copy. This is stored as the item's handle, so that a target can be
/// checked without reading the source again.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Candidate {
    #[serde(skip)]
    pub id: i64,
    #[serde(skip)]
    pub identity: u64,
    pub key: Option<KeyHashes>,
    /// The record's size in bytes, before compression.
    pub size: u64,
    pub is_tombstone: bool,
    /// The record's earliest known timestamp, in microseconds.
    pub sent_at: Option<i64>,
    /// A hash of the name of the topic on which the record failed.
    origin_topic: Option<u32>,
    /// The record's partition and offset on the topic on which it failed.
    pub partition: Option<i32>,
    pub offset: Option<i64>,
}

fn topic_hash(topic: &str) -> u32 {
    hash(0, topic.as_bytes()) as u32
}

impl Candidate {
    pub fn of(declared: &[Declared], record: &Record) -> Self {
        Self::with_failure(record, &topics::read(declared, record).unwrap_or_default())
    }

    pub fn with_failure(record: &Record, failure: &FailureInfo) -> Self {
        let header_values = record.headers.iter().map(|(_, value)| *value);
        let parts = header_values.chain([record.key, record.value]).flatten();
        Self {
            id: record.id(),
            identity: identity(record),
            key: record.key.map(KeyHashes::of),
            size: parts.map(|part| part.len() as u64).sum(),
            is_tombstone: record.value.is_none(),
            sent_at: headers::first_timestamp(record, failure).map(|at| at.0),
            origin_topic: failure.origin.as_deref().map(topic_hash),
            partition: failure.partition.filter(|partition| *partition >= 0),
            offset: failure.offset.filter(|offset| *offset >= 0),
        }
    }

    pub fn to_handle(&self) -> Option<String> {
        postbag::to_slim_vec(self).ok().map(|bytes| BASE64.encode(bytes))
    }

    /// Decodes an item's handle. Returns `None` for an item of a job that an earlier release
    /// planned.
    pub fn of_item(item: &Item) -> Option<Self> {
        let stored: Self =
            postbag::from_slim_slice(&BASE64.decode(item.handle.as_ref()?).ok()?).ok()?;
        Some(Self { id: item.id, identity: item.identity?, ..stored })
    }

    /// Whether this is the record that the preview saw. A topic that is made again uses the same
    /// offsets for other records, which may even have the same key and value.
    pub fn is(&self, item: &Item) -> bool {
        item.id == self.id
            && item.identity == Some(self.identity)
            && Self::of_item(item).is_none_or(|previewed| previewed.sent_at == self.sent_at)
    }

    pub fn is_from(&self, topic: &str) -> bool {
        self.origin_topic == Some(topic_hash(topic))
    }

    /// Clears the original partition and offset unless the record failed on `target`, since those
    /// of another topic say nothing about `target`.
    pub fn relative_to(self, target: &str) -> Self {
        if self.is_from(target) { self } else { Self { partition: None, offset: None, ..self } }
    }
}

/// A hash of the record's key and value, and so the same for its copy and for any dead letter of
/// that copy.
pub fn identity(record: &Record) -> u64 {
    let parts = [record.key, record.value];
    parts.into_iter().fold(0, |scope, part| part.map_or(!scope, |bytes| hash(scope, bytes)))
}
