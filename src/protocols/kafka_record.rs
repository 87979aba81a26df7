//! One Kafka record, borrowed from the client that fetched it, and its [`MessageView`].

use smallvec::SmallVec;

use crate::model::conventions::dead_letters::names::topic_name;
use crate::model::conventions::{Broker, HeaderValue, Headers, MessageView};
use crate::model::flow::{ReplyKind, ReplyTo};
use crate::model::{Name, Timestamp};

/// A header's name and value. A name need not be UTF-8, and may repeat.
pub type RecordHeader<'a> = (&'a [u8], Option<&'a [u8]>);

/// A power of ten, so that a record's id shows its partition and offset: 200000000000007 is offset
/// 7 of partition 2.
const OFFSETS_PER_PARTITION: i64 = 100_000_000_000_000;

#[derive(Clone, Debug, Default)]
pub struct Record<'a> {
    pub partition: i32,
    pub offset: i64,
    pub timestamp: Option<Timestamp>,
    /// The broker that set the timestamp, if the producer did not.
    pub stamped_by: Option<i32>,
    pub key: Option<&'a [u8]>,
    pub value: Option<&'a [u8]>,
    pub headers: SmallVec<[RecordHeader<'a>; 8]>,
}

impl<'a> Record<'a> {
    pub fn id(&self) -> i64 {
        let first = i64::from(self.partition).saturating_mul(OFFSETS_PER_PARTITION);
        first.saturating_add(self.offset)
    }

    /// The last non-null value of the header `name`, as Kafka's own clients take it.
    pub fn header(&self, name: &str) -> Option<&'a [u8]> {
        let mut named = self.headers.iter().filter(|(own, _)| *own == name.as_bytes());
        named.rfind(|(_, value)| value.is_some())?.1
    }

    #[cfg(test)]
    pub fn with_headers(headers: &[(&'a str, &'a [u8])]) -> Self {
        let headers = headers.iter().map(|(name, value)| (name.as_bytes(), Some(*value))).collect();
        Self { headers, value: Some(b"body"), ..Self::default() }
    }
}

/// Splits a [`Record::id`] into its partition and offset.
pub fn place(id: i64) -> (i32, i64) {
    ((id / OFFSETS_PER_PARTITION) as i32, id % OFFSETS_PER_PARTITION)
}

impl Headers for Record<'_> {
    fn get(&self, name: &str) -> Option<HeaderValue<'_>> {
        self.header(name).map(HeaderValue::Bytes)
    }

    fn visit<'a>(&'a self, visit: &mut dyn FnMut(&'a str, HeaderValue<'a>)) {
        for (name, value) in &self.headers {
            if let Ok(name) = std::str::from_utf8(name) {
                visit(name, value.map_or(HeaderValue::Other, HeaderValue::Bytes));
            }
        }
    }
}

pub struct RecordView<'a, 'data> {
    pub record: &'a Record<'data>,
    /// The one reply topic that the record's route declares, if it declares just one.
    pub declared_reply_topic: Option<&'a Name>,
}

impl MessageView for RecordView<'_, '_> {
    const BROKER: Broker = Broker::Kafka;

    fn headers(&self) -> &dyn Headers {
        self.record
    }

    fn reply_address(&self, name: &[u8]) -> Option<ReplyTo> {
        let address = topic_name(name)?.into();
        Some(ReplyTo { kind: ReplyKind::Topic, address })
    }

    fn body(&self) -> Option<&[u8]> {
        self.record.value
    }

    fn implied_reply_to(&self) -> Option<ReplyTo> {
        Some(ReplyTo { kind: ReplyKind::Topic, address: self.declared_reply_topic?.clone() })
    }
}
