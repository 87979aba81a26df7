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
    told: Mutex<HashMap<(IpAddr, String), Instant>>,
    metrics: Arc<Metrics>,
}

impl Refusals {
    pub fn new(metrics: Arc<Metrics>) -> Self {
        Self { told: Mutex::default(), metrics }
    }

    pub fn tell(&self, peer: std::net::SocketAddr, why: &str) {
        self.metrics.count_member_event("refused");
        let (mut told, key) = (lock(&self.told), (peer.ip(), why.to_owned()));
        told.retain(|_, at| at.elapsed() < QUIET_PERIOD);
        if told.len() < MOST_IN_A_PERIOD && !told.contains_key(&key) {
            told.insert(key, Instant::now());
            tracing::warn!("cluster: refused {peer}: {}", printable(why));
        }
    }

    /// Those that were logged lately.
    pub fn recent(&self) -> Vec<String> {
        let told = lock(&self.told);
        let recent = told.iter().filter(|(_, at)| at.elapsed() < QUIET_PERIOD * 2);
        recent.map(|((peer, why), _)| format!("{peer} was refused: {why}")).collect()
    }
}

pub const WRONG_SECRET: &str =
    "it has another secret, or is no brokerscope agent; give every member the same cluster.secret";

pub fn other_shard_count(theirs: u32, ours: u32) -> String {
    format!(
        "it has {theirs} shards, and this agent {ours}; give every member the same cluster.shards"
    )
}
