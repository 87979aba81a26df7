//! Moves, removes and expires a batch with one management operation.

use serde_json::{Value as Json, json};

use super::limits::is_paging;
use super::{OWN_PREFIX, batch_filter};
use crate::brokers::artemis::control::Control;
use crate::brokers::artemis::core;
use crate::model::repair::QueueState;
use crate::model::repair::{Action, Item};

const MOVE: &str = "moveMessages(int,java.lang.String,java.lang.String,boolean,int)";
const MOVE_ONE: &str = "moveMessage(long,java.lang.String)";
const REMOVE: &str = "removeMessages(java.lang.String)";
const FLUSH_LIMIT: u32 = 500;

/// A replay is a move to the origin queue. The broker's own retry takes no filter before 2.50,
/// counts messages that it did not move, and can reach every subscription of an address.
pub async fn act(
    control: &Control,
    queue: &QueueState,
    action: Action,
    batch: &[Item],
) -> core::Result<u64> {
    let resource = &format!("queue.{}", queue.name);
    let [first, ..] = batch else { return Ok(0) };
    let Some(filter) = batch_filter(batch) else {
        let (operation, arguments) = match (&first.target, action) {
            (Some(target), _) => (MOVE_ONE, vec![json!(first.id), json!(target)]),
            (None, Action::Expire) => ("expireMessage", vec![json!(first.id)]),
            (None, _) => ("removeMessage", vec![json!(first.id)]),
        };
        return control.operation::<bool>(resource, operation, &arguments).await.map(u64::from);
    };
    // The count makes the broker stop at the last one, instead of loading the rest from disk.
    let move_to = async |target: &str| {
        let reject_duplicates = false;
        let arguments = [
            json!(FLUSH_LIMIT),
            json!(filter),
            json!(target),
            json!(reject_duplicates),
            json!(batch.len()),
        ];
        control.operation(resource, MOVE, &arguments).await
    };
    match (&first.target, action) {
        (Some(target), _) => move_to(target).await,
        (None, Action::Expire) => {
            control.operation(resource, "expireMessages", &[json!(filter)]).await
        }
        (None, _) if !is_paging(control, queue).await? => {
            control.operation(resource, REMOVE, &[json!(filter)]).await
        }
        // A removal takes no count, and would load the whole queue. This queue discards what it gets.
        (None, _) => {
            let sink = format!("{OWN_PREFIX}discard.{}", uuid::Uuid::new_v4());
            let settings = json!({"name": sink, "address": sink, "routing-type": "ANYCAST", "durable": false, "purge-on-no-consumers": true, "auto-create-address": true});
            control
                .operation::<Json>(
                    "broker",
                    "createQueue(java.lang.String)",
                    &[settings.to_string().into()],
                )
                .await?;
            let moved = move_to(&sink).await;
            let _ = control
                .operation::<Json>(
                    "broker",
                    "deleteAddress(java.lang.String,boolean)",
                    &[json!(sink), json!(true)],
                )
                .await;
            moved
        }
    }
}
