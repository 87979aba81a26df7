//! How a request left its queue without being consumed.

use crate::model::event::Stage;
use crate::model::flow::DlqLocation;
use crate::model::{MessageEvent, Timestamp};

/// An expiry or a dead letter. Of two removals of one message, the lesser by `Ord` counts.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Removal {
    /// Sorts first, because an expired message is often sent on to a dead-letter queue.
    Expired {
        at: Timestamp,
    },
    DeadLettered {
        at: Timestamp,
        location: DlqLocation,
    },
}

impl Removal {
    pub fn of(event: &MessageEvent) -> Option<Self> {
        let at = event.sent.noticed();
        match &event.stage {
            Stage::Expired => Some(Self::Expired { at }),
            Stage::DeadLettered { queue, message_id } => {
                let id = message_id.as_deref().map(str::to_owned);
                Some(Self::DeadLettered {
                    at,
                    location: DlqLocation { queue: queue.to_string(), id },
                })
            }
            _ => None,
        }
    }

    pub fn at(&self) -> Timestamp {
        let (Self::Expired { at } | Self::DeadLettered { at, .. }) = self;
        *at
    }
}
