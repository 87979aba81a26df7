//! What a reader sends to the owner of a shard, which may be the reader itself.

use serde::{Deserialize, Serialize};

use super::RoutingReport;
use crate::model::stats::coverage::CounterSample;
use crate::model::{MessageEvent, Name, NodeIndex, Observation, Timestamp};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Routed {
    Observation(Observation),
    /// A message that asks for a reply and may also be one, where the two roles belong to the
    /// shards of different members. Each owner handles only its own role.
    AsRequest(Box<MessageEvent>),
    AsReply(Box<MessageEvent>),
    Report(Box<RoutingReport>),
    /// Routes that other members trace, each with whether a pair has been seen on it.
    Routes(Vec<(Name, bool)>),
    /// The counters of a node's routes, up to which the reader has counted their requests.
    Counters {
        node: NodeIndex,
        at: Timestamp,
        samples: Vec<(Name, CounterSample)>,
    },
}

impl Routed {
    pub fn is_message(&self) -> bool {
        match self {
            Self::Observation(observation) => observation.is_message(),
            Self::AsRequest(_) | Self::AsReply(_) => true,
            Self::Report(_) | Self::Routes(_) | Self::Counters { .. } => false,
        }
    }
}
