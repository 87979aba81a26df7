//! Decides whether a queue may be read at all. To read a message is to take it and give it back.

use serde_json::json;

use crate::brokers::Fault;
use crate::brokers::rabbitmq::catalog::{self, Policy, Queue};
use crate::brokers::rabbitmq::management::Management;
use crate::brokers::rabbitmq::rights::quoted;
use crate::model::plural::counted;
use crate::model::text::printable;

const LIMIT: &str = "delivery-limit";

/// `count` is for the refusal.
pub async fn check(management: &Management, queue: &Queue, count: u64) -> Result<(), Fault> {
    let name = printable(&queue.name);
    if queue.is_stream() {
        return Err(Fault::input(format!(
            "{name} is a stream, from which nothing can be taken; `brokerscope messages browse` reads it"
        )));
    }
    if queue.exclusive {
        return Err(Fault::input(format!(
            "{name} is exclusive, so only the connection that made it can read it"
        )));
    }
    if queue.is_classic() {
        return Ok(());
    }
    if has_single_consumer(queue) {
        return Err(Fault::setup(format!(
            "{name} holds {count}, but has a single active consumer, whose place a read could take; read it with that consumer",
            count = counted(count, "message")
        )));
    }
    let is_unlimited = |queue: &Queue| {
        queue.delivery_limit == "unlimited"
            || queue.delivery_limit.as_i64().is_some_and(|limit| limit < 0)
    };
    if !is_unlimited(queue) {
        let policy = catalog::policy(management, "policies", queue.policy.as_deref()).await?;
        return Err(Fault::setup(format!(
            "{name} holds {count}, but is not read: it has a delivery limit, each read would count towards that, and the broker discards a message that reaches it; {}",
            remedy(&management.vhost, queue, policy),
            count = counted(count, "message")
        )));
    }
    // A policy reaches the queue a little after it is set.
    if queue.argument(LIMIT).is_none()
        && !is_unlimited(&catalog::reported(management, &queue.name).await?)
    {
        return Err(Fault::outage(format!(
            "{name} has not yet reported that its delivery limit is lifted; try again in a few seconds"
        )));
    }
    Ok(())
}

pub fn has_single_consumer(queue: &Queue) -> bool {
    queue.argument("single-active-consumer").is_some_and(|flag| *flag == true)
}

/// Only one policy applies to a queue, so ours repeats the one that it has.
fn remedy(vhost: &str, queue: &Queue, current: Option<Policy>) -> String {
    if queue.argument(LIMIT).is_some_and(|limit| limit.as_u64().is_some()) {
        return "no policy can lift the queue's own x-delivery-limit, so move its messages with a shovel to a queue that has x-delivery-limit = -1".to_owned();
    }
    let Policy { priority, mut definition, .. } = current.unwrap_or_default();
    definition.insert(LIMIT.to_owned(), json!(-1));
    let pattern: String = queue
        .name
        .chars()
        .flat_map(|it| it.is_ascii_punctuation().then_some('\\').into_iter().chain([it]))
        .collect();
    let operator = queue
        .operator_policy
        .as_ref()
        .map(|name| format!("see that the operator policy {} sets none, then ", quoted(name)));
    format!(
        "{}lift it for good (RabbitMQ 4.0 or later) with: rabbitmqctl set_policy -p {} --apply-to quorum_queues --priority {} {} {} {}",
        operator.unwrap_or_default(),
        quoted(vhost),
        priority.saturating_add(1),
        quoted(&format!("keep-{}", queue.name)),
        quoted(&format!("^{pattern}$")),
        quoted(&json!(definition).to_string()),
    )
}
