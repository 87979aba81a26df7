//! What is known of a request between its publication and its final reply.

use serde::{Deserialize, Serialize};

use crate::model::call::Peer;
use crate::model::event::Stage;
use crate::model::{MessageEvent, Name, Timestamp};

/// Who sent and took a request, and what happened to it short of a final reply.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Handling {
    pub sender: Option<Peer>,
    /// The client of the last delivery, with the number of redeliveries and the time by then.
    pub consumer: Option<(u32, Timestamp, Peer)>,
    /// The last retry's number, when it was seen, and when it was due.
    pub retry: Option<(u32, Timestamp, Timestamp)>,
    pub progress_at: Option<Timestamp>,
    pub is_unroutable: bool,
    pub hides_rejection: bool,
    /// The sender, as people would name it.
    pub producer: Option<Name>,
    pub acknowledged_at: Option<Timestamp>,
    pub rejected_at: Option<Timestamp>,
    pub is_refused: bool,
}

impl Handling {
    pub(super) fn of(event: &MessageEvent) -> Self {
        let seen_at = event.sent.noticed();
        let due = event.call.request.as_ref().and_then(|details| details.due);
        let is_publish = matches!(event.stage, Stage::Published | Stage::Unroutable);
        let retry = event.attempt().filter(|attempt| *attempt > 0);
        let consumer = event.peer.clone().filter(|_| !is_publish);
        Self {
            sender: event.peer.clone().filter(|_| is_publish && retry.is_none()),
            consumer: consumer.map(|peer| (event.redeliveries, seen_at, peer)),
            retry: retry.map(|attempt| (attempt, seen_at, due.unwrap_or(seen_at))),
            progress_at: None,
            is_unroutable: event.stage == Stage::Unroutable,
            hides_rejection: event.hides_rejection,
            producer: event.client.clone().filter(|_| is_publish && retry.is_none()),
            acknowledged_at: (event.stage == Stage::Acknowledged).then_some(seen_at),
            rejected_at: (event.stage == Stage::Rejected).then_some(seen_at),
            is_refused: event.stage == Stage::Refused,
        }
    }

    pub(super) fn merge(&mut self, other: Self) {
        self.sender = self.sender.take().max(other.sender);
        self.consumer = self.consumer.take().max(other.consumer);
        self.retry = self.retry.max(other.retry);
        self.progress_at = self.progress_at.max(other.progress_at);
        self.is_unroutable |= other.is_unroutable;
        self.hides_rejection |= other.hides_rejection;
        self.producer = self.producer.take().max(other.producer);
        self.acknowledged_at = self.acknowledged_at.max(other.acknowledged_at);
        self.rejected_at = self.rejected_at.max(other.rejected_at);
        self.is_refused |= other.is_refused;
    }

    pub fn redeliveries(&self) -> u32 {
        self.consumer.as_ref().map_or(0, |(count, ..)| *count)
    }

    /// The last sign that the call is still being worked on.
    pub fn active_at(&self) -> Option<Timestamp> {
        self.progress_at.max(self.retry.map(|(_, seen_at, due)| seen_at.max(due)))
    }
}

pub(super) static NO_HANDLING: Handling = Handling {
    sender: None,
    consumer: None,
    retry: None,
    progress_at: None,
    is_unroutable: false,
    hides_rejection: false,
    producer: None,
    acknowledged_at: None,
    rejected_at: None,
    is_refused: false,
};
