//! Finds the node of a cluster to which a replay has to send a queue's messages.
//!
//! A move puts a message on the queue that it names, and the broker then passes it on to another
//! node only if redistribution is on and the message has no group id. But a move can also name
//! another node's queue, as `<queue><node id>`. The cluster's bridge then carries the message
//! there.

use std::sync::Arc;

use foldhash::HashSet;
use serde_json::{Value as Json, json};

use super::node::NodeClient;
use crate::brokers::BrokerError;
use crate::brokers::artemis::connection::Link;
use crate::brokers::artemis::core::consumer::Received;
use crate::brokers::artemis::dlq::node::bridged_node;
use crate::brokers::artemis::{OWN_PREFIX, selector};
use crate::model::Name;
use crate::model::ids::is_uuid;
use crate::model::repair::QueueState;
use crate::protocols::core;
use crate::protocols::core::message::Value;
use crate::protocols::core::packet::TemporaryQueue;

/// The window for reading notifications: one small message for each of a queue's consumers on other
/// nodes.
const CONSUMER_WINDOW: usize = 1 << 20;

#[derive(Clone)]
pub enum TargetPath {
    Local {
        has_consumers: bool,
    },
    Remote(Remote),
    /// No message can be sent, for this reason. For example, the only consumers are on a node that
    /// no bridge leads to.
    Blocked(Name),
}

/// A queue on another node, which has a consumer.
#[derive(Clone)]
pub struct Remote {
    /// The name by which a move addresses the queue: `<queue><node id>`.
    pub binding: Name,
    pub node_id: String,
    /// `None` if the agent does not reach the node.
    pub node: Option<Arc<NodeClient>>,
    /// The store-and-forward queue in which messages wait for the bridge.
    pub bridge: QueueState,
    /// Without the bridge's own duplicate detection, the node discards a message whose
    /// `_AMQ_DUPL_ID` it has seen before.
    pub rejects_duplicate_ids: bool,
}

/// `listed` are all of the agent's nodes.
pub async fn find(
    local: &NodeClient,
    listed: &[Arc<NodeClient>],
    target: &QueueState,
    consumers_elsewhere: u64,
) -> Result<TargetPath, BrokerError> {
    let name = &target.name;
    let has_consumers = target.counters.consumers > 0;
    if has_consumers || !local.may_be_clustered() {
        return Ok(TargetPath::Local { has_consumers });
    }
    let bindings: Vec<String> =
        local.attribute(&format!("address.{}", target.address), "remoteQueueNames").await?;
    let mut node_ids: Vec<&str> = bindings
        .iter()
        .filter_map(|binding| binding.strip_prefix(&**name).filter(|rest| is_uuid(rest)))
        .collect();
    // The same node for each batch keeps the messages of a group together and in order.
    node_ids.sort_unstable();

    let mut blocked = None;
    let mut unlisted = Vec::new();
    for node_id in node_ids {
        let has_id = |node: &&Arc<NodeClient>| {
            node.connection.control().is_ok_and(|control| control.node_id == node_id)
        };
        let Some(node) = listed.iter().find(has_id) else {
            unlisted.push(node_id);
            continue;
        };
        if node.row(name).await?.is_none_or(|row| row.counters().consumers == 0) {
            continue;
        }
        match bridge_to(local, node_id).await? {
            Some(bridge) if bridge.counters.consumers > 0 => {
                return Ok(remote(local, name, bridge, Some(node.clone())).await);
            }
            Some(_) => {
                return Err(BrokerError::transient(format!("the consumer of {name} is on {}, and the cluster's bridge from {} to that node is down", node.connection.endpoint, local.connection.endpoint)).with_remedy("try again when it is up"));
            }
            None => blocked = Some(no_bridge(name)),
        }
    }

    if !unlisted.is_empty() {
        let Ok(link) = local.connection.link() else {
            return Ok(TargetPath::Blocked(
                format!("the queue {name} has no consumer on this node, and its consumers on unlisted nodes show only over Core").into(),
            ));
        };
        let consumed = bindings_with_consumers(&link, target, &unlisted).await;
        let consumed =
            consumed.map_err(|error| local.error(&error, "list other nodes' consumers"))?;
        for node_id in unlisted.iter().filter(|id| consumed.contains(&format!("{name}{id}"))) {
            match bridge_to(local, node_id).await? {
                Some(bridge) if bridge.counters.consumers > 0 => {
                    return Ok(remote(local, name, bridge, None).await);
                }
                // The broker remembers the consumers of a node that has gone down.
                Some(_) => {}
                None => blocked = Some(no_bridge(name)),
            }
        }
    }

    if consumers_elsewhere > 0 && local.connection.link().is_ok() {
        blocked = Some(no_bridge(name));
    }
    Ok(blocked.map_or(TargetPath::Local { has_consumers }, TargetPath::Blocked))
}

