//! What the conventions see of a Kafka record.

use crate::model::Timestamp;

const LONGEST_TOPIC: usize = 249;

/// A name need not be UTF-8, and may repeat.
pub type RecordHeader<'a> = (&'a [u8], Option<&'a [u8]>);

#[derive(Clone, Copy, Debug)]
pub struct RecordView<'a> {
    pub headers: &'a [RecordHeader<'a>],
    pub timestamp: Option<Timestamp>,
}

impl<'a> RecordView<'a> {
    /// In order, without the null ones.
    pub fn values(self, name: &str) -> impl DoubleEndedIterator<Item = &'a [u8]> {
        let named = self.headers.iter().filter(move |(own, _)| *own == name.as_bytes());
        named.filter_map(|(_, value)| *value)
    }

    /// The last one, as Kafka's own clients take it.
    pub fn header(self, name: &str) -> Option<&'a [u8]> {
        self.values(name).next_back()
    }

    pub fn text(self, name: &str) -> Option<&'a str> {
        std::str::from_utf8(self.header(name)?).ok()
    }

    #[cfg(test)]
    pub fn of(headers: &'a [RecordHeader<'a>]) -> Self {
        Self { headers, timestamp: None }
    }
}

#[cfg(test)]
pub fn listed<'a>(headers: &[(&'a str, &'a [u8])]) -> Vec<RecordHeader<'a>> {
    headers.iter().map(|(name, value)| (name.as_bytes(), Some(*value))).collect()
}

/// Kafka's own topics are left out, as no application's message belongs there.
pub fn topic_name(bytes: &[u8]) -> Option<&str> {
    let is_legal = (1..=LONGEST_TOPIC).contains(&bytes.len())
        && bytes.iter().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(byte));
    let name = std::str::from_utf8(bytes).ok().filter(|_| is_legal)?;
    let is_own = ["__consumer_offsets", "__transaction_state", "__share_group_state", ".", ".."];
    (!is_own.contains(&name)).then_some(name)
}
