//! Dead letters in a topic, whose headers keep their order and may repeat.

use super::{CONVENTIONS, Convention, FailureInfo, Integer, OriginKind, is_listed};
use crate::model::conventions::Headers;
use crate::model::message::Typed;

const DEAD_LETTER_SUFFIXES: [&str; 6] = ["-dlt", ".dlt", "_dlt", "-dlq", ".dlq", "_dlq"];

/// The record's latest failure.
pub fn read(headers: &dyn Headers) -> Option<FailureInfo> {
    latest(headers).map(|(_, failure)| failure)
}

/// Each framework keeps a record's headers and appends its own, so the framework whose markers come
/// last wrote this dead letter.
fn latest(headers: &dyn Headers) -> Option<(&'static Convention, FailureInfo)> {
    let mut last_marker = [None; CONVENTIONS.len()];
    let mut position = 0;
    headers.visit(&mut |name, _| {
        position += 1;
        for (convention, last) in CONVENTIONS.iter().zip(&mut last_marker) {
            if let OriginKind::Topic { markers, .. } = convention.origin
                && is_listed(markers, name.as_bytes())
            {
                *last = Some(position);
            }
        }
    });
    let marked = CONVENTIONS.iter().zip(last_marker).filter_map(|(convention, last)| {
        Some((last?, convention, (convention.read)(headers, "")?))
    });
    let (_, convention, failure) = marked.max_by_key(|(position, ..)| *position)?;
    Some((convention, failure))
}

/// How a record's headers change when it is sent to its origin for a fresh attempt.
#[derive(Default)]
pub struct ReplayEdit {
    removed: &'static [&'static str],
    pub added: Vec<(&'static str, String)>,
}

impl ReplayEdit {
    /// Only the latest failure's headers are removed: an earlier framework's were part of the
    /// record that failed.
    pub fn of(headers: &dyn Headers) -> Self {
        match latest(headers) {
            Some((Convention { adds, origin: OriginKind::Topic { reset, .. }, .. }, _)) => {
                Self { removed: adds, added: reset(headers) }
            }
            _ => Self::default(),
        }
    }

    pub fn removes(&self, name: &[u8]) -> bool {
        is_listed(self.removed, name)
    }
}

/// The value of a header that a framework writes as a big-endian integer.
pub fn integer(name: &str, value: &[u8]) -> Option<Typed> {
    let mut known = CONVENTIONS.iter().flat_map(|convention| match convention.origin {
        OriginKind::Topic { integers, .. } => integers,
        OriginKind::Queue => &[],
    });
    Some(match known.find(|(header, _)| *header == name)?.1 {
        Integer::Int => Typed::Int(i32::from_be_bytes(value.try_into().ok()?)),
        Integer::Long => Typed::Long(i64::from_be_bytes(value.try_into().ok()?)),
    })
}

pub fn has_dead_letter_name(topic: &str) -> bool {
    let name = topic.to_ascii_lowercase();
    DEAD_LETTER_SUFFIXES.iter().any(|suffix| name.ends_with(suffix))
}

/// Spring Kafka still works on the records in a retry topic, so they are not dead letters.
pub fn has_retry_name(topic: &str) -> bool {
    topic.trim_end_matches(|it: char| it.is_ascii_digit() || it == '-').ends_with("-retry")
}
