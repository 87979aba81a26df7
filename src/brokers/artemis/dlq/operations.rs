//! The management operations that move, remove and expire messages.
//!
//! A replay is a move to the origin queue. The broker's own retry takes no filter before 2.50,
//! counts messages that it did not move, and can reach every subscription of an address.

use serde_json::json;

use super::calls::Call;
use crate::brokers::artemis::control::Control;
use crate::protocols::core;

const MOVE: &str = "moveMessages(int,java.lang.String,java.lang.String,boolean,int)";
const MOVE_ONE: &str = "moveMessage(long,java.lang.String)";
const FLUSH_LIMIT: u32 = 500;

#[derive(Clone, Copy, Debug)]
pub enum Operation<'a> {
    MoveTo(&'a str),
    /// Only for a call by id. With a filter the broker's removal takes no count: it would load a
    /// paged queue whole, and take a twin that has just arrived.
    RemoveOne,
    Expire,
}

/// Returns the number of messages that the broker acted on.
pub async fn call(
    control: &Control,
    queue: &str,
    operation: Operation<'_>,
    call: &Call<'_>,
) -> core::Result<u64> {
    let resource = &format!("queue.{queue}");
    let id = json!(call.ids[0]);
    let (by_id, arguments) = match (operation, &call.filter) {
        (Operation::MoveTo(target), Some(filter)) => {
            let reject_duplicates = false;
            let arguments = [
                json!(FLUSH_LIMIT),
                json!(filter),
                json!(target),
                json!(reject_duplicates),
                json!(call.ids.len()),
            ];
            return control.operation(resource, MOVE, &arguments).await;
        }
        (Operation::Expire, Some(filter)) => {
            return control.operation(resource, "expireMessages", &[json!(filter)]).await;
        }
        (Operation::MoveTo(target), None) => (MOVE_ONE, vec![id, json!(target)]),
        (Operation::Expire, None) => ("expireMessage", vec![id]),
        (Operation::RemoveOne, _) => ("removeMessage", vec![id]),
    };
    control.operation::<bool>(resource, by_id, &arguments).await.map(u64::from)
}
