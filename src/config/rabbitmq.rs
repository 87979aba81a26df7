//! The keys of a broker section that describe one virtual host of a RabbitMQ cluster.

use anyhow::{Context, Result};
use url::Url;

use super::endpoint::{Endpoint, Protocol};
use super::error::{invalid, key, require};
use super::values::List;
use super::{Live, Login, LoginMethod, NodeConfig, Secret, TokenSource, file, nodes, oauth};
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
    /// Present if any login is by token.
    pub tokens: Option<Live<TokenSource>>,
}

impl RabbitConfig {
    pub(super) fn uses_tls(&self) -> bool {
        self.nodes.iter().chain(&self.streams).any(NodeConfig::uses_tls)
            || self.management.iter().any(|(url, _)| url.scheme() == "https")
    }
}

/// Splits a section with `vhosts` into one section for each, named `NAME.VHOST`. The name of `/`
/// has no suffix.
pub fn split_by_vhost(section: file::Broker, name: &str) -> Vec<file::Broker> {
    if section.vhosts.0.is_empty() {
        return vec![section];
    }
    let of_vhost = |vhost: &String| {
        let vhost = if vhost.eq_ignore_ascii_case("%2f") { "/" } else { vhost };
        let name = match vhost.trim_matches('/') {
            "" => name.to_owned(),
            suffix => format!("{name}.{}", suffix.replace('/', "-")),
        };
        file::Broker { name: Some(name), vhosts: List(vec![vhost.to_owned()]), ..section.clone() }
    };
    section.vhosts.0.iter().map(of_vhost).collect()
}

/// Resolves a section that has at most one of `vhosts`.
pub fn resolve(section: &file::Broker) -> Result<RabbitConfig> {
    require!(
        section.tap_temporary_queues.is_none(),
        "tap_temporary_queues",
        "RabbitMQ's tap always covers them: remove this"
    );
    let listed = nodes::listed(&section.urls.0, Protocol::Amqp, &Login::of_section(section)?)
        .context(key("urls"))?;
    let (nodes, paths): (Vec<_>, Vec<_>) = listed.into_iter().unzip();
    let vhost = vhost(section, &paths)?;

    let has_management_login =
        section.management_user.is_some() || section.management_password.is_some();
    let tokens = section.oauth.as_ref().map(oauth::resolve).transpose()?;
    let by_certificate = logs_in_by_certificate(section)?;
    let given = nodes[0].login.get();
    let management_login = match tokens {
        Some(_) if !has_management_login => Login::by(LoginMethod::Token),
        _ => {
            require!(
                !by_certificate || has_management_login || given.password.is_some(),
                "sasl_mechanism",
                "the management API takes no certificate as a login: also set `management_user` and `management_password`, or `oauth`"
            );
            or_guest(&given)
        }
    };
    for node in &nodes {
        let given = node.login.get();
        let login = match tokens {
            _ if by_certificate => Login::by(LoginMethod::Certificate),
            Some(_) if given.password.is_none() => Login::by(LoginMethod::Token),
            _ => or_guest(&given),
        };
        node.login.set(login.into());
    }
    let login = &nodes[0].login.get();
    require!(
        tokens.is_none() || !has_management_login || login.method == LoginMethod::Token,
        "oauth",
        "AMQP and the management API each have another login, so this would be ignored: remove one of them"
    );

    let mut urls = section.management_urls.0.clone();
    if urls.is_empty() {
        urls.extend(nodes.iter().map(|node| default_management(&node.endpoint)));
        urls.dedup();
    }
    let management = urls
        .iter()
        .map(|url| nodes::management(section, url, &management_login, "http://host:15672"));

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
    let lacks_tls = |node: &NodeConfig| {
        node.login.get().method == LoginMethod::Certificate && !node.endpoint.uses_tls
    };
    require!(
        !nodes.iter().chain(&streams).any(lacks_tls),
        "sasl_mechanism",
        "a certificate is sent only over TLS: write the URLs as amqps:// and rabbitmq-stream+tls://"
    );
    let management = management.collect::<Result<_>>()?;
    let tokens = tokens.map(Live::from);
    Ok(RabbitConfig { vhost, nodes, management, has_management_login, streams, policy, tokens })
}

/// `paths` are those of `urls`.
fn vhost(section: &file::Broker, paths: &[Option<String>]) -> Result<String> {
    let mut named = paths.iter().map(|path| path.as_deref().unwrap_or("/"));
    let in_urls = named.next().unwrap_or("/");
    require!(
        named.all(|other| other == in_urls),
        "urls",
        "these name different virtual hosts: leave the paths out, and list them in `vhosts`"
    );
    let (key, vhost) = match section.vhosts.0.first() {
        Some(listed) => {
            require!(in_urls == "/", "vhosts", "`urls` names one too: leave its path out");
            require!(
                !listed.is_empty() && !listed.contains('*'),
                "vhosts",
                "these are names, not patterns: list each virtual host, writing the default one as \"/\""
            );
            ("vhosts", listed.as_str())
        }
        None => ("urls", in_urls),
    };
    require!(
        vhost.len() <= LONGEST_VHOST,
        key,
        "a virtual host's name has at most {LONGEST_VHOST} bytes: check it"
    );
    Ok(vhost.to_owned())
}

fn logs_in_by_certificate(section: &file::Broker) -> Result<bool> {
    match section.sasl_mechanism.as_ref().map(|text| text.trim().to_uppercase()).as_deref() {
        None | Some("PLAIN") => Ok(false),
        Some("EXTERNAL") => {
            require!(
                section.tls.as_ref().is_some_and(|tls| tls.cert_file.is_some()),
                "sasl_mechanism",
                "there is no certificate for it: set `tls.cert_file` and `tls.key_file`"
            );
            Ok(true)
        }
        Some(_) => Err(invalid!(
            "sasl_mechanism",
            "RabbitMQ takes \"EXTERNAL\" for a client certificate, and \"PLAIN\" for a password or `oauth`: use one of these"
        )),
    }
}

/// Fills in the default login of every RabbitMQ client.
fn or_guest(given: &Login) -> Login {
    let guest = Login::new(Some("guest".to_owned()), Some(Secret::new("guest")));
    if given.user.is_some() { given.clone() } else { given.clone().or(&guest) }
}

fn default_management(node: &Endpoint) -> String {
    if node.is_cloudamqp() {
        return format!("https://{}", node.host);
    }
    let (scheme, port) = if node.uses_tls { ("https", 15671) } else { ("http", 15672) };
    format!("{scheme}://{}", Endpoint { port, ..node.clone() })
}
