//! The warnings and refusals that a queue's settings and paging state cause for a job.

use super::node::NodeClient;
use crate::brokers::BrokerError;
use crate::brokers::repair::Limits;
use crate::model::explain::plural::agreeing;
use crate::model::repair::{Action, QueueState};

/// A message takes more of the heap than it does on disk.
const MEMORY_FACTOR: u64 = 2;

pub async fn find(
    node: &NodeClient,
    queue: &QueueState,
    action: Action,
    passed_over: u64,
) -> Result<Limits, BrokerError> {
    let settings = node.settings_of(&queue.address).await?;
    let mut warnings = Vec::new();
    if node.is_paging(&queue.address).await? {
        warnings.extend(check_paging_load(node, queue, passed_over).await?);
        if action == Action::Expire {
            warnings.push(
                "the broker expires only messages that are in its memory, so paged ones may be skipped".to_owned(),
            );
        }
    }
    if action == Action::Expire && settings.expires_to().is_none_or(|it| *it == *queue.address) {
        warnings.push(
            "the queue has no expiry address but its own, so the broker discards these messages or leaves them".to_owned(),
        );
    }
    if !action.may_destroy() {
        warnings.push(
            "each message gets a new broker id, loses its expiration, and bypasses its new queue's filter and diverts".to_owned(),
        );
    }
    if settings.limits_message_count() {
        warnings.push(
            "the address has max-size-messages, and each AMQP message that was previewed counts towards that until the broker restarts".to_owned(),
        );
    }
    Ok(Limits { warnings, can_archive: node.connection.link().is_ok() })
}

/// The broker loads each paged message that it passes over. Refuses a job for which that would take
/// more than half of the broker's free memory, and returns a warning for any other that loads some.
async fn check_paging_load(
    node: &NodeClient,
    queue: &QueueState,
    passed_over: u64,
) -> Result<Option<String>, BrokerError> {
    if passed_over == 0 {
        return Ok(None);
    }
    let bytes: u64 = node.attribute(&format!("queue.{}", queue.name), "persistentSize").await?;
    let most: i64 = node.attribute("broker", "globalMaxSize").await?;
    let used: i64 = node.attribute("broker", "addressMemoryUsage").await?;
    let each = bytes / queue.counters.depth.max(1);
    let needed = each.saturating_mul(passed_over).saturating_mul(MEMORY_FACTOR);
    let megabytes = needed.div_ceil(1_000_000);
    if most > 0 && needed > most.saturating_sub(used).max(0).cast_unsigned() / 2 {
        return Err(BrokerError::input(format!("{} is paged to disk, and to get past the messages that stay the broker would load about {megabytes} MB \
             of them, more than half its free global-max-size", queue.name)).with_remedy("select from the head of the queue, with a limit and no filter or group, or raise that"));
    }
    let staying = agreeing(passed_over, "message that stays", "messages that stay");
    Ok(Some(format!(
        "the queue is paged to disk: the broker may load up to {staying}, about {megabytes} MB, into its memory"
    )))
}
