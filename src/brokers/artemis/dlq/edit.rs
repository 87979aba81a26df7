//! Replays one message with changes.
//!
//! The broker moves a message only as it is. So the edited copy is sent as a new message, and the
//! original is removed once the target has counted the copy. A crash between the two leaves both.

use std::ops::ControlFlow;

use super::calls::Call;
use super::operations::{self, Operation};
use super::routes::TargetPath;
use super::{ArtemisDlq, filters, part};
use crate::brokers::BrokerError;
use crate::brokers::repair::{Batch, Journal, Transports, count_arrivals};
use crate::model::message::Message;
use crate::model::repair::{Action, Changes, ItemOutcome, MessageSummary, NOT_ARCHIVED, ScanEnd};

/// Prefixes of the headers and AMQP annotations that the broker adds to a dead letter.
const FAILURE_HEADERS: [&str; 5] = [
    "_AMQ_ORIG_",
    "_AMQ_ACTUAL_EXPIRY",
    "x-opt-ORIG-",
    "x-opt-ACTUAL-EXPIRY",
    "dlqDeliveryFailureCause",
];
const FILTERED: &str =
    "its queue has a filter, which might discard a copy with other headers; edit only the body";
const NOT_COUNTED: &str = "the broker took the edited copy, but the target has not counted it";
const TAKEN: &str = "the edited copy was sent, but something else has taken the original meanwhile";

pub async fn replay(
    dlq: &ArtemisDlq,
    batch: &Batch<'_>,
    changes: &Changes,
    journal: &mut dyn Journal,
) -> Result<(), BrokerError> {
    for item in batch.items {
        let mut original = None;
        let mut visit = |(summary, message): (MessageSummary, Message)| {
            original = (summary.id == item.id && part::is_item(item, &summary)).then_some(message);
            if original.is_some() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        };
        let filter = filters::covering(item.handle.as_deref());
        let end =
            dlq.node().scanner.messages(&batch.source.name, filter.as_deref(), &mut visit).await?;
        let outcome = match (original, &item.target, end) {
            (Some(original), Some(target), _) if !original.body_truncated => {
                journal.archive(item.id, &original)?;
                send_copy(dlq, batch, (item.id, target), copy_of(original, changes), journal)
                    .await?
            }
            (Some(_), ..) => ItemOutcome::Skipped(NOT_ARCHIVED.into()),
            (None, _, ScanEnd::Complete) => ItemOutcome::Gone,
            (None, _, ScanEnd::Partial(why)) => ItemOutcome::Deferred(why.into()),
        };
        journal.record(item.id, outcome);
    }
    Ok(())
}

/// Like a moved message, the copy has no expiration.
fn copy_of(mut original: Message, changes: &Changes) -> Message {
    let is_kept = |name: &str| !FAILURE_HEADERS.iter().any(|prefix| name.starts_with(prefix));
    original.headers.retain(|header| is_kept(&header.name));
    original.properties.retain(|name, _| is_kept(name));
    changes.apply(Message { expires_at: None, ..original })
}

async fn send_copy(
    dlq: &ArtemisDlq,
    batch: &Batch<'_>,
    (id, target): (i64, &str),
    copy: Message,
    journal: &mut dyn Journal,
) -> Result<ItemOutcome, BrokerError> {
    let node = match dlq.checked(Action::Replay, target).map(|checked| checked.route) {
        Some(TargetPath::Blocked(reason)) => return Ok(ItemOutcome::Deferred(reason)),
        Some(TargetPath::Remote(remote)) => remote.node.unwrap_or(dlq.0.node.clone()),
        _ => dlq.0.node.clone(),
    };
    let Some(before) = node.row(target).await? else {
        return Ok(ItemOutcome::Deferred(format!("the queue {target} does not exist").into()));
    };
    if !before.filter.is_empty() && batch.changes.is_some_and(Changes::has_header_changes) {
        return Ok(ItemOutcome::Skipped(FILTERED.into()));
    }
    let state = before.state();
    let transport = node.connection.choose(&state, 0)?;
    let control = dlq.node().connection.control()?;

    journal.begin(&[id]).await?;
    transport.send(&state, &copy).await?;
    if count_arrivals(&state, 1, || node.queue(target)).await? == 0 {
        return Ok(ItemOutcome::InDoubt(NOT_COUNTED.into()));
    }
    let call = Call { target: None, ids: vec![id], filter: None };
    match operations::call(&control, &batch.source.name, Operation::RemoveOne, &call).await {
        Ok(0) => Ok(ItemOutcome::InDoubt(TAKEN.into())),
        Ok(_) => Ok(ItemOutcome::Done),
        Err(error) => Err(dlq.node().error(&error, "remove the original of an edited message")),
    }
}
