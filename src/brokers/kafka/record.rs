//! One record, borrowed from the client that fetched it.

use smallvec::SmallVec;

use crate::model::Timestamp;
pub use crate::model::conventions::record_view::topic_name;
use crate::model::conventions::record_view::{RecordHeader, RecordView};

/// So that an id shows its partition and offset: 200000000000007 is offset 7 of partition 2.
const OFFSETS_PER_PARTITION: i64 = 100_000_000_000_000;

#[derive(Clone, Debug, Default)]
pub struct Record<'a> {
    pub partition: i32,
    pub offset: i64,
    pub timestamp: Option<Timestamp>,
    /// The broker that stamped it, if its producer did not.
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

    pub fn view(&self) -> RecordView<'_> {
        RecordView { headers: &self.headers, timestamp: self.timestamp }
    }

    pub fn header(&self, name: &str) -> Option<&[u8]> {
        self.view().header(name)
    }

    #[cfg(test)]
    pub fn with_headers(headers: &[(&'a str, &'a [u8])]) -> Self {
        let headers = crate::model::conventions::record_view::listed(headers);
        Self { headers: headers.into(), value: Some(b"body"), ..Self::default() }
    }
}

/// The partition and offset of an id.
pub fn place(id: i64) -> (i32, i64) {
    ((id / OFFSETS_PER_PARTITION) as i32, id % OFFSETS_PER_PARTITION)
}
