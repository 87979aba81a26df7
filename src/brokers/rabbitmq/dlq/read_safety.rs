//! Decides whether a queue may be read at all, given that a read takes each message and requeues
//! it.

use serde_json::Value as Json;

use crate::brokers::BrokerError;
use crate::brokers::rabbitmq::catalog::{self, Queue};
use crate::brokers::rabbitmq::lookup::Lookup;
use crate::brokers::rabbitmq::names;
use crate::brokers::rabbitmq::permissions::quoted;
use crate::brokers::rabbitmq::policies::Policies;
use crate::model::Name;
use crate::model::explain::plural::counted;
use crate::model::text::printable;

/// The name of the holding queue, if `queue` is one on which no message may be requeued.
pub fn holding_queue(queue: &Queue) -> Option<Name> {
    let is_harmful = queue.settings.delivery_limit.is_some() || queue.settings.delays_returns;
    is_harmful.then(|| names::holding_queue(&queue.name))
}

pub fn has_single_consumer(queue: &Queue) -> bool {
    queue.argument("single-active-consumer").is_some_and(|flag| *flag == true)
}

/// Whether any message can be taken from a queue.
pub fn check_takeable(queue: &Queue) -> Result<(), BrokerError> {
    let name = printable(&queue.name);
    if queue.is_stream() {
        Err(BrokerError::input(format!("{name} is a stream, from which nothing can be taken"))
            .with_remedy("`brokerscope messages browse` reads it"))
    } else if queue.exclusive {
        Err(BrokerError::input(format!(
            "{name} is exclusive, so only the connection that made it can read it"
        )))
    } else if !queue.is_classic() && has_single_consumer(queue) {
        Err(BrokerError::config(format!(
            "{name} has a single active consumer, whose place a read could take"
        ))
        .with_remedy("read it with that consumer"))
    } else {
        Ok(())
    }
}

/// The error for a read of a queue that needs a holding queue. `count` is the queue's depth.
pub fn refusal(queue: &Queue, holding_queue: &str, count: u64) -> BrokerError {
    let cause = match queue.settings.delivery_limit {
        Some(_) => {
            "it has a delivery limit, each read would count towards that, and the broker discards a message that reaches it"
        }
        None => "its delayed retry would hide each message that is read",
    };
    BrokerError::config(format!("{} holds {}, but is not read: {cause}", printable(&queue.name), counted(count, "message"))).with_remedy(format!("a replay, move or purge of all of it works as it is, and to browse, group or select, first run: brokerscope messages move {queue} --to {} --confirm {queue}", quoted(holding_queue), queue = quoted(&queue.name)))
}

/// The error for a job that would take from the head of a queue that may hold AMQP 1.0 messages.
pub fn amqp10_refusal(queue: &Queue) -> BrokerError {
    BrokerError::input(format!("{} may hold AMQP 1.0 messages, as an application here speaks that protocol, and its delivery limit forbids the read that finds those that a copy would change", printable(&queue.name))).with_remedy("set `delivery-limit` to -1 in its policy, or move the messages with an AMQP 1.0 shovel")
}

/// Checks that a quorum queue itself reports no delivery limit. A policy that lifts the default
/// limit reaches the queue a little after the policy is set.
pub async fn check_limit_is_lifted(lookup: &Lookup, queue: &Queue) -> Result<(), BrokerError> {
    if queue.is_classic()
        || queue.argument("delivery-limit").is_some()
        || !lookup.policies().await?.has_default_delivery_limit
    {
        return Ok(());
    }
    let limit = catalog::reported(&lookup.management, &queue.name).await?.delivery_limit;
    if limit == "unlimited" || Json::as_i64(&limit).is_some_and(|limit| limit < 0) {
        return Ok(());
    }
    Err(BrokerError::transient(format!(
        "{} has not yet reported that its delivery limit is lifted",
        printable(&queue.name)
    ))
    .with_remedy("try again in a few seconds"))
}

/// Checks that a holding queue would keep every message. `existing` is `None` until the holding
/// queue is first needed.
pub fn check_holding_queue(
    name: &Name,
    existing: Option<&Queue>,
    policies: &Policies,
    vhost: &str,
) -> Result<(), BrokerError> {
    let planned = Queue { name: name.clone(), r#type: "classic".to_owned(), ..Queue::default() };
    let queue = existing.unwrap_or(&planned);
    if !policies.settings(queue).can_discard() {
        return Ok(());
    }
    let name = printable(name);
    let kinds = [("set_policy", &policies.users), ("set_operator_policy", &policies.operators)];
    let commands = kinds.into_iter().filter_map(|(command, of_kind)| {
        let alone = Policies { users: of_kind.clone(), ..Policies::default() };
        let highest = of_kind.iter().map(|policy| policy.priority).max()?;
        alone.settings(&planned).can_discard().then(|| format!(
            r#"rabbitmqctl {command} -p {} --apply-to classic_queues --priority {} brokerscope.holding '^brokerscope\.holding\.' '{{"queue-version":2}}'"#,
            quoted(vhost),
            highest.saturating_add(1),
        ))
    });
    let remedy = match commands.collect::<Vec<_>>().join(" && ") {
        commands if commands.is_empty() => "empty it and delete it".to_owned(),
        commands => format!(
            r#"in the management UI, add a policy for ^brokerscope\.holding\. that sets only queue-version 2, of the same kind as the one that limits it and with a higher priority, or exempt it with: {commands}"#
        ),
    };
    Err(BrokerError::config(format!("the holding queue {name} would have a time to live, a length limit or an expiry, and so could lose messages")).with_remedy(remedy))
}
