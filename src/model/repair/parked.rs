//! Remembers the origins of messages that a job has moved ("parked"), on a broker that overwrites a
//! message's origin when it moves the message.

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::{MessageSummary, Origin};
use crate::model::ids::{hash, mix};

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

    /// Gives a parked message the origin that it had before the move.
    pub fn restore(&self, summary: &mut MessageSummary) {
        let (Some(moved_from), Some(id)) = (&summary.origin.queue, summary.previous_id) else {
            return;
        };
        // A message that had no origin before goes back to the queue that it was moved from.
        let known = self.0.get(&key(moved_from, id, summary.identity));
        let Some(origin) = known.filter(|origin| origin.address.is_some()) else { return };
        if let (Some(request), Some(address)) = (&mut summary.request, &origin.address) {
            request.address = address.clone();
        }
        summary.origin = origin.clone();
    }
}
