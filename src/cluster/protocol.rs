//! What members say to each other.
//!
//! After a `Hello` in JSON, each message is a `Head` and its body in postcard, which has no field
//! names. So any change to a type in here, or to a `Rpc`, takes a new version, and the old form
//! must still be spoken to a member that has only that.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::refusals::other_shard_count;
use crate::model::capture::offsets::TopicOffsets;
use crate::model::capture::sampler::WatchList;
use crate::model::capture::tap::TapSpec;
use crate::model::cluster::Member;
use crate::model::{Name, Observation, Timestamp};

/// In bytes, with room to spare.
const USUAL_EVENT: usize = 256;
pub const VERSIONS: RangeInclusive<u32> = 1..=1;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Hello {
    pub versions: RangeInclusive<u32>,
    pub member: Member,
    pub shards: u32,
    /// The kind of each broker, by name.
    pub brokers: BTreeMap<Name, String>,
}

impl Hello {
    /// The newest version that both speak, or why the two cannot work together.
    pub fn agree_with(&self, theirs: &Self) -> Result<u32, String> {
        let version = *self.versions.end().min(theirs.versions.end());
        if !self.versions.contains(&version) || !theirs.versions.contains(&version) {
            return Err(format!(
                "it speaks versions {:?} of the link, and this agent {:?}; upgrade the older, one release at a time",
                theirs.versions, self.versions
            ));
        }
        if theirs.shards != self.shards {
            return Err(other_shard_count(theirs.shards, self.shards));
        }
        let mut shared = self
            .brokers
            .iter()
            .filter_map(|(name, kind)| Some((name, kind, theirs.brokers.get(name)?)));
        shared.find(|(_, ours, theirs)| ours != theirs).map_or(Ok(version), |(name, ours, theirs)| {
            Err(format!("its broker {name} is {theirs}, and this agent's is {ours}; give different brokers different names"))
        })
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Head<'a> {
    /// A `Dispatch` follows, with this many messages in it.
    Dispatch {
        messages: u64,
    },
    /// One dispatch has been dealt with, and what came of it stored.
    Receipt {
        messages: u64,
        bytes: usize,
    },
    Rpc {
        number: u64,
        name: &'a str,
    },
    Answer {
        number: u64,
        failure: Option<&'a str>,
    },
    Ping {
        sent_at: Timestamp,
    },
    Pong {
        sent_at: Timestamp,
        answered_at: Timestamp,
    },
}

/// Only a sequence of unknown length could fail, and would show as a malformed frame.
pub fn encode(head: &Head, body: &impl Serialize) -> Vec<u8> {
    let messages = if let Head::Dispatch { messages } = head { *messages as usize } else { 0 };
    postcard::to_extend(&(head, body), Vec::with_capacity((messages + 1) * USUAL_EVENT))
        .unwrap_or_default()
}

/// News of one broker, which is taken in in the order of its sending.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Dispatch {
    pub broker: Name,
    pub message: PeerMessage,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum PeerMessage {
    Observations(Vec<Observation>),
    /// What the sender's flows need watched.
    WatchList(Arc<WatchList>),
    Taps {
        specs: Vec<TapSpec>,
        changed_at: Timestamp,
    },
    /// Where the sender stands in a log, and the readers with which it is ready to share that.
    Offsets {
        positions: Vec<TopicOffsets>,
        group: Vec<u64>,
    },
}

/// Something that one member asks another. One that does not know the name says so, and the link holds.
pub trait Rpc: Serialize + DeserializeOwned + Send + Sync + 'static {
    const NAME: &'static str;
    type Answer: Serialize + DeserializeOwned + Send + 'static;
}
