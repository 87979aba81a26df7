//! What members say to each other.
//!
//! After the handshake each side sends a [`Hello`]. Each later message is a [`Head`] and a body.
//! All of these are in postbag's slim format, which writes a struct's length and no field names.
//!
//! These changes are compatible, so that members can be upgraded one at a time:
//!
//! - a field that is added at the end of a struct, with `#[serde(default)]`;
//! - a new [`Rpc`], since a member that does not know the name answers with an error;
//! - a variant that is added at the end of an enum, and is sent only to a member whose metadata
//!   says that it knows the variant.
//!
//! Message events have a quicker encoding, which [`packed`](super::packed) describes.
//!
//! Any other change to a type that members send takes a new [`PROTOCOL_VERSION`].

use std::collections::BTreeMap;
use std::sync::Arc;

use postbag::cfg::Slim;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::refusals::Refusal;
use crate::model::capture::offsets::TopicOffsets;
use crate::model::capture::tap::TapSpec;
use crate::model::capture::watch_list::WatchList;
use crate::model::cluster::{Member, Routed};
use crate::model::{Name, Timestamp};

/// A generous size for one encoded event, in bytes, for preallocating buffers.
const USUAL_EVENT: usize = 256;
/// Each gossip datagram carries the version, so members of two versions never learn of each other.
pub const PROTOCOL_VERSION: u8 = 4;

const FORMAT: Slim = Slim::new().with_header(false);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Hello {
    pub member: Member,
    pub shards: u32,
    /// The kind of each broker, by name.
    pub brokers: BTreeMap<Name, String>,
}

impl Hello {
    /// Returns the reason if the two members cannot work together.
    pub fn check_compatible(&self, theirs: &Self) -> Result<(), Refusal> {
        if theirs.shards != self.shards {
            return Err(Refusal::other_shard_count(theirs.shards, self.shards));
        }
        let mut shared = self
            .brokers
            .iter()
            .filter_map(|(name, kind)| Some((name, kind, theirs.brokers.get(name)?)));
        shared.find(|(_, ours, theirs)| ours != theirs).map_or(Ok(()), |(name, ours, theirs)| {
            Err(Refusal {
                cause: format!("its broker {name} is {theirs}, and this agent's is {ours}"),
                remedy: "give different brokers different names",
            })
        })
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Head {
    /// A `Dispatch` follows, with this many messages in it.
    Dispatch {
        messages: u64,
    },
    /// Acknowledges that one dispatch has been processed, and its results stored.
    Receipt {
        messages: u64,
        bytes: usize,
    },
    Rpc {
        number: u64,
        name: String,
    },
    Answer {
        number: u64,
        failure: Option<String>,
    },
    Ping {
        sent_at: Timestamp,
    },
    Pong {
        sent_at: Timestamp,
        answered_at: Timestamp,
    },
}

/// Writing to memory fails only past postbag's depth limit, which none of our types reaches.
pub fn encode(value: &impl Serialize) -> Vec<u8> {
    postbag::to_vec(FORMAT, value).unwrap_or_default()
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    postbag::from_slice(FORMAT, bytes).ok()
}

pub fn encode_message(head: &Head, body: &impl Serialize) -> Vec<u8> {
    let events = if let Head::Dispatch { messages } = head { *messages as usize } else { 0 };
    let mut message = Vec::with_capacity((events + 1) * USUAL_EVENT);
    let written = postbag::serialize(FORMAT, &mut message, head)
        .and_then(|()| postbag::serialize(FORMAT, &mut message, body));
    written.map(|()| message).unwrap_or_default()
}

/// Returns a message's head, and its body undecoded.
pub fn split_message(mut message: &[u8]) -> Option<(Head, &[u8])> {
    let head = postbag::deserialize(FORMAT, &mut message).ok()?;
    Some((head, message))
}

/// A message about one broker. A member processes dispatches in the order in which they were sent.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Dispatch {
    pub broker: Name,
    pub message: PeerMessage,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum PeerMessage {
    Routed(#[serde(with = "super::packed")] Vec<Routed>),
    /// What the sender's flows need watched.
    WatchList(Arc<WatchList>),
    Taps {
        specs: Vec<TapSpec>,
        changed_at: Timestamp,
    },
    /// The sender's offsets in a log, and the group of readers with which it is ready to share the
    /// log.
    Offsets {
        positions: Vec<TopicOffsets>,
        group: Vec<u64>,
    },
}

/// A request from one member to another. A member that does not know `NAME` answers with an error,
/// and the link stays up.
pub trait Rpc: Serialize + DeserializeOwned + Send + Sync + 'static {
    const NAME: &'static str;
    type Answer: Serialize + DeserializeOwned + Send + 'static;
}
