//! The `[cluster]` section.

use std::net::{IpAddr, SocketAddr};

use anyhow::Result;

use super::error::{invalid, require};
use super::{Secret, file};

const DEFAULT_PORT: u16 = 7946;
pub const DEFAULT_SHARDS: u32 = 8_192;
const MAX_SHARDS: u32 = 65_536;

#[derive(Clone, Debug, PartialEq)]
pub struct ClusterConfig {
    pub bind: SocketAddr,
    /// A `host:port`, like each entry of `join`. Only a running agent resolves the names.
    pub advertise: Option<String>,
    pub join: Vec<String>,
    pub secret: Secret,
    pub forwarding: bool,
    pub shards: u32,
}

pub fn resolve(section: file::Cluster) -> Result<ClusterConfig> {
    let bind = section.bind.as_deref().unwrap_or("0.0.0.0").trim();
    let with_host = if bind.parse::<u16>().is_ok() {
        format!("0.0.0.0:{bind}")
    } else {
        bind.to_lowercase().replace("localhost", "127.0.0.1")
    };
    let address =
        host_and_port(&with_host, DEFAULT_PORT).and_then(|it| it.parse::<SocketAddr>().ok());
    let bind = address.ok_or_else(|| {
        invalid!(
            "cluster.bind",
            "{bind:?} is not an IP address and port: give one such as 0.0.0.0:{DEFAULT_PORT}"
        )
    })?;

    let parse_address = |key: &str, text: &str| {
        host_and_port(text, bind.port()).ok_or_else(|| invalid!(format!("cluster.{key}"), "{text:?} is not a host and port: give one such as agent-1:{DEFAULT_PORT}, with no scheme"))
    };
    let advertise = section.advertise.as_deref().map(str::trim).filter(|text| !text.is_empty());
    let advertise = advertise.map(|text| parse_address("advertise", text)).transpose()?;
    require!(
        !advertise
            .iter()
            .any(|it| it.parse::<SocketAddr>().is_ok_and(|it| it.ip().is_unspecified())),
        "cluster.advertise",
        "no member can connect to that: give this machine's own address"
    );
    // Split each entry, so that one environment variable can hold the whole list.
    let listed =
        section.join.0.iter().flat_map(|entry| entry.split([',', ' '])).filter(|it| !it.is_empty());
    let secret = section.secret.map(|secret| Secret::new(secret.expose().trim()));
    let secret = secret.filter(|secret| !secret.expose().is_empty()).ok_or_else(|| invalid!("cluster.secret", "this is missing or empty: give every member the same, such as the output of `openssl rand -hex 32`"))?;

    let shards = section.shards.map_or(DEFAULT_SHARDS, |count| count.0);
    require!(
        (1..=MAX_SHARDS).contains(&shards),
        "cluster.shards",
        "give a number from 1 to {MAX_SHARDS}, or leave it out"
    );
    Ok(ClusterConfig {
        bind,
        advertise,
        join: listed.map(|text| parse_address("join", text)).collect::<Result<_>>()?,
        secret,
        forwarding: section.forwarding.is_none_or(|flag| flag.0),
        shards,
    })
}

fn host_and_port(text: &str, default_port: u16) -> Option<String> {
    if let Ok(address) = text.trim_matches(['[', ']']).parse::<IpAddr>() {
        return Some(SocketAddr::new(address, default_port).to_string());
    }
    let (host, port) = match text.rsplit_once(':') {
        Some((host, port)) => (host, port.trim().parse().ok().filter(|port| *port != 0)?),
        None => (text, default_port),
    };
    url::Host::parse(host.trim()).ok().map(|host| format!("{host}:{port}"))
}
