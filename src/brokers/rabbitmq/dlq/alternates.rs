//! Lists the exchanges that serve as alternate exchanges.

use std::collections::BTreeSet;

use serde::Deserialize;
use serde_json::Value as Json;

use crate::brokers::BrokerError;
use crate::brokers::rabbitmq::OWN_PREFIX;
use crate::brokers::rabbitmq::catalog::{Definition, or_default};
use crate::brokers::rabbitmq::management::Management;
use crate::brokers::rabbitmq::policies::Policies;
use crate::model::Name;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Listed {
    name: Name,
    #[serde(deserialize_with = "or_default")]
    arguments: Definition,
    #[serde(deserialize_with = "or_default")]
    policy: Option<String>,
}

/// Returns the alternate exchanges, and how many exchanges there are in all.
pub async fn list(management: &Management) -> Result<(BTreeSet<Name>, usize), BrokerError> {
    let query = [("columns", "name,arguments,policy"), ("disable_stats", "true")];
    let mut exchanges: Vec<Listed> = management.list("exchanges", &query).await?;
    let count = exchanges.len();
    exchanges.retain(|exchange| !exchange.name.starts_with(OWN_PREFIX));
    let mut policies = Policies::default();
    if exchanges.iter().any(|exchange| exchange.policy.is_some()) {
        policies.users = management.list("policies", &[]).await?;
    }
    let alternates = exchanges.iter().filter_map(|Listed { name, arguments, policy }| {
        let own = arguments.get("alternate-exchange").and_then(Json::as_str).map(Name::from);
        own.or_else(|| policies.alternate_exchange(name, Some(policy.as_ref()?)))
    });
    Ok((alternates.collect(), count))
}
