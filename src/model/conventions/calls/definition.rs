//! The keys of a convention, and the checks that they make sense together.

use serde::Deserialize;

use super::condition::Condition;
use super::field::{Field, Source};
use super::one_or_many::OneOrMany;
use super::reader;
use crate::model::Name;
use crate::model::call::{Outcome, ReplyIs};
use crate::model::conventions::Broker;
use crate::model::conventions::body::Pointer;

/// Holds if all of its conditions hold. An empty list is a key that is not set, and never holds.
type Conditions = OneOrMany<Condition>;
/// The first of these that a message has counts.
type Sources = OneOrMany<Source>;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Definition {
    pub name: Name,
    /// Empty for every broker.
    #[serde(default)]
    pub brokers: OneOrMany<Broker>,
    pub request: RequestKeys,
    #[serde(default)]
    pub reply: ReplyKeys,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct RequestKeys {
    /// Recognises the framework's requests. Without it, only a route can name the convention.
    pub when: Conditions,
    pub one_way: Conditions,
    /// What a reply quotes, if that is not the protocol's own correlation id or message id.
    pub id: Sources,
    /// The flow's correlation id, if that is not `id`.
    pub shown_id: Sources,
    pub reply_to: Sources,
    pub fault_to: Sources,
    pub reply_partition: Sources,
    pub operation: Sources,
    pub requester: Sources,
    pub responder: Sources,
    /// In milliseconds. `None` leaves it to the message's time to live.
    pub timeout: Option<Sources>,
    pub due: Sources,
    /// The number of retries so far. All attempts with one id are then one call.
    pub attempt: Sources,
    pub reply_is: Option<ReplyIs>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ReplyKeys {
    /// Recognises the framework's replies. Without it, any reply is read by its request's
    /// convention.
    pub when: Conditions,
    pub id: Sources,
    pub error: Conditions,
    pub error_type: Sources,
    /// If set, a reply that is none of the three outcomes is unreadable. If not, it is a success.
    pub success: Conditions,
    pub progress: Conditions,
    pub responder: Sources,
    /// The caller may collect its reply much later, or never.
    pub may_wait: bool,
    /// A reply names a reply address too, which asks for nothing.
    pub is_never_request: bool,
}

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

fn fields_of<'a>(conditions: &[&'a Conditions], sources: &[&'a Sources]) -> Vec<&'a Field> {
    let mut fields: Vec<&Field> =
        sources.iter().flat_map(|list| list.iter()).map(|source| &source.field).collect();
    for condition in conditions.iter().flat_map(|list| list.iter()) {
        condition.add_fields(&mut fields);
    }
    fields
}

impl RequestKeys {
    fn fields(&self) -> Vec<&Field> {
        let mut sources = vec![
            &self.id,
            &self.shown_id,
            &self.reply_to,
            &self.fault_to,
            &self.reply_partition,
            &self.operation,
            &self.requester,
            &self.responder,
            &self.due,
            &self.attempt,
        ];
        sources.extend(&self.timeout);
        fields_of(&[&self.when, &self.one_way], &sources)
    }
}

impl ReplyKeys {
    fn fields(&self) -> Vec<&Field> {
        fields_of(
            &[&self.when, &self.error, &self.success, &self.progress],
            &[&self.id, &self.error_type, &self.responder],
        )
    }

    /// Whether a reply says anything but its id.
    pub fn has_reading(&self) -> bool {
        [&self.error, &self.success, &self.progress].iter().any(|it| !it.is_empty())
            || !self.responder.is_empty()
    }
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
