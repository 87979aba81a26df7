//! Dead letters in a topic, whose headers keep their order and may repeat.

use super::holders::{has_dead_letter_suffix, is_error_topic, is_likely_dead_letter_topic};
use super::{
    CONVENTIONS, Convention, Declared, FailureInfo, Integer, Order, OriginKind, Place, is_listed,
};
use crate::model::conventions::Headers;
use crate::model::message::Typed;

/// A convention by which a record may have been dead-lettered.
#[derive(Clone, Copy)]
enum Writer<'a> {
    Framework(&'static Convention),
    User(&'a Declared),
}

impl Writer<'_> {
    fn is_marker(self, name: &str) -> bool {
        match self {
            Self::Framework(Convention { origin: OriginKind::Topic { markers, .. }, .. }) => {
                is_listed(markers, name.as_bytes())
            }
            Self::Framework(_) => false,
            Self::User(declared) => declared.is_for_topics() && declared.reads(name.as_bytes()),
        }
    }

    fn prepends(self) -> bool {
        let Self::Framework(convention) = self else { return false };
        matches!(convention.origin, OriginKind::Topic { order: Order::Prepends, .. })
    }

    fn read(self, headers: &dyn Headers) -> Option<FailureInfo> {
        match self {
            Self::Framework(convention) => (convention.read)(headers, Place::default()),
            Self::User(declared) => declared.read_in_topic(headers),
        }
    }
}

/// The record's latest failure.
pub fn read(declared: &[Declared], headers: &dyn Headers) -> Option<FailureInfo> {
    latest(declared, headers).map(|(_, failure)| failure)
}

/// Each framework keeps a record's headers and adds its own. Of the frameworks that append, the one
/// whose markers come last wrote this dead letter, and of those that prepend, the first.
fn latest<'a>(
    declared: &'a [Declared],
    headers: &dyn Headers,
) -> Option<(Writer<'a>, FailureInfo)> {
    let writers =
        CONVENTIONS.iter().map(Writer::Framework).chain(declared.iter().map(Writer::User));
    let mut marked = Vec::new();
    headers.visit(&mut |name, _| {
        marked.extend(writers.clone().enumerate().filter(|(_, writer)| writer.is_marker(name)));
    });
    let first_to_read = |candidates: &mut dyn Iterator<Item = &(usize, Writer<'a>)>| {
        let mut tried = Vec::new();
        for (number, writer) in candidates {
            if !tried.contains(number) {
                tried.push(*number);
                if let Some(failure) = writer.read(headers) {
                    return Some((*writer, failure));
                }
            }
        }
        None
    };
    let appended = first_to_read(&mut marked.iter().rev().filter(|(_, it)| !it.prepends()));
    let prepended = first_to_read(&mut marked.iter().filter(|(_, it)| it.prepends()));
    match (appended, prepended) {
        (Some(appended), Some(prepended)) => Some(later(declared, appended, prepended)),
        (appended, prepended) => appended.or(prepended),
    }
}

/// Positions cannot order a framework that appends against one that prepends. But a failure in a
/// dead-letter topic came after the failure that put the record there. With no such sign the origin
/// is unknown, as a replay to the wrong topic would have a record handled twice.
fn later<'a>(
    declared: &[Declared],
    appended: (Writer<'a>, FailureInfo),
    prepended: (Writer<'a>, FailureInfo),
) -> (Writer<'a>, FailureInfo) {
    let is_second = |failure: &FailureInfo| {
        let topic = failure.origin.as_deref().unwrap_or_default();
        has_dead_letter_suffix(topic)
            || is_error_topic(declared, topic)
            || is_likely_dead_letter_topic(topic)
    };
    match (is_second(&appended.1), is_second(&prepended.1)) {
        (false, true) => prepended,
        (true, false) => appended,
        _ if appended.1.origin == prepended.1.origin => appended,
        _ => (appended.0, FailureInfo { cause: appended.1.cause, ..FailureInfo::default() }),
    }
}

/// How a record's headers change when it is sent to its origin for a fresh attempt.
pub struct ReplayEdit<'a> {
    writer: Option<Writer<'a>>,
    pub added: Vec<(&'static str, String)>,
}

impl<'a> ReplayEdit<'a> {
    /// Only the latest failure's headers are removed: an earlier framework's were part of the
    /// record that failed.
    pub fn of(declared: &'a [Declared], headers: &dyn Headers) -> Self {
        let writer = latest(declared, headers).map(|(writer, _)| writer);
        let added = match writer {
            Some(Writer::Framework(Convention {
                origin: OriginKind::Topic { reset, .. }, ..
            })) => reset(headers),
            _ => Vec::new(),
        };
        Self { writer, added }
    }

    pub fn removes(&self, name: &[u8]) -> bool {
        self.writer.is_some_and(|writer| match writer {
            Writer::Framework(convention) => is_listed(convention.adds, name),
            Writer::User(declared) => declared.adds(name),
        })
    }
}

/// The value of a header that a framework writes as a big-endian integer. Other programs write
/// digits under the same names.
pub fn integer(name: &str, value: &[u8]) -> Option<Typed> {
    let mut known = CONVENTIONS.iter().flat_map(|convention| match convention.origin {
        OriginKind::Topic { integers, .. } => integers,
        OriginKind::Queue | OriginKind::Envelope(_) => &[],
    });
    Some(match known.find(|(header, _)| *header == name)?.1 {
        _ if value.iter().all(u8::is_ascii_digit) => return None,
        Integer::Int => Typed::Int(i32::from_be_bytes(value.try_into().ok()?)),
        Integer::Long => Typed::Long(i64::from_be_bytes(value.try_into().ok()?)),
    })
}
