//! The flags by which a command finds the agent.

use std::path::PathBuf;

use clap::Args;

/// How to reach a running agent.
#[derive(Debug, Default, Args)]
pub struct AgentFlags {
    /// The agent to ask
    #[arg(
        long,
        value_name = "URL",
        env = "BROKERSCOPE_AGENT",
        default_value = "http://127.0.0.1:7420",
        hide_env_values = true
    )]
    pub agent: String,
    /// The agent's token, if it has one
    #[arg(long, env = "BROKERSCOPE_TOKEN", hide_env_values = true)]
    pub token: Option<String>,
    /// The agent's admin token, which changes need
    #[arg(long, value_name = "TOKEN", env = "BROKERSCOPE_ADMIN_TOKEN", hide_env_values = true)]
    pub admin_token: Option<String>,
    /// The authority of the agent's certificate, in PEM, if the system does not trust that
    #[arg(long, value_name = "FILE", env = "BROKERSCOPE_CA_FILE", hide_env_values = true)]
    pub ca_file: Option<PathBuf>,
    /// Print the API's JSON
    #[arg(long)]
    pub json: bool,
}
