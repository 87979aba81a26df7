//! A broker section's lists of URLs, each entry with its login.

use anyhow::{Context, Result, ensure};
use url::Url;

use super::endpoint::Protocol;
use super::error::{invalid, key, require};
use super::{Live, Login, NodeConfig, broker_url, file, http_url};

const MAX_NODES: usize = 64;

impl NodeConfig {
    pub(super) fn uses_tls(&self) -> bool {
        self.endpoint.uses_tls
            || self.management.as_ref().is_some_and(|(url, _)| url.scheme() == "https")
    }
}

/// Each node, with the path of its URL.
pub fn listed(
    urls: &[String],
    protocol: Protocol,
    login: &Login,
) -> Result<Vec<(NodeConfig, Option<String>)>> {
    let mut nodes: Vec<(NodeConfig, _)> = Vec::new();
    for url in urls {
        for broker_url::Parsed { endpoint, login: own, path } in broker_url::parse(url, protocol)? {
            ensure!(
                nodes.iter().all(|(node, _)| node.endpoint != endpoint),
                "{endpoint} is listed twice: list each node once"
            );
            nodes.push((
                NodeConfig { endpoint, login: own.or(login).into(), management: None },
                path,
            ));
        }
    }
    ensure!(
        (1..=MAX_NODES).contains(&nodes.len()),
        "list from 1 to {MAX_NODES} nodes, each as {}",
        protocol.example()
    );
    Ok(nodes)
}

/// Parses a management URL. The node's `login` is used where the section has no management login.
pub fn management(
    section: &file::Broker,
    text: &str,
    login: &Login,
    example: &str,
) -> Result<(Url, Live<Login>)> {
    let url = http_url(text, None, example).context(key("management_urls"))?;
    require!(
        url.password().is_none(),
        "management_urls",
        "put the login in `management_user` and `management_password`, not in the URL"
    );
    let own = Login::new(section.management_user.clone(), section.management_password.clone());
    Ok((url, own.or(login).into()))
}

/// Refuses keys that belong to another kind of broker, which would otherwise be silently ignored.
pub fn refuse_foreign_keys(section: &file::Broker, protocol: Protocol) -> Result<()> {
    use Protocol::{Amqp, Core, Kafka};
    let streams =
        (&[Amqp][..], "only RabbitMQ has streams: remove this, or set kind = \"rabbitmq\"");
    let kafka = (&[Kafka][..], "only Kafka takes this: remove it, or set kind = \"kafka\"");
    let sasl = (&[Amqp, Kafka][..], "only RabbitMQ and Kafka take this: remove it, or set `kind`");
    let vhosts = (&[Amqp][..], "only RabbitMQ has virtual hosts: remove this");
    let has_extensions = section.oauth.as_ref().is_some_and(|it| !it.extensions.0.is_empty());
    let managed = (&[Core, Amqp][..], "Kafka is managed over `urls`: remove this");
    let tapped = (&[Core, Amqp][..], "Kafka is read in full, with no tap: remove this");
    let keys = [
        ("stream_urls", !section.stream_urls.0.is_empty(), streams),
        ("force_replica_for_consumers", section.force_replica_for_consumers.is_some(), streams),
        ("force_leader_for_producers", section.force_leader_for_producers.is_some(), streams),
        ("sasl_mechanism", section.sasl_mechanism.is_some(), sasl),
        ("oauth", section.oauth.is_some(), sasl),
        ("oauth.extensions", has_extensions, kafka),
        ("aws_region", section.aws_region.is_some(), kafka),
        ("vhosts", !section.vhosts.0.is_empty(), vhosts),
        ("lookback", section.lookback.is_some(), kafka),
        ("route.reply_header", section.route.iter().any(|it| it.reply_header.is_some()), kafka),
        ("management_urls", !section.management_urls.0.is_empty(), managed),
        ("management_user", section.management_user.is_some(), managed),
        ("management_password", section.management_password.is_some(), managed),
        ("tap_for", section.tap_for.is_some(), tapped),
        ("tap_temporary_queues", section.tap_temporary_queues.is_some(), tapped),
    ];
    match keys.iter().find(|(_, is_set, (takers, _))| *is_set && !takers.contains(&protocol)) {
        Some((key, _, (_, why))) => Err(invalid!(*key, "{why}")),
        None => Ok(()),
    }
}

pub fn artemis(section: &file::Broker) -> Result<Vec<NodeConfig>> {
    let nodes = listed(&section.urls.0, Protocol::Core, &Login::of_section(section)?)
        .context(key("urls"))?;
    let mut nodes: Vec<NodeConfig> = nodes.into_iter().map(|(node, _)| node).collect();
    let management_urls = &section.management_urls.0;
    require!(
        management_urls.is_empty() || management_urls.len() == nodes.len(),
        "management_urls",
        "give one for each node in `urls`, in the same order: {} in all",
        nodes.len()
    );
    for (node, text) in nodes.iter_mut().zip(management_urls) {
        node.management =
            Some(management(section, text, &node.login.get(), "http://host:8161/console/jolokia")?);
    }
    Ok(nodes)
}
