//! The configuration file's keys, exactly as they are written.

use std::path::PathBuf;

use serde::Deserialize;

use super::values::{Count, Duration, Flag, List, Secret, Size};
use crate::tls::{ServerTls, TlsFiles};

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct File {
    pub agent: Agent,
    pub otlp: Otlp,
    pub safety: Safety,
    pub console: Console,
    pub broker: Vec<Broker>,
    pub convention: Vec<super::conventions::Section>,
    pub cluster: Option<Cluster>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Cluster {
    pub bind: Option<String>,
    pub advertise: Option<String>,
    pub join: List,
    pub secret: Option<Secret>,
    pub forwarding: Option<Flag>,
    pub shards: Option<Count>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Agent {
    pub name: Option<String>,
    pub listen: Option<String>,
    pub tls: Option<ServerTls>,
    pub base_path: Option<String>,
    pub database: Option<PathBuf>,
    pub retention: Option<Duration>,
    pub max_database_size: Option<Size>,
    pub token: Option<Secret>,
    pub admin_token: Option<Secret>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Otlp {
    pub endpoint: Option<String>,
    pub protocol: Option<String>,
    pub max_successes_per_second: Option<Count>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Console {
    pub grafana_url: Option<String>,
    pub tempo_datasource: Option<String>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Safety {
    pub bulk_cap: Option<Count>,
    pub max_archive_size: Option<Size>,
    pub management_rate: Option<Count>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Broker {
    pub name: Option<String>,
    pub kind: Option<String>,
    pub urls: List,
    pub vhosts: List,
    pub management_urls: List,
    pub stream_urls: List,
    pub user: Option<String>,
    pub password: Option<Secret>,
    pub password_file: Option<PathBuf>,
    pub management_user: Option<String>,
    pub management_password: Option<Secret>,
    pub sasl_mechanism: Option<String>,
    pub oauth: Option<OAuth>,
    pub aws_region: Option<String>,
    pub lookback: Option<Duration>,
    pub capture: Option<String>,
    pub tap_for: Option<Duration>,
    pub tap_temporary_queues: Option<Flag>,
    pub sample_interval: Option<Duration>,
    pub tls: Option<TlsFiles>,
    pub force_replica_for_consumers: Option<Flag>,
    pub force_leader_for_producers: Option<Flag>,
    pub discover: Option<Flag>,
    pub ignore: List,
    pub route: Vec<Route>,
    pub dlq: Vec<DeadLetterQueue>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct OAuth {
    pub token_url: Option<String>,
    pub client_id: Option<String>,
    pub client_secret: Option<Secret>,
    pub client_secret_file: Option<PathBuf>,
    pub scope: List,
    pub audience: Option<String>,
    pub ca_file: Option<PathBuf>,
    pub token_file: Option<PathBuf>,
    pub extensions: List,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Route {
    pub request: String,
    #[serde(default)]
    pub reply: List,
    pub deadline: Option<Duration>,
    pub expect_replies: Option<Count>,
    pub correlation_header: Option<String>,
    pub reply_header: Option<String>,
    pub convention: Option<String>,
    pub requester: Option<String>,
    pub responder: Option<String>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DeadLetterQueue {
    pub queue: String,
}
