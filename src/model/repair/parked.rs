//! Remembers the origins of messages that a job has moved ("parked"), on a broker that overwrites a
//! message's origin when it moves the message.

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::{MessageSummary, Origin};
use crate::model::ids::{hash, mix};

const NOT_DEAD: &str =
    "it is no dead letter: it was replayed or moved here from a dead-letter queue; move it instead";

/// What earlier moves into one queue have recorded.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ParkedOrigins(HashMap<u64, Origin>);

/// The id tells apart the copies of one message that failed in different subscriptions.
fn key(moved_from: &str, id: i64, identity: Option<u64>) -> u64 {
    hash(mix(id.cast_unsigned(), identity.unwrap_or_default()), moved_from.as_bytes())
}

impl ParkedOrigins {
    /// `id` is the one that the message had in `moved_from`.
    pub fn add(&mut self, moved_from: &str, id: i64, identity: Option<u64>, origin: Origin) {
        self.0.insert(key(moved_from, id, identity), origin);
    }

    pub fn merge(&mut self, other: Self) {
        self.0.extend(other.0);
    }

    /// Gives a parked message the origin that it had before the move. A message that was replayed
    /// out of a dead-letter queue is no dead letter, and loses its origin.
    pub fn restore(&self, summary: &mut MessageSummary) {
        let moved = summary.origin.queue.as_ref().zip(summary.previous_id);
        let known = moved.and_then(|(from, id)| self.0.get(&key(from, id, summary.identity)));
        match known {
            // A message that had no origin before goes back to the queue that it was moved from.
            Some(Origin { address: None, .. }) => {}
            Some(origin @ Origin { address: Some(address), .. }) => {
                if let Some(request) = &mut summary.request {
                    request.address = address.clone();
                }
                summary.origin = origin.clone();
                // The time is that of the move.
                summary.died_at = summary.expired_at;
            }
            None if summary.is_from_dlq => {
                summary.origin = Origin::default();
                summary.replay_to = Some(Err(NOT_DEAD.into()));
                (summary.request, summary.died_at, summary.error_text) = (None, None, None);
            }
            None => {}
        }
    }
}
