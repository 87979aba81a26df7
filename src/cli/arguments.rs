//! Commands and their flags.

use std::path::PathBuf;

use clap::{Args, Parser, Subcommand};

use super::repair::arguments as repair;
use super::text::local_time;
use crate::cli::agent_flags::AgentFlags;
use crate::config::Overrides;

/// Shows which requests on a message broker were answered, how fast, and which were not and why.
#[derive(Debug, Parser)]
#[command(
    name = "brokerscope",
    version,
    after_help = "Start with: brokerscope run --broker tcp://user:password@host:61616, amqp://user:password@host or kafka://host:9092"
)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Watch a broker, until interrupted
    Run(Run),
    /// Check what can be seen on a broker, and say how to see more
    Doctor(Doctor),
    /// Remove the taps that stopped agents have left on a broker
    Cleanup(Cleanup),
    /// Counts, latency and coverage for each route
    Stats(Stats),
    /// Which services call which routes and operations, and which answer
    Map(Scope),
    /// Say what is happening on a route
    Why(Why),
    /// List flows, newest first
    Flows(Flows),
    /// Show one flow and its timeline
    Flow(Flow),
    /// Print flows as they change
    Watch(Watch),
    /// Queue counters, consumers and findings
    Queues(Queues),
    /// Each stream's leader and replicas, and where its clients are
    Topology(repair::Place),
    /// The agents that work together, their shards, and what each reads
    Cluster(AgentFlags),
    /// See every request of a route for a while; with no route, list the taps
    Tap(Tap),
    /// Search, export, edit, send, move and remove a queue's messages
    #[command(subcommand)]
    Messages(repair::Messages),
    /// Find, group, replay and purge dead letters
    #[command(subcommand)]
    Dlq(repair::Dlq),
    /// List, follow, resume, cancel and undo jobs
    Jobs(repair::Jobs),
    /// What was done to a broker, and by whom
    Audit(Audit),
    /// Copy the database, also while its agent runs
    Backup(Backup),
    /// Succeed if the agent on this machine answers; for a container's health check
    Health(Health),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
}

/// Which brokers to work on.
#[derive(Debug, Args)]
pub struct Target {
    /// A configuration file
    #[arg(long, short, value_name = "FILE", env = "BROKERSCOPE_CONFIG", hide_env_values = true)]
    pub config: Option<PathBuf>,
    /// A node: tcp://user:password@host:61616 for Artemis, amqp://user:password@host/vhost for RabbitMQ, kafka://host:9092 for Kafka; repeat it for each
    #[arg(long, value_name = "URL", env = "BROKERSCOPE_BROKER", hide_env_values = true)]
    pub broker: Vec<String>,
}

impl From<Target> for Overrides {
    fn from(target: Target) -> Self {
        Self { config_file: target.config, broker_urls: target.broker, ..Self::default() }
    }
}

#[derive(Debug, Args)]
pub struct Run {
    #[command(flatten)]
    pub target: Target,
    /// How messages are seen: sample, or wire or tap for all of them [default: sample]
    #[arg(long, value_name = "MODE", env = "BROKERSCOPE_CAPTURE", hide_env_values = true)]
    pub capture: Option<String>,
    /// The SQLite database [default: brokerscope.db]
    #[arg(long, value_name = "FILE", env = "BROKERSCOPE_DB", hide_env_values = true)]
    pub db: Option<PathBuf>,
    /// Where the console and the API listen [default: 127.0.0.1:7420]
    #[arg(long, value_name = "ADDR", env = "BROKERSCOPE_LISTEN", hide_env_values = true)]
    pub listen: Option<String>,
    /// Where spans go, such as http://tempo:4318
    #[arg(long, value_name = "URL")]
    pub otlp: Option<String>,
    /// Do not print the flows that wait in a queue or fail
    #[arg(long, short)]
    pub quiet: bool,
    /// Print each flow as a line of JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Debug, Args)]
pub struct Backup {
    /// The new file to write
    pub file: PathBuf,
    /// The agent's configuration file
    #[arg(long, short, value_name = "FILE", env = "BROKERSCOPE_CONFIG", hide_env_values = true)]
    pub config: Option<PathBuf>,
    /// The agent's database [default: brokerscope.db]
    #[arg(long, value_name = "FILE", env = "BROKERSCOPE_DB", hide_env_values = true)]
    pub db: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Debug, Args)]
pub struct Stats {
    /// Give a row to each route, or to each operation of each route
    #[arg(long, value_enum, default_value_t = GroupBy::Route, ignore_case = true)]
    pub by: GroupBy,
    #[command(flatten)]
    pub scope: Scope,
}

#[derive(Debug, Args)]
pub struct Scope {
    /// How far back to look
    #[arg(long, short, value_name = "DURATION", default_value = "15m")]
    pub window: Option<String>,
    /// Only this request address, or those of a pattern such as 'orders.*'
    #[arg(long, value_name = "ADDRESS")]
    pub route: Option<String>,
    /// Only on the broker of this name
    #[arg(long, value_name = "NAME")]
    pub broker: Option<String>,
    #[command(flatten)]
    pub agent: AgentFlags,
}

