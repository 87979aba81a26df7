//! Who produces to each stream and who consumes it, and on which node.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::client::CONNECTION_NAME;
use crate::brokers::BrokerError;
use crate::brokers::rabbitmq::catalog::or_default;
use crate::brokers::rabbitmq::management::Management;
use crate::brokers::rabbitmq::permissions::enable_plugins;
use crate::brokers::rabbitmq::stats::{Listing, Named, peer_of};
use crate::model::Name;
use crate::model::topology::{Client, Role};

const PLACES: &str =
    "queue.name,connection_details.name,connection_details.node,connection_details.user";

#[derive(Default, Deserialize)]
#[serde(default)]
struct Attached {
    queue: Named,
    #[serde(deserialize_with = "or_default")]
    connection_details: Details,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Details {
    name: String,
    node: Option<Name>,
    user: String,
    #[serde(deserialize_with = "or_default")]
    user_provided_name: Option<String>,
}

async fn list<T: serde::de::DeserializeOwned>(
    management: &Management,
    what: &str,
    columns: &str,
) -> Result<Vec<T>, BrokerError> {
    let found =
        management.find(&["stream", what, &management.vhost], &[("columns", columns)]).await?;
    found.ok_or_else(|| {
        BrokerError::config("the clients of streams cannot be listed")
            .with_remedy(enable_plugins("rabbitmq_stream_management"))
    })
}

pub async fn read(management: &Management, listing: &Listing) -> Result<Vec<Client>, BrokerError> {
    // Without the tag `monitoring` the broker lists only our own connections, and does not say so.
    if !management.facts().await?.may_monitor() {
        return Err(BrokerError::config(
            "the clients of streams are shown only to a user with the tag monitoring",
        )
        .with_remedy(management.tag_remedy("monitoring")));
    }
    let connections: Vec<Details> =
        list(management, "connections", "name,user_provided_name").await?;
    let given: BTreeMap<&str, &str> = connections
        .iter()
        .filter_map(|it| Some((&*it.name, it.user_provided_name.as_deref()?)))
        .collect();
    let mut counts = BTreeMap::<_, u64>::new();
    let mut add = |stream: &Name, role, connection: &str, user: &str, node: &Option<Name>| {
        let given = given.get(connection).copied();
        if let Some(node) = node.clone().filter(|_| given != Some(CONNECTION_NAME)) {
            let place = format!("{user} at {}", peer_of(connection));
            let name = given.map_or(place.clone(), |given| format!("{given} ({place})"));
            *counts.entry((stream.clone(), role, Name::from(name), node)).or_default() += 1;
        }
    };
    for (role, what) in [(Role::Producer, "publishers"), (Role::Consumer, "consumers")] {
        for Attached { queue, connection_details: it } in list(management, what, PLACES).await? {
            add(&queue.name, role, &it.name, &it.user, &it.node);
        }
    }
    for consumer in
        listing.consumers.iter().filter(|it| listing.streams.contains_key(&it.queue.name))
    {
        let it = &consumer.channel_details;
        add(
            &consumer.queue.name,
            Role::Consumer,
            it.connection_name.as_deref().unwrap_or_default(),
            it.user.as_deref().unwrap_or_default(),
            &it.node,
        );
    }
    Ok(counts
        .into_iter()
        .map(|((stream, role, name, node), count)| Client { stream, role, name, node, count })
        .collect())
}