fn no_bridge(queue: &str) -> Name {
    format!(
        "the queue {queue} has consumers only on another node, and this node has no bridge to that queue; attach a consumer to this node"
    )
    .into()
}

async fn bridge_to(local: &NodeClient, node_id: &str) -> Result<Option<QueueState>, BrokerError> {
    let rows = local.bridges().await?;
    match rows.iter().find(|row| bridged_node(&row.name).is_some_and(|(_, id)| id == node_id)) {
        Some(row) => local.state_of(row).await.map(Some),
        None => Ok(None),
    }
}

async fn remote(
    local: &NodeClient,
    queue: &str,
    bridge: QueueState,
    node: Option<Arc<NodeClient>>,
) -> TargetPath {
    let (cluster, node_id) = bridged_node(&bridge.name).unwrap_or_default();
    let detects =
        local.attribute(&format!("clusterconnection.{cluster}"), "duplicateDetection").await;
    TargetPath::Remote(Remote {
        binding: format!("{queue}{node_id}").into(),
        node_id: node_id.to_owned(),
        node,
        rejects_duplicate_ids: detects != Ok(true),
        bridge,
    })
}

/// Returns the bindings of `target` on these nodes that have a consumer. No listing shows another
/// node's consumers. But on request a node sends all that it knows of them to a queue, as it does
/// for a node that joins the cluster.
async fn bindings_with_consumers(
    link: &Link,
    target: &QueueState,
    node_ids: &[&str],
) -> core::Result<HashSet<String>> {
    let bindings: Vec<String> = node_ids.iter().map(|id| format!("{}{id}", target.name)).collect();
    let of_queue = selector::is_one_of("_AMQ_ClusterName", bindings.iter().map(String::as_str));
    let filter = of_queue.map(|it| format!("_AMQ_NotifType = 'CONSUMER_CREATED' AND {it}"));
    let name = &format!("{OWN_PREFIX}consumers.{}", uuid::Uuid::new_v4());
    let address = &link.notification_address;
    let filter = filter.as_deref();
    let queue = TemporaryQueue { address, name, filter, is_multicast: true, ring_size: -1 };
    let mut consumer = link.browsing.subscribe(queue, CONSUMER_WINDOW).await?;
    let arguments = [json!(name), json!(target.address)];
    link.operation::<Json>("broker", "sendQueueInfoToQueue", &arguments).await?;

    let mut consumed = HashSet::default();
    loop {
        let Received::Message(arrival) = consumer.next_in_time().await? else { continue };
        consumer.settle();
        if arrival.message.property("_AMQ_RESET_QUEUE_DATA_COMPLETE").is_some() {
            return Ok(consumed);
        }
        consumed.extend(arrival.message.property("_AMQ_ClusterName").and_then(Value::text));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_store_and_forward_queue_names_its_cluster_and_node() {
        const NODE: &str = "5f0c9d2e-7b1a-1c3d-9e8f-0a1b2c3d4e5f";
        let queue = format!("$.artemis.internal.sf.my.cluster.{NODE}");
        assert_eq!(bridged_node(&queue), Some(("my.cluster", NODE)));
        assert_eq!(bridged_node("orders.sf.daily.reports"), None);
    }
}
