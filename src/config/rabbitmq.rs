//! The keys of a broker section that describe one virtual host of a RabbitMQ cluster.

use anyhow::{Context, Result};
use url::Url;

use super::endpoint::{Endpoint, Protocol};
use super::error::{key, require};
use super::{Live, Login, NodeConfig, Secret, file, nodes};
use crate::model::TimeDelta;
use crate::model::topology::Policy;

pub const DEFAULT_TAP: TimeDelta = TimeDelta::minutes(10);
const LONGEST_VHOST: usize = 255;

#[derive(Clone, Debug, PartialEq)]
pub struct RabbitConfig {
    pub vhost: String,
    /// The AMQP endpoints. Any one of them is enough to reach the cluster.
    pub nodes: Vec<NodeConfig>,
    pub management: Vec<(Url, Live<Login>)>,
    /// `management_user` or `management_password` is set.
    pub has_management_login: bool,
    /// The Stream endpoints. If empty, the hosts of `nodes` are used with the cluster's own ports.
    pub streams: Vec<NodeConfig>,
    pub policy: Policy,
}

impl RabbitConfig {
    pub(super) fn uses_tls(&self) -> bool {
        self.nodes.iter().chain(&self.streams).any(NodeConfig::uses_tls)
            || self.management.iter().any(|(url, _)| url.scheme() == "https")
    }
}

pub fn resolve(section: &file::Broker) -> Result<RabbitConfig> {
    require!(
        section.tap_temporary_queues.is_none(),
        "tap_temporary_queues",
        "RabbitMQ's tap always covers them: remove this"
    );
    // The default login of every RabbitMQ client.
    let guest = Login::new(Some("guest".to_owned()), Some(Secret::new("guest")));
    let listed = nodes::listed(&section.urls.0, Protocol::Amqp, &Login::of_section(section)?)
        .context(key("urls"))?;
    let (mut nodes, vhosts): (Vec<_>, Vec<_>) = listed.into_iter().unzip();
    for node in nodes.iter_mut().filter(|node| node.login.user().is_none()) {
        node.login = Login::clone(&node.login.get()).or(&guest).into();
    }
    require!(
        vhosts
            .iter()
            .all(|other| other.as_deref().unwrap_or("/") == vhosts[0].as_deref().unwrap_or("/")),
        "urls",
        "these name different virtual hosts: give each its own [[broker]] section"
    );
    let vhost = vhosts[0].clone().unwrap_or("/".to_owned());
    let login = &nodes[0].login.get();
    require!(
        vhost.len() <= LONGEST_VHOST,
        "urls",
        "a virtual host's name has at most {LONGEST_VHOST} bytes: check it"
    );

    let mut urls = section.management_urls.0.clone();
    if urls.is_empty() {
        urls.extend(nodes.iter().map(|node| default_management(&node.endpoint)));
        urls.dedup();
    }
    let management =
        urls.iter().map(|url| nodes::management(section, url, login, "http://host:15672"));

    let mut streams = Vec::new();
    if !section.stream_urls.0.is_empty() {
        for (node, path) in nodes::listed(&section.stream_urls.0, Protocol::Stream, login)
            .context(key("stream_urls"))?
        {
            require!(
                path.is_none_or(|path| path == vhost),
                "stream_urls",
                "this names another virtual host than `urls`: leave it out here"
            );
            streams.push(node);
        }
    }
    let policy = Policy {
        force_leader_for_producers: section
            .force_leader_for_producers
            .as_ref()
            .is_none_or(|flag| flag.0),
        force_replica_for_consumers: section
            .force_replica_for_consumers
            .as_ref()
            .is_some_and(|flag| flag.0),
    };
    let management = management.collect::<Result<_>>()?;
    let has_management_login =
        section.management_user.is_some() || section.management_password.is_some();
    Ok(RabbitConfig { vhost, nodes, management, has_management_login, streams, policy })
}

fn default_management(node: &Endpoint) -> String {
    let (scheme, port) = if node.uses_tls { ("https", 15671) } else { ("http", 15672) };
    format!("{scheme}://{}", Endpoint { port, ..node.clone() })
}
