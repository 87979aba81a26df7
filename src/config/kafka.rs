//! The keys of a broker section that describe a Kafka cluster.

use anyhow::{Context, Result};

use super::endpoint::{Endpoint, Protocol};
use super::error::{invalid, key, require};
use super::{Live, Login, NodeConfig, file, nodes};
use crate::model::TimeDelta;

const DEFAULT_LOOKBACK: TimeDelta = TimeDelta::minutes(5);
const MECHANISMS: [&str; 3] = ["SCRAM-SHA-512", "SCRAM-SHA-256", "PLAIN"];

#[derive(Clone, Debug, PartialEq)]
pub struct KafkaConfig {
    /// The bootstrap servers. Any one of them is enough to reach the cluster.
    pub nodes: Vec<NodeConfig>,
    pub sasl: Option<Sasl>,
    /// How far back a topic is read when it is first followed.
    pub lookback: TimeDelta,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Sasl {
    pub mechanism: &'static str,
    pub login: Live<Login>,
}

impl Sasl {
    pub fn user(&self) -> String {
        self.login.user().unwrap_or_default()
    }
}

impl KafkaConfig {
    pub fn uses_tls(&self) -> bool {
        self.nodes[0].endpoint.uses_tls
    }

    pub fn bootstrap_servers(&self) -> String {
        let endpoints = self.nodes.iter().map(|node| &node.endpoint);
        endpoints.map(Endpoint::to_string).collect::<Vec<_>>().join(",")
    }
}

pub fn resolve(section: &file::Broker) -> Result<KafkaConfig> {
    let listed = nodes::listed(&section.urls.0, Protocol::Kafka, &Login::of_section(section)?)
        .context(key("urls"))?;
    require!(
        listed.iter().all(|(_, path)| path.is_none()),
        "urls",
        "a Kafka URL has no path: name topics in [[broker.route]]"
    );
    let nodes: Vec<NodeConfig> = listed.into_iter().map(|(node, _)| node).collect();
    let NodeConfig { endpoint, login, .. } = &nodes[0];
    require!(
        nodes.iter().all(|node| {
            node.endpoint.uses_tls == endpoint.uses_tls
                && (node.login == *login || node.login.user().is_none())
        }),
        "urls",
        "these differ in their scheme or login, and one cluster has one of each: write them alike"
    );
    let mechanism = section.sasl_mechanism.as_deref().map(mechanism).transpose()?;
    let sasl = match (login.user(), login.get().password.clone()) {
        (Some(_), Some(_)) => {
            Some(Sasl { mechanism: mechanism.unwrap_or(MECHANISMS[0]), login: login.clone() })
        }
        (Some(_), None) => {
            return Err(invalid!(
                "password",
                "a `user` needs one: set `password` or `password_file`"
            ));
        }
        (None, Some(_)) => return Err(invalid!("user", "a password needs one: set `user`")),
        (None, None) if mechanism.is_some() => {
            return Err(invalid!(
                "sasl_mechanism",
                "there is no login for it: set `user` and `password`"
            ));
        }
        (None, None) => None,
    };
    Ok(KafkaConfig {
        nodes,
        sasl,
        lookback: section.lookback.map_or(DEFAULT_LOOKBACK, |lookback| lookback.0),
    })
}

fn mechanism(text: &str) -> Result<&'static str> {
    let wanted = text.trim().to_uppercase().replace('_', "-");
    MECHANISMS.into_iter().find(|known| *known == wanted).ok_or_else(|| {
        invalid!(
            "sasl_mechanism",
            "{text:?} is not supported: use one of {}",
            MECHANISMS.join(", ")
        )
    })
}
