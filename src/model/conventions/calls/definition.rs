//! The keys of a convention, as they are written.

use serde::Deserialize;

use super::condition::Condition;
use super::field::{Field, Source};
use super::one_or_many::OneOrMany;
use crate::model::Name;
use crate::model::call::ReplyIs;
use crate::model::conventions::Broker;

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

fn fields_of<'a>(conditions: &[&'a Conditions], sources: &[&'a Sources]) -> Vec<&'a Field> {
    let mut fields: Vec<&Field> =
        sources.iter().flat_map(|list| list.iter()).map(|source| &source.field).collect();
    for condition in conditions.iter().flat_map(|list| list.iter()) {
        condition.add_fields(&mut fields);
    }
    fields
}

impl RequestKeys {
    pub(super) fn fields(&self) -> Vec<&Field> {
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
    pub(super) fn fields(&self) -> Vec<&Field> {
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
