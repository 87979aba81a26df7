//! A broker section's lists of URLs, each entry with its login.

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use url::Url;

use super::endpoint::Protocol;
use super::{Login, NodeConfig, Secret, broker_url, file, http_url, text};

const MAX_NODES: usize = 64;

impl NodeConfig {
    pub(super) fn uses_tls(&self) -> bool {
        self.endpoint.uses_tls
            || self.management.as_ref().is_some_and(|(url, _)| url.scheme() == "https")
    }
}

impl Login {
    pub(super) fn or(self, other: &Self) -> Self {
        Self {
            user: self.user.or(other.user.clone()),
            password: self.password.or(other.password.clone()),
        }
    }
}

pub fn section_login(section: &file::Broker) -> Result<Login> {
    let password = match (&section.password, &section.password_file) {
        (Some(_), Some(_)) => bail!("password_file: `password` is set too: keep one of them"),
        (None, Some(path)) => {
            let text = std::fs::read(path)
                .map_err(anyhow::Error::from)
                .and_then(|bytes| text::decode(&bytes));
            let text = text.map_err(|error| {
                // What is not in an existing folder may be the password itself.
                let shown = match path.parent().is_some_and(Path::is_dir) {
                    true => path.display().to_string(),
                    false => "the file".to_owned(),
                };
                anyhow!("password_file: cannot read {shown}: {error}; check the path")
            })?;
            Some(Secret::new(text.trim_end_matches('\n')))
        }
        (password, None) => password.clone(),
    };
    Ok(Login { user: section.user.clone(), password })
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
            nodes.push((NodeConfig { endpoint, login: own.or(login), management: None }, path));
        }
    }
    ensure!(
        (1..=MAX_NODES).contains(&nodes.len()),
        "list from 1 to {MAX_NODES} nodes, each as {}",
        protocol.example()
    );
    Ok(nodes)
}

/// `login` is that of the node.
pub fn management(
    section: &file::Broker,
    text: &str,
    login: &Login,
    example: &str,
) -> Result<(Url, Login)> {
    let url = http_url(text, None, example).context("management_urls")?;
    ensure!(
        url.password().is_none(),
        "management_urls: put the login in `management_user` and `management_password`, not in the URL"
    );
    let own = Login {
        user: section.management_user.clone(),
        password: section.management_password.clone(),
    };
    Ok((url, own.or(login)))
}

/// A key that another kind of broker takes would be ignored in silence.
pub fn refuse_foreign_keys(section: &file::Broker, protocol: Protocol) -> Result<()> {
    use Protocol::{Amqp, Core, Kafka};
    let streams =
        (&[Amqp][..], "only RabbitMQ has streams: remove this, or set kind = \"rabbitmq\"");
    let kafka = (&[Kafka][..], "only Kafka takes this: remove it, or set kind = \"kafka\"");
    let managed = (&[Core, Amqp][..], "Kafka is managed over `urls`: remove this");
    let tapped = (&[Core, Amqp][..], "Kafka is read in full, with no tap: remove this");
    let keys = [
        ("stream_urls", !section.stream_urls.0.is_empty(), streams),
        ("force_replica_for_consumers", section.force_replica_for_consumers.is_some(), streams),
        ("force_leader_for_producers", section.force_leader_for_producers.is_some(), streams),
        ("sasl_mechanism", section.sasl_mechanism.is_some(), kafka),
        ("lookback", section.lookback.is_some(), kafka),
        ("route.reply_header", section.route.iter().any(|it| it.reply_header.is_some()), kafka),
        ("management_urls", !section.management_urls.0.is_empty(), managed),
        ("management_user", section.management_user.is_some(), managed),
        ("management_password", section.management_password.is_some(), managed),
        ("tap_for", section.tap_for.is_some(), tapped),
        ("tap_temporary_queues", section.tap_temporary_queues.is_some(), tapped),
    ];
    match keys.iter().find(|(_, is_set, (takers, _))| *is_set && !takers.contains(&protocol)) {
        Some((key, _, (_, why))) => bail!("{key}: {why}"),
        None => Ok(()),
    }
}

pub fn artemis(section: &file::Broker) -> Result<Vec<NodeConfig>> {
    let nodes =
        listed(&section.urls.0, Protocol::Core, &section_login(section)?).context("urls")?;
    let mut nodes: Vec<NodeConfig> = nodes.into_iter().map(|(node, _)| node).collect();
    let management_urls = &section.management_urls.0;
    ensure!(
        management_urls.is_empty() || management_urls.len() == nodes.len(),
        "management_urls: give one for each node in `urls`, in the same order: {} in all",
        nodes.len()
    );
    for (node, text) in nodes.iter_mut().zip(management_urls) {
        node.management =
            Some(management(section, text, &node.login, "http://host:8161/console/jolokia")?);
    }
    Ok(nodes)
}
