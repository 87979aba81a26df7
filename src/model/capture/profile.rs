//! What a source of observations can see and prove.
//!
//! Each adapter declares a [`SourceProfile`] for each of its sources. Code outside the adapters
//! decides by the profile, and never by the kind of broker.

use serde::{Deserialize, Serialize};

use crate::model::flow::Capture;
use crate::model::time_bounds::Clock;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SourceProfile {
    pub visibility: Visibility,
    pub clock: Clock,
    /// How the source shows that it missed nothing. With no proof, silence is never a failure.
    pub proof: Option<Proof>,
    /// The source reports the delivery of each message whose publication it reports.
    pub sees_deliveries: bool,
    /// Consumers are reported as they attach and leave.
    pub sees_consumers: bool,
    /// A reply that carries no id is reported too, and can be paired by its destination.
    pub sees_replies_without_id: bool,
}

/// Which messages a source reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Visibility {
    /// No messages: the source reads only the broker's counters.
    CountersOnly,
    /// The messages that the broker announces, once each and without their headers.
    Announced,
    /// The messages that are in a queue when it is browsed. The same message may be found again.
    Browsed,
    /// Every message on the addresses that the source is given, once each.
    ChosenAddresses,
    /// Every message of every route, once each.
    AllAddresses,
}

/// What a claim of completeness rests on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Proof {
    /// The messages that were seen add up to the broker's own counters.
    Counters,
    /// A marker has passed through the agent's own queue, behind every copy made before it.
    Marker,
    /// The broker keeps its messages, and every offset up to a checkpoint has been read.
    Offsets,
    /// The TCP stream of every connection that the broker lists has been read, with no hole.
    Streams,
}

impl SourceProfile {
    /// The packets on a broker's ports, beside its notifications of consumers.
    pub const WIRE: Self = Self {
        proof: Some(Proof::Streams),
        sees_deliveries: true,
        sees_consumers: true,
        sees_replies_without_id: true,
        ..Self::new(Visibility::AllAddresses)
    };

    /// A source that promises nothing beyond `visibility`. Adapters add what theirs can do.
    pub const fn new(visibility: Visibility) -> Self {
        Self {
            visibility,
            clock: Clock::Agent,
            proof: None,
            sees_deliveries: false,
            sees_consumers: false,
            sees_replies_without_id: false,
        }
    }

    /// Whether the source sees messages in transit, so that fast ones are not missed.
    pub fn sees_every_message(self) -> bool {
        matches!(self.visibility, Visibility::ChosenAddresses | Visibility::AllAddresses)
    }

    /// Whether reading can pause and resume from a checkpoint without missing a message.
    pub fn is_resumable(self) -> bool {
        self.proof == Some(Proof::Offsets)
    }

    /// The value that users see for the flows of this source.
    pub fn capture(self) -> Capture {
        match self.proof {
            Some(Proof::Streams) => Capture::Wire,
            _ if self.sees_every_message() => Capture::Tap,
            _ => Capture::Sample,
        }
    }
}
