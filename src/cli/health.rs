//! `brokerscope health`

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use super::arguments;
use super::client::Client;
use crate::cli::agent_flags::AgentFlags;
use crate::config::{Config, Overrides};

pub async fn check(options: arguments::Health) -> anyhow::Result<()> {
    let flags = |agent| AgentFlags {
        agent,
        ca_file: options.ca_file,
        json: options.json,
        ..AgentFlags::default()
    };
    let client = match options.agent.filter(|url| !url.is_empty()) {
        Some(url) => Client::new(flags(url))?,
        None => {
            let overrides = Overrides {
                config_file: options.config,
                listen: options.listen,
                ..Overrides::default()
            };
            let serving = Config::serving(&overrides)?;
            let client = Client::new(flags(format!(
                "{}://{}",
                serving.scheme(),
                from_this_machine(serving.listen)
            )))?;
            if serving.tls.is_some() { client.trusting_any_certificate()? } else { client }
        }
    };
    client.check_health().await?;
    client.print(&serde_json::json!({"status": "ok"}), |_| "ok".to_owned())
}

fn from_this_machine(listen: SocketAddr) -> SocketAddr {
    match listen {
        _ if !listen.ip().is_unspecified() => listen,
        SocketAddr::V4(_) => (Ipv4Addr::LOCALHOST, listen.port()).into(),
        SocketAddr::V6(_) => (Ipv6Addr::LOCALHOST, listen.port()).into(),
    }
}
