//! Says why a peer was refused, without letting it flood the log.

use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use foldhash::HashMap;
use tokio::time::Instant;

use crate::export::metrics::Metrics;
use crate::lock;
use crate::model::text::printable;

const QUIET_PERIOD: Duration = Duration::from_secs(60);
const MOST_IN_A_PERIOD: usize = 32;

pub struct Refusals {
    told: Mutex<HashMap<(IpAddr, Refusal), Instant>>,
    metrics: Arc<Metrics>,
}

impl Refusals {
    pub fn new(metrics: Arc<Metrics>) -> Self {
        Self { told: Mutex::default(), metrics }
    }

    pub fn tell(&self, peer: std::net::SocketAddr, why: &Refusal) {
        self.metrics.count_member_event("refused");
        let mut told = lock(&self.told);
        let key = (peer.ip(), why.clone());
        told.retain(|_, at| at.elapsed() < QUIET_PERIOD);
        if told.len() < MOST_IN_A_PERIOD && !told.contains_key(&key) {
            told.insert(key, Instant::now());
            tracing::warn!("cluster: refused {peer}: {}; {}", printable(&why.cause), why.remedy);
        }
    }

    /// The refusals that were logged recently.
    pub fn recent(&self) -> Vec<Refusal> {
        let told = lock(&self.told);
        let recent = told.iter().filter(|(_, at)| at.elapsed() < QUIET_PERIOD * 2);
        recent
            .map(|((peer, why), _)| Refusal {
                cause: format!("{peer} was refused: {}", why.cause),
                remedy: why.remedy,
            })
            .collect()
    }
}

/// Why a peer is refused.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Refusal {
    pub cause: String,
    pub remedy: &'static str,
}

impl Refusal {
    pub(super) fn wrong_secret() -> Self {
        Self {
            cause: "it has another secret, or is no brokerscope agent".to_owned(),
            remedy: "give every member the same cluster.secret",
        }
    }

    pub(super) fn other_protocol() -> Self {
        Self {
            cause:
                "it runs a release with another cluster protocol, and forms a cluster of its own"
                    .to_owned(),
            remedy: "run the same release on every member",
        }
    }

    pub(super) fn other_shard_count(theirs: u32, ours: u32) -> Self {
        Self {
            cause: format!("it has {theirs} shards, and this agent {ours}"),
            remedy: "give every member the same cluster.shards",
        }
    }

    pub(super) fn not_an_agent(cause: String) -> Self {
        Self { cause, remedy: "check that only brokerscope agents reach this port" }
    }
}
