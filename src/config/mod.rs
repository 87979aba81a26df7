//! The agent's settings: read from a file, flags and the environment, and checked once.
//!
//! `sources` gathers the input, and `text` parses it into the raw keys of `file`, with the
//! overrides of `variables`. `resolve` then applies flags and defaults, and checks the result. A
//! flag wins over a `BROKERSCOPE_SECTION_KEY` variable, which wins over the file. A reload changes
//! only the [`Live`] values. Errors name the key at fault, and must not quote a secret.

mod broker_url;
mod cluster;
mod console;
mod conventions;
mod endpoint;
mod error;
mod file;
mod http_url;
mod kafka;
mod live;
mod login;
mod nodes;
mod oauth;
mod otlp;
mod provider;
mod rabbitmq;
mod reload;
mod resolve;
mod routes;
mod serving;
mod sources;
#[cfg(test)]
mod tests;
mod text;
pub mod values;
mod variables;

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;

pub use self::cluster::{ClusterConfig, DEFAULT_SHARDS};
pub use self::console::ConsoleConfig;
pub use self::endpoint::Endpoint;
pub use self::http_url::http_url;
pub use self::kafka::{KafkaConfig, Mechanism};
pub use self::live::Live;
pub use self::login::{Login, LoginMethod, read_secret};
pub use self::oauth::{ClientCredentials, TokenSource};
pub use self::otlp::{OtlpConfig, OtlpProtocol};
pub use self::rabbitmq::RabbitConfig;
pub use self::reload::Reloaded;
pub use self::serving::Serving;
use self::sources::Sources;
pub use self::values::Secret;

use crate::model::bounds::Limits;
use crate::model::capture::profile::SourceProfile;
use crate::model::conventions::dead_letters::Declared;
use crate::model::conventions::{Broker, Interpreter};
use crate::model::correlate::tracker;
use crate::model::flow::Capture;
use crate::model::route::RouteRules;
use crate::model::{Name, TimeDelta};
use crate::tls::TlsFiles;

pub const DEFAULT_LISTEN: &str = "127.0.0.1:7420";

/// Looks up an environment variable.
pub type Environment<'a> = &'a dyn Fn(&str) -> Option<String>;

#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    pub agent: AgentConfig,
    pub otlp: Option<OtlpConfig>,
    pub console: ConsoleConfig,
    /// A job on more messages than this needs an override.
    pub bulk_cap: u64,
    /// In bytes, for the archives of all replays and moves.
    pub max_archive_size: u64,
    pub brokers: Vec<BrokerConfig>,
    pub cluster: Option<ClusterConfig>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct AgentConfig {
    pub name: String,
    pub serving: Serving,
    pub database: PathBuf,
    pub retention: TimeDelta,
    pub max_database_size: u64,
    pub tokens: Live<Tokens>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Tokens {
    pub reader: Option<Secret>,
    pub admin: Option<Secret>,
}

impl Tokens {
    /// The admin token first.
    pub fn all(&self) -> impl Iterator<Item = &Secret> {
        self.admin.iter().chain(&self.reader)
    }

    pub fn is_empty(&self) -> bool {
        self.all().next().is_none()
    }
}

#[derive(Clone, Debug, PartialEq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum BrokerKind {
    Artemis,
    RabbitMq(Arc<RabbitConfig>),
    Kafka(Arc<KafkaConfig>),
}

impl BrokerKind {
    /// The broker, as conventions name it.
    pub fn for_conventions(&self) -> Broker {
        match self {
            Self::Artemis => Broker::Artemis,
            Self::RabbitMq(_) => Broker::RabbitMq,
            Self::Kafka(_) => Broker::Kafka,
        }
    }

    /// The broker's `messaging.system` in OpenTelemetry's conventions.
    pub fn messaging_system(&self) -> &'static str {
        match self {
            Self::Artemis => "activemq",
            Self::RabbitMq(_) => "rabbitmq",
            Self::Kafka(_) => "kafka",
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct BrokerConfig {
    pub name: Name,
    pub kind: BrokerKind,
    /// The nodes that have queues of their own. A RabbitMQ or Kafka cluster counts as one node,
    /// named after its first URL.
    pub nodes: Vec<NodeConfig>,
    pub tls: TlsFiles,
    pub capture: Capture,
    /// How long `capture = "tap"` lasts from the start.
    pub tap_for: Option<TimeDelta>,
    /// `None` lets the broker's version decide.
    pub tap_temporary_queues: Option<bool>,
    pub sample_interval: TimeDelta,
    /// Management calls a second, for each node.
    pub management_rate: std::num::NonZeroU32,
    pub routes: Live<RouteRules>,
    /// Reads message headers by the rules in `routes`. A reload updates both.
    pub interpreter: Interpreter,
    pub dead_letter_queues: Vec<String>,
    pub dead_letter_conventions: Arc<[Declared]>,
}

impl BrokerConfig {
    pub fn tracker_settings(&self, profile: SourceProfile, is_member: bool) -> tracker::Settings {
        tracker::Settings {
            broker: self.name.clone(),
            node_count: self.nodes.len(),
            rules: RouteRules::clone(&self.routes.get()),
            sample_interval: self.sample_interval,
            profile,
            is_member,
            limits: Limits::DEFAULT,
        }
    }

    /// Every endpoint that `urls` lists.
    pub fn endpoints(&self) -> Vec<&Endpoint> {
        let listed = match &self.kind {
            BrokerKind::Artemis => &self.nodes,
            BrokerKind::RabbitMq(cluster) => &cluster.nodes,
            BrokerKind::Kafka(cluster) => &cluster.nodes,
        };
        listed.iter().map(|node| &node.endpoint).collect()
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct NodeConfig {
    pub endpoint: Endpoint,
    pub login: Live<Login>,
    pub management: Option<(url::Url, Live<Login>)>,
}

/// Flags, which win over the file.
#[derive(Clone, Debug, Default)]
pub struct Overrides {
    pub config_file: Option<PathBuf>,
    pub broker_urls: Vec<String>,
    pub capture: Option<String>,
    pub database: Option<PathBuf>,
    pub listen: Option<String>,
    pub otlp: Option<String>,
}

impl Config {
    pub fn load(overrides: &Overrides) -> Result<Self> {
        Sources::gather(overrides)?.resolve(overrides)
    }

    /// Where an agent with these settings listens. The other settings need not be complete.
    pub fn serving(overrides: &Overrides) -> Result<Serving> {
        Sources::gather(overrides)?.read(|file, _| serving::resolve(&file.agent, overrides))
    }

    /// The database of an agent with these settings. The other settings need not be complete.
    pub fn database_path(overrides: &Overrides) -> Result<PathBuf> {
        Sources::gather(overrides)?.read(|file, _| resolve::database_path(&file.agent, overrides))
    }

    #[cfg(test)]
    pub fn from_text(text: &str) -> Self {
        Sources { bytes: text.into(), ..Sources::default() }.resolve(&Overrides::default()).unwrap()
    }
}