#[derive(Debug, Args)]
pub struct Selection {
    /// Only this request address, or those of a pattern such as 'orders.*'
    #[arg(long, value_name = "ADDRESS")]
    pub route: Option<String>,
    /// Only these states, such as timed_out,orphaned
    #[arg(long, value_name = "STATES")]
    pub state: Option<String>,
}

#[derive(Debug, Args)]
pub struct Flows {
    /// Only this method, task or pattern
    #[arg(long)]
    pub operation: Option<String>,
    /// Only calls from this service
    #[arg(long, value_name = "SERVICE")]
    pub requester: Option<String>,
    /// Only calls that this service took
    #[arg(long, value_name = "SERVICE")]
    pub responder: Option<String>,
    /// Only on the broker of this name
    #[arg(long, value_name = "NAME")]
    pub broker: Option<String>,
    #[command(flatten)]
    pub selection: Selection,
    /// Sent from this time on (06:17), or this long ago (10m)
    #[arg(long, value_name = "TIME", value_parser = local_time)]
    pub since: Option<String>,
    /// Sent before this time, or this long ago
    #[arg(long, value_name = "TIME", value_parser = local_time)]
    pub until: Option<String>,
    /// Only flows with this correlation id
    #[arg(long, value_name = "ID")]
    pub correlation_id: Option<String>,
    /// Only flows whose request has this message id
    #[arg(long, value_name = "ID")]
    pub message_id: Option<String>,
    /// Only flows in this trace
    #[arg(long, value_name = "ID")]
    pub trace_id: Option<String>,
    /// How many to show
    #[arg(long, short = 'n', value_name = "N", default_value_t = 50)]
    pub limit: u32,
    /// Carry on from an earlier page
    #[arg(long, allow_hyphen_values = true)]
    pub cursor: Option<String>,
    #[command(flatten)]
    pub agent: AgentFlags,
}

#[derive(Debug, Args)]
pub struct Flow {
    /// The id that `flows` shows
    pub id: String,
    #[command(flatten)]
    pub agent: AgentFlags,
}

#[derive(Debug, Args)]
pub struct Watch {
    #[command(flatten)]
    pub selection: Selection,
    #[command(flatten)]
    pub agent: AgentFlags,
}

#[derive(Debug, Args)]
pub struct Queues {
    /// Only the broker of this name
    #[arg(long, value_name = "NAME")]
    pub broker: Option<String>,
    /// Include temporary queues in the table
    #[arg(long, short)]
    pub all: bool,
    #[command(flatten)]
    pub agent: AgentFlags,
}

#[derive(Debug, Args)]
pub struct Cleanup {
    #[command(flatten)]
    pub target: Target,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Debug, Args)]
pub struct Doctor {
    #[command(flatten)]
    pub target: Target,
    /// The mode to check for: sample, wire or tap
    #[arg(long, value_name = "MODE", env = "BROKERSCOPE_CAPTURE", hide_env_values = true)]
    pub capture: Option<String>,
    /// Only check the configuration, and print the permissions that it needs
    #[arg(long)]
    pub offline: bool,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Debug, Args)]
pub struct Why {
    /// A request address, or a pattern such as 'orders.*'
    pub route: String,
    /// How far back to look
    #[arg(long, short, value_name = "DURATION", default_value = "15m")]
    pub window: String,
    /// Only on the broker of this name
    #[arg(long, value_name = "NAME")]
    pub broker: Option<String>,
    #[command(flatten)]
    pub agent: AgentFlags,
}

#[derive(Debug, Args)]
pub struct Tap {
    /// A request address, a pattern, or '*' for every route
    pub route: Option<String>,
    /// How long to tap
    #[arg(
        long = "for",
        value_name = "DURATION",
        default_value = "10m",
        requires = "route",
        conflicts_with = "stop"
    )]
    pub length: String,
    /// Stop this route's tap, or with no route every tap
    #[arg(long)]
    pub stop: bool,
    /// The broker's name, if the agent has several
    #[arg(long, value_name = "NAME")]
    pub broker: Option<String>,
    #[command(flatten)]
    pub agent: AgentFlags,
}

#[derive(Debug, Args)]
pub struct Health {
    /// The agent to ask [default: where `run` listens with the same settings]
    #[arg(long, value_name = "URL", env = "BROKERSCOPE_AGENT", hide_env_values = true)]
    pub agent: Option<String>,
    /// The authority of that agent's certificate, in PEM, if the system does not trust that
    #[arg(long, value_name = "FILE", env = "BROKERSCOPE_CA_FILE", hide_env_values = true)]
    pub ca_file: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
    /// The agent's configuration file
    #[arg(long, short, value_name = "FILE", env = "BROKERSCOPE_CONFIG", hide_env_values = true)]
    pub config: Option<PathBuf>,
    /// Where the agent listens
    #[arg(long, value_name = "ADDR", env = "BROKERSCOPE_LISTEN", hide_env_values = true)]
    pub listen: Option<String>,
}

#[derive(Debug, Args)]
pub struct Audit {
    /// How many entries to show
    #[arg(long, short = 'n', value_name = "N", default_value_t = 50)]
    pub limit: u32,
    #[command(flatten)]
    pub agent: AgentFlags,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum GroupBy {
    Route,
    Operation,
}
