//! A convention whose keys have been checked, and what it says about a request or a reply.

use std::borrow::Cow;

use super::definition::{Definition, ReplyKeys, RequestKeys};
use super::field::Field;
use super::reader::{self, Reader, parse};
use crate::model::call::{Outcome, Reading, RequestDetails};
use crate::model::conventions::body::Pointer;
use crate::model::conventions::{Broker, MessageView};
use crate::model::text::show_binary;
use crate::model::{Name, Timestamp};

/// In bytes, for an operation, a service or an error's type.
const LONGEST_LABEL: usize = 200;

/// A definition that has been checked, with what is worked out from it once.
#[derive(Debug, PartialEq)]
pub struct Convention {
    pub name: Name,
    brokers: Vec<Broker>,
    pub request: RequestKeys,
    pub reply: ReplyKeys,
    /// The values that each side reads from a JSON body, so that one pass finds them all.
    pub request_pointers: Vec<Pointer>,
    pub reply_pointers: Vec<Pointer>,
    /// The outcome of a reply that has none of the headers, and whose body was not read.
    pub unmarked_outcome: Outcome,
    /// Only some replies are recognised, and the body of those is read.
    pub has_marked_bodies: bool,
}

fn pointers(fields: Vec<&Field>) -> Vec<Pointer> {
    let mut pointers = Vec::new();
    for field in fields {
        if let Field::Body(pointer) = field
            && !pointers.contains(pointer)
        {
            pointers.push(pointer.clone());
        }
    }
    pointers
}

impl Convention {
    /// The error is the key at fault, and the cause with its remedy.
    pub fn new(definition: Definition) -> Result<Self, (&'static str, &'static str)> {
        let Definition { name, brokers, request, reply } = definition;
        let has_no_own_fields = *brokers == [Broker::Kafka];
        let problems = [
            (
                request.id.is_empty() && !reply.id.is_empty(),
                "request.id",
                "`reply.id` is set, so also give the field of the request that a reply quotes",
            ),
            (
                reply.id.is_empty() && request.id.iter().any(|it| !is_protocol_id(&it.field)),
                "reply.id",
                "give the field in which a reply quotes `request.id`, such as \"correlation_id\"",
            ),
            (
                has_no_own_fields && request.id.is_empty(),
                "request.id",
                "a Kafka record has no id of its own: give the field that holds one",
            ),
            (
                reply.error.is_empty() && !reply.error_type.is_empty(),
                "reply.error",
                "`error_type` is read only from errors, so give the condition that marks one",
            ),
            (
                reply.is_never_request && reply.when.is_empty(),
                "reply.when",
                "`is_never_request` needs the condition that tells a reply from a request",
            ),
        ];
        if let Some((_, key, problem)) = problems.into_iter().find(|(applies, ..)| *applies) {
            return Err((key, problem));
        }

        Ok(Self {
            name,
            brokers: brokers.0,
            request_pointers: pointers(request.fields()),
            reply_pointers: pointers(reply.fields()),
            has_marked_bodies: !reply.when.is_empty()
                && reply.fields().into_iter().any(Field::reads_body),
            unmarked_outcome: reader::unmarked_outcome(&reply),
            request,
            reply,
        })
    }

    pub fn request_details<M: MessageView>(&self, reader: &Reader<M>) -> RequestDetails {
        let keys = &self.request;
        let attempt = || reader.first(&keys.attempt, parse).unwrap_or(0);
        RequestDetails {
            convention: self.name.clone(),
            operation: reader.first(&keys.operation, label),
            requester: reader.first(&keys.requester, label),
            responder: reader.first(&keys.responder, label),
            fault_to: reader.reply_address(&keys.fault_to),
            reply_partition: reader.first(&keys.reply_partition, partition),
            due: reader.first(&keys.due, instant),
            attempt: (!keys.attempt.is_empty()).then(attempt),
            reply_is: keys.reply_is,
            reply_may_wait: self.reply.may_wait,
            unmarked_outcome: self.unmarked_outcome,
        }
    }

    /// Returns `None` if the reply says no more than one with no marks, as most replies do.
    pub fn reading<M: MessageView>(&self, reader: &Reader<M>) -> Option<Reading> {
        let keys = &self.reply;
        let outcome = reader.outcome(keys).unwrap_or(Outcome::Unreadable);
        let responder = reader.first(&keys.responder, label);
        let is_error = outcome == Outcome::Error;
        // Another source may see the same reply without its body, and this reading must outweigh that.
        let is_from_body = self.has_marked_bodies;
        (is_error || is_from_body || outcome != self.unmarked_outcome || responder.is_some()).then(
            || Reading {
                convention: self.name.clone(),
                is_marked: !keys.when.is_empty(),
                outcome,
                error_type: is_error.then(|| reader.first(&keys.error_type, error_type)).flatten(),
                responder,
            },
        )
    }

    pub fn applies_to(&self, broker: Broker) -> bool {
        self.brokers.is_empty() || self.brokers.contains(&broker)
    }

    fn fields(&self) -> impl Iterator<Item = &Field> {
        self.request.fields().into_iter().chain(self.reply.fields())
    }

    pub fn headers(&self) -> impl Iterator<Item = &str> {
        self.fields().filter_map(|field| match field {
            Field::Header(name) => Some(name.as_str()),
            _ => None,
        })
    }

    /// The headers that hold a call's id.
    pub fn id_headers(&self) -> impl Iterator<Item = &str> {
        self.request.id.iter().chain(&*self.reply.id).filter_map(|source| match &source.field {
            Field::Header(name) => Some(name.as_str()),
            _ => None,
        })
    }

    pub fn reads_body(&self) -> bool {
        self.fields().any(Field::reads_body)
    }

    /// Whether a reply quotes the request's message id, and not a correlation id.
    pub fn quotes_message_id(&self) -> bool {
        self.request.id.first().is_some_and(|source| source.field == Field::MessageId)
    }
}

fn is_protocol_id(field: &Field) -> bool {
    matches!(field, Field::CorrelationId | Field::MessageId)
}

/// Decimal text, or the four bytes of a Java `int`.
fn partition(bytes: &[u8]) -> Option<i32> {
    parse(bytes).or_else(|| bytes.try_into().ok().map(i32::from_be_bytes)).filter(|it| *it >= 0)
}

/// RFC 3339 text, or milliseconds since the epoch.
fn instant(bytes: &[u8]) -> Option<Timestamp> {
    let from_text = parse(bytes).map(|it: jiff::Timestamp| Timestamp(it.as_microsecond()));
    from_text.or_else(|| parse(bytes).map(Timestamp::from_millis))
}

fn label(bytes: &[u8]) -> Option<Name> {
    let text = std::str::from_utf8(bytes).map_or_else(|_| show_binary(bytes).into(), Cow::from);
    Some(text[..text.floor_char_boundary(LONGEST_LABEL)].into())
}

/// Accepts only what looks like a class or a code, because an error's text may hold a secret.
fn error_type(bytes: &[u8]) -> Option<Name> {
    let is_allowed = |it: char| it.is_alphanumeric() || "._$:+-`".contains(it);
    let text = std::str::from_utf8(bytes).ok()?;
    (text.len() <= LONGEST_LABEL && text.chars().all(is_allowed)).then(|| text.into())
}
