//! Finds tracing that is on while nothing reads the firehose. Needs only the tag `management`.

use futures_util::future::join_all;
use serde::Deserialize;
use serde_json::Value as Json;

use super::vhost::Vhost;
use super::{Switch, TRACE};
use crate::brokers::BrokerError;
use crate::brokers::rabbitmq::management::Management;
use crate::brokers::rabbitmq::permissions::quoted;
use crate::model::capture::tap::UnreadTap;

/// The most queues to check for consumers. Each costs a management call.
const MAX_QUEUES_ASKED: usize = 10;

#[derive(Deserialize)]
struct Binding {
    destination: String,
    destination_type: String,
}

pub async fn find(
    management: &Management,
    switch: &Switch,
) -> Result<Option<UnreadTap>, BrokerError> {
    let name = &management.vhost;
    let nodes = join_all(management.management_apis.iter().map(|it| Vhost::read(it, name))).await;
    let is_tracing = nodes.into_iter().flatten().flatten().any(|vhost| vhost.tracing);
    if !is_tracing || switch.has_other_reader(None).await? {
        return Ok(None);
    }
    // Only an administrator can read the note that says that an agent turned tracing on.
    let is_ours = management.facts().await?.is_administrator() && !switch.noted().await?.is_empty();
    if !is_ours && has_consumer(management).await? {
        return Ok(None);
    }
    let name = quoted(name);
    Ok(Some(UnreadTap {
        address: TRACE.exchange.into(),
        message: format!(
            "tracing is on in virtual host {name} and no agent reads it, as after an agent was killed, so the broker still copies every message"
        ),
        remedy: format!(
            "run `brokerscope cleanup` as a user with the tag administrator, or `rabbitmqctl trace_off -p {name}` on each node"
        ),
    }))
}

/// Whether another program may be reading the firehose, as the tracing plugin does.
async fn has_consumer(management: &Management) -> Result<bool, BrokerError> {
    let vhost = &*management.vhost;
    let path = ["exchanges", vhost, TRACE.exchange, "bindings", "source"];
    let bindings: Vec<Binding> = management.find(&path, &[]).await?.unwrap_or_default();
    if bindings.len() > MAX_QUEUES_ASKED || bindings.iter().any(|it| it.destination_type != "queue")
    {
        return Ok(true);
    }
    for binding in &bindings {
        let path = ["queues", vhost, &binding.destination];
        let queue: Option<Json> = management.find(&path, &[("columns", "consumers")]).await?;
        // A new queue has no count yet.
        if queue.is_some_and(|queue| queue["consumers"] != 0) {
            return Ok(true);
        }
    }
    Ok(false)
}
