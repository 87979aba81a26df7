//! The keys of `[agent]` that say where and how the console and the API are served.

use std::net::{SocketAddr, ToSocketAddrs};

use anyhow::Result;

use super::error::{invalid, require};
use super::values::check_path;
use super::{DEFAULT_LISTEN, Overrides, file};
use crate::model::secrets::may_hold_secret;
use crate::tls::ServerTls;

/// First segments that would hide the routes that are also served without the base path.
const RESERVED_SEGMENTS: [&str; 5] = ["api", "healthz", "readyz", "metrics", "openapi.json"];

#[derive(Clone, Debug, PartialEq)]
pub struct Serving {
    pub listen: SocketAddr,
    pub tls: Option<ServerTls>,
    /// Empty, or a path that starts with a slash and does not end with one.
    pub base_path: String,
}

impl Serving {
    pub fn scheme(&self) -> &'static str {
        if self.tls.is_some() { "https" } else { "http" }
    }
}

pub fn resolve(section: &file::Agent, overrides: &Overrides) -> Result<Serving> {
    if let Some(tls) = &section.tls {
        check_path("agent.tls.cert_file", Some(&tls.cert_file))?;
        check_path("agent.tls.key_file", Some(&tls.key_file))?;
    }
    let listen = overrides.listen.as_deref().or(section.listen.as_deref());
    Ok(Serving {
        listen: listen_address(listen.unwrap_or(DEFAULT_LISTEN).trim())?,
        tls: section.tls.clone(),
        base_path: base_path(section.base_path.as_deref().unwrap_or_default())?,
    })
}

fn listen_address(text: &str) -> Result<SocketAddr> {
    let whole =
        if text.parse::<u16>().is_ok() { format!("127.0.0.1:{text}") } else { text.to_owned() };
    // A URL given here by mistake may hold a password, and must not reach a name server.
    let addresses = if may_hold_secret(text) { None } else { whole.to_socket_addrs().ok() };
    let found = addresses.and_then(|all| all.min_by_key(SocketAddr::is_ipv6));
    found.ok_or_else(|| {
        invalid!(
            "agent.listen",
            "{text:?} is not an address and port: give one such as {DEFAULT_LISTEN}"
        )
    })
}

fn base_path(text: &str) -> Result<String> {
    let segments: Vec<_> = text.trim().split('/').filter(|it| !it.is_empty()).collect();
    let is_plain = |segment: &&str| {
        !matches!(*segment, "." | "..")
            && segment.bytes().all(|it| it.is_ascii_alphanumeric() || b"-._~".contains(&it))
    };
    require!(
        segments.iter().all(is_plain),
        "agent.base_path",
        "this must be only a path, of letters, digits, hyphens, dots and underscores: give one such as \"/brokerscope\""
    );
    require!(
        segments.first().is_none_or(|first| !RESERVED_SEGMENTS.contains(first)),
        "agent.base_path",
        "the agent has a route of its own at /{}: give another path, such as \"/brokerscope\"",
        segments[0]
    );
    Ok(segments.iter().flat_map(|segment| ["/", segment]).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_base_path_is_the_same_however_its_slashes_are_typed() {
        for typed in ["/ops/scope", "ops/scope", "/ops/scope/", " /ops//scope "] {
            assert_eq!(base_path(typed).unwrap(), "/ops/scope");
        }
        assert_eq!(base_path("/").unwrap(), "");
        for wrong in ["https://ops.example/scope", "/a b", "/../x", "/api", "/\"><b>"] {
            assert!(format!("{:#}", base_path(wrong).unwrap_err()).contains("/brokerscope"));
        }
    }
}
