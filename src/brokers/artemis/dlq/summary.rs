//! A message's headers, as far as jobs need them.

use super::{filters, identity};
use crate::brokers::artemis::view::{EventContext, Fields};
use crate::clock;
use crate::model::conventions::Interpreter;
use crate::model::repair::{MessageSummary, Origin};
use crate::model::{Name, Timestamp};

const LONGEST_CAUSE: usize = 120;

/// Summarises a message, with the origin that its headers give. [`super::origins`] adds what only
/// the broker's settings show.
pub fn of(mut fields: Fields, node_hash: u64) -> MessageSummary {
    let id = fields.broker_id;
    let handle = filters::handle_of(&fields);
    let identity = Some(identity::of(&fields));
    let source = std::mem::take(&mut fields.origin);
    let cause: Option<Name> = match source.failure.as_deref().and_then(|text| text.lines().next()) {
        Some(text) => Some(text[..text.floor_char_boundary(LONGEST_CAUSE)].into()),
        None if source.address.is_some() && source.queue.is_none() => Some("NO_ROUTE".into()),
        None => None,
    };
    let sent_at = (fields.timestamp > 0).then(|| Timestamp::from_millis(fields.timestamp));
    fields.broker_id = source.broker_id.unwrap_or(id);
    let request = source.address.clone().filter(|_| fields.is_request());
    let request = request.map(|address| {
        let context = EventContext::queued(address, node_hash, clock::now());
        Box::new(fields.into_event(context, &Interpreter::default()))
    });
    MessageSummary {
        id,
        previous_id: source.broker_id,
        handle,
        identity,
        origin: Origin { address: source.address, queue: source.queue, cause },
        replay_to: None,
        sent_at,
        expired_at: source.expired_at.map(Timestamp::from_millis),
        request,
    }
}
