//! Broker URLs. General URL parsers reject what people paste here: raw passwords and failover lists.

use std::fmt;

use anyhow::{Context, Result, bail, ensure};
use percent_encoding::percent_decode_str;

use super::{Login, Secret};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Core,
    Amqp,
    Stream,
    Kafka,
}

impl Protocol {
    /// With whether it uses TLS.
    fn of_scheme(scheme: &str) -> Option<(Self, bool)> {
        Some(match scheme.to_ascii_lowercase().as_str() {
            "tcp" => (Self::Core, false),
            "ssl" | "tls" | "tcp+ssl" | "tcp+tls" => (Self::Core, true),
            "amqp" => (Self::Amqp, false),
            "amqps" => (Self::Amqp, true),
            "rabbitmq-stream" => (Self::Stream, false),
            "rabbitmq-stream+tls" => (Self::Stream, true),
            "kafka" | "plaintext" | "sasl_plaintext" => (Self::Kafka, false),
            "kafka+ssl" | "kafka+tls" | "kafkas" | "sasl_ssl" => (Self::Kafka, true),
            _ => return None,
        })
    }

    pub fn named_by(url: &str) -> Option<Self> {
        Some(Self::of_scheme(url.trim().split_once("://")?.0)?.0)
    }

    fn default_port(self, uses_tls: bool) -> u16 {
        match self {
            Self::Core => 61616,
            Self::Amqp => 5672 - u16::from(uses_tls),
            Self::Kafka => 9092,
            Self::Stream => 5552 - u16::from(uses_tls),
        }
    }

    pub fn example(self) -> &'static str {
        match self {
            Self::Core => "tcp://user:password@host:61616",
            Self::Amqp => "amqp://user:password@host:5672/vhost",
            Self::Kafka => "kafka://host:9092",
            Self::Stream => "rabbitmq-stream://host:5552",
        }
    }
}

pub struct Parsed {
    pub endpoint: Endpoint,
    pub login: Login,
    /// A virtual host.
    pub path: Option<String>,
}

/// Where a node listens. It holds no secret, so it may be shown.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    pub host: String,
    pub port: u16,
    pub uses_tls: bool,
}

impl fmt::Display for Endpoint {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port, .. } = self;
        if host.contains(':') {
            write!(formatter, "[{host}]:{port}")
        } else {
            write!(formatter, "{host}:{port}")
        }
    }
}

/// Reads one URL, or a JMS failover list such as `(tcp://a:61616,tcp://b:61616)?ha=true`.
pub fn parse(text: &str, protocol: Protocol) -> Result<Vec<Parsed>> {
    let text = text.trim().trim_start_matches("failover:").trim_start_matches("//");
    let list = text.strip_prefix('(').and_then(|rest| rest.rsplit_once(')'));
    let (urls, shared_options) = list.unwrap_or((text, ""));
    let mut urls = split_list(urls);
    if protocol == Protocol::Kafka {
        urls = urls.iter().flat_map(|url| split_servers(url)).collect();
    }
    urls.iter().map(|url| parse_one(url.trim(), shared_options, protocol)).collect()
}

/// Kafka's own form, `a:9092,b:9092`, where the scheme and the login hold for all.
fn split_servers(url: &str) -> Vec<String> {
    let start = url.rfind('@').map(|at| at + 1).or(url.find("://").map(|at| at + 3));
    let (shared, servers) = url.split_at(start.unwrap_or(0));
    if servers.contains('?') || shared.contains("password=") {
        return vec![url.to_owned()];
    }
    servers
        .trim_end_matches([',', ' '])
        .split(',')
        .map(|server| format!("{shared}{}", server.trim()))
        .collect()
}

/// Splits at the commas that a scheme follows, since a password may hold others.
fn split_list(urls: &str) -> Vec<String> {
    let mut split: Vec<String> = Vec::new();
    for piece in urls.split(',') {
        let starts_url =
            piece.trim().split_once("://").is_some_and(|(scheme, _)| is_scheme(scheme));
        match split.last_mut() {
            Some(last) if !starts_url => *last += &format!(",{piece}"),
            _ => split.push(piece.to_owned()),
        }
    }
    split
}

fn is_scheme(text: &str) -> bool {
    text.chars().all(|character| character.is_ascii_alphabetic() || "+-_".contains(character))
}

fn parse_one(url: &str, shared_options: &str, protocol: Protocol) -> Result<Parsed> {
    let example = format!("write it as {}", protocol.example());
    let (scheme, rest) =
        url.split_once("://").filter(|(scheme, _)| is_scheme(scheme)).unwrap_or(("", url));
    let mut uses_tls = match Protocol::of_scheme(scheme) {
        Some((named, uses_tls)) if named == protocol => uses_tls,
        // How Kafka names a listener with TLS.
        Some((Protocol::Core, true)) if protocol == Protocol::Kafka => true,
        Some(_) => bail!("{scheme}:// does not fit this key, or this kind of broker; {example}"),
        None if scheme.is_empty() => false,
        None if scheme.to_ascii_lowercase().starts_with("http") => bail!(
            "that is the address of a web console; give the port that applications use: {example}"
        ),
        None => bail!(
            "{scheme}:// is not supported: this version reads ActiveMQ Artemis over tcp:// or ssl://, RabbitMQ over amqp:// or amqps://, and Kafka over kafka:// or kafka+ssl://"
        ),
    };
    let is_in_options = |before: &str| before.contains("password=") || before.contains("user=");
    let (credentials, rest) =
        rest.rsplit_once('@').filter(|(before, _)| !is_in_options(before)).unwrap_or(("", rest));
    let (authority, options) = rest.split_once('?').unwrap_or((rest, ""));
    let decode =
        |text: &str| percent_decode_str(text).decode_utf8().unwrap_or(text.into()).into_owned();

    let (user, password) =
        credentials.split_once(':').map_or((credentials, None), |(u, p)| (u, Some(p)));
    let user = (!user.is_empty()).then(|| decode(user));
    let mut login = Login { user, password: password.map(|text| Secret::new(decode(text))) };
    // Other options tune a Java client, and mean nothing here.
    let all_options =
        [options, shared_options].into_iter().flat_map(|all| all.split(['?', '&', ';']));
    for (key, value) in all_options.filter_map(|option| option.split_once('=')) {
        match key {
            "sslEnabled" => uses_tls = value.eq_ignore_ascii_case("true"),
            "user" => login.user = Some(decode(value)),
            "password" => login.password = Some(Secret::new(decode(value))),
            _ => {}
        }
    }

    // Nothing of a bad URL is quoted: with no `@`, a password would be taken for the port.
    let (authority, path) = match authority.split_once('/') {
        Some((authority, path)) if protocol != Protocol::Core => {
            (authority, (!path.is_empty()).then(|| decode(path)))
        }
        _ => (authority.trim_end_matches('/'), None),
    };
    let (host, port) = match authority.rsplit_once(':') {
        Some((host, port)) if !authority.ends_with(']') => {
            (host, port.parse().ok().filter(|port| *port > 0))
        }
        _ => (authority, Some(protocol.default_port(uses_tls))),
    };
    let port =
        port.with_context(|| format!("the port is not a number from 1 to 65535; {example}"))?;
    ensure!(url::Host::parse(host).is_ok(), "the host name is missing or malformed; {example}");
    let endpoint = Endpoint { host: host.trim_matches(['[', ']']).to_owned(), port, uses_tls };
    Ok(Parsed { endpoint, login, path })
}
