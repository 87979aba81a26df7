//! A message's headers, as far as jobs need them.

use super::{filters, identity};
use crate::brokers::artemis::view::{EventContext, Fields};
use crate::clock;
use crate::model::Timestamp;
use crate::model::conventions::Interpreter;
use crate::model::conventions::dead_letters::error_text;
use crate::model::repair::{MessageSummary, Origin};

/// Summarises a message, with the origin that its headers give. [`super::origins`] adds what only
/// the broker's settings show.
pub fn of(mut fields: Fields, node_hash: u64) -> MessageSummary {
    let id = fields.broker_id;
    let handle = filters::handle_of(&fields);
    let identity = Some(identity::of(&fields));
    let source = std::mem::take(&mut fields.origin);
    let error_text = source.failure.as_deref().and_then(error_text::summarised);
    let is_unrouted = source.address.is_some() && source.queue.is_none();
    let cause = error_text.clone().or_else(|| is_unrouted.then(|| "NO_ROUTE".into()));
    let sent_at = (fields.timestamp > 0).then(|| Timestamp::from_millis(fields.timestamp));
    fields.broker_id = source.broker_id.unwrap_or(id);
    let request = source.address.clone().filter(|_| fields.is_request());
    let request = request.map(|address| {
        let context = EventContext::queued(address, node_hash, clock::now());
        Box::new(fields.into_event(context, &Interpreter::default()))
    });
    let mut origin = Origin { address: source.address, queue: source.queue, ..Origin::default() };
    origin.set_cause(cause.as_ref(), error_text.as_ref());
    MessageSummary {
        id,
        previous_id: source.broker_id,
        handle,
        identity,
        origin,
        sent_at,
        expired_at: source.expired_at.map(Timestamp::from_millis),
        error_text,
        request,
        ..MessageSummary::default()
    }
}
