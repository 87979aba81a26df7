//! `brokerscope health`

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use super::client::Client;
use super::{arguments, text};
use crate::cli::agent_flags::AgentFlags;
use crate::config::{Config, Overrides};

pub async fn check(options: arguments::Health) -> anyhow::Result<()> {
    let agent = match options.agent {
        Some(url) => url,
        None => {
            let overrides = Overrides {
                config_file: options.config,
                listen: options.listen,
                ..Overrides::default()
            };
            from_this_machine(Config::serving(&overrides)?.listen).to_string()
        }
    };
    let client = Client::new(AgentFlags { agent, token: None, admin_token: None, json: false })?;
    client.check_health().await?;
    text::print("ok")
}

fn from_this_machine(listen: SocketAddr) -> SocketAddr {
    match listen {
        _ if !listen.ip().is_unspecified() => listen,
        SocketAddr::V4(_) => (Ipv4Addr::LOCALHOST, listen.port()).into(),
        SocketAddr::V6(_) => (Ipv6Addr::LOCALHOST, listen.port()).into(),
    }
}
