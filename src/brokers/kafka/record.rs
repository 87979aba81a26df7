//! One record, borrowed from the client that fetched it.

use smallvec::SmallVec;

use crate::model::Micros;

/// A name need not be UTF-8, and may repeat.
pub type Header<'a> = (&'a [u8], Option<&'a [u8]>);

/// So that an id shows its partition and offset: 200000000000007 is offset 7 of partition 2.
const OFFSETS_PER_PARTITION: i64 = 100_000_000_000_000;
const LONGEST_TOPIC: usize = 249;

#[derive(Clone, Debug, Default)]
pub struct Record<'a> {
    pub partition: i32,
    pub offset: i64,
    pub timestamp: Option<Micros>,
    /// The broker that stamped it, if its producer did not.
    pub stamped_by: Option<i32>,
    pub key: Option<&'a [u8]>,
    pub value: Option<&'a [u8]>,
    pub headers: SmallVec<[Header<'a>; 8]>,
}

impl<'a> Record<'a> {
    pub fn id(&self) -> i64 {
        let first = i64::from(self.partition).saturating_mul(OFFSETS_PER_PARTITION);
        first.saturating_add(self.offset)
    }

    /// In order, without the null ones.
    pub fn values(&self, name: &str) -> impl DoubleEndedIterator<Item = &'a [u8]> {
        let named = self.headers.iter().filter(move |(own, _)| *own == name.as_bytes());
        named.filter_map(|(_, value)| *value)
    }

    /// The last one, as Kafka's own clients take it.
    pub fn header(&self, name: &str) -> Option<&'a [u8]> {
        self.values(name).next_back()
    }

    pub fn text(&self, name: &str) -> Option<&'a str> {
        std::str::from_utf8(self.header(name)?).ok()
    }

    #[cfg(test)]
    pub fn with_headers(headers: &[(&'a str, &'a [u8])]) -> Self {
        let headers = headers.iter().map(|(name, value)| (name.as_bytes(), Some(*value)));
        Self { headers: headers.collect(), value: Some(b"body"), ..Self::default() }
    }
}

/// The partition and offset of an id.
pub fn place(id: i64) -> (i32, i64) {
    ((id / OFFSETS_PER_PARTITION) as i32, id % OFFSETS_PER_PARTITION)
}

/// Kafka's own topics are left out, as no application's message belongs there.
pub fn topic_name(bytes: &[u8]) -> Option<&str> {
    let is_legal = (1..=LONGEST_TOPIC).contains(&bytes.len())
        && bytes.iter().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(byte));
    let name = std::str::from_utf8(bytes).ok().filter(|_| is_legal)?;
    let is_own = ["__consumer_offsets", "__transaction_state", "__share_group_state", ".", ".."];
    (!is_own.contains(&name)).then_some(name)
}
