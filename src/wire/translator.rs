//! What an adapter adds to the wire: the meaning of messages and addresses on its kind of broker.

use crate::model::call::Peer;
use crate::model::capture::profile::SourceProfile;
use crate::model::capture::wire::counters::Counts;
use crate::model::event::{MessageRef, Stage};
use crate::model::time::least;
use crate::model::time_bounds::{Host, TimeBounds};
use crate::model::{MessageEvent, Name, Observation, Timestamp};
use crate::protocols::traffic::action::{Login, Message};
use crate::protocols::traffic::framer::BodyLimit;

pub trait Translator: Send {
    fn body_limit(&self) -> BodyLimit;

    /// Whether a connection is an agent's, or to a virtual host that is not observed.
    fn is_irrelevant(&self, login: &Login) -> bool;

    /// The service that a client is named after.
    fn service(&self, login: &Login) -> Option<Name>;

    /// A hash that a message has both when it is published and when it is delivered.
    fn fingerprint(&self, message: &Message) -> Option<u64>;

    /// Reports a message. Returns it if it is a request, whose settlement is worth reporting too.
    fn read(
        &mut self,
        message: &Message,
        passage: &Passage,
        output: &mut Output,
    ) -> Option<MessageRef>;

    /// The queue that gets a request which its consumer rejects, if that can be told.
    fn dead_letter_queue(&self, _queue: &str, _routing_key: Option<&str>) -> Option<Name> {
        None
    }

    fn note_rebind(&mut self, _exchange: &str, _at: Timestamp) {}

    /// Called several times a second. Returns the time of the oldest message that is held back.
    fn poll(&mut self, now: Timestamp, output: &mut Output) -> Option<Timestamp>;
}

/// When, where and by whom a message was published or received.
#[derive(Clone, Debug)]
pub struct Passage {
    /// `None` for a publish. For a delivery, the number of earlier deliveries.
    pub redeliveries: Option<u32>,
    /// The address of the link or the consumer, if the connection has shown one.
    pub link: Option<Name>,
    pub at: Timestamp,
    pub host: Host,
    /// The user, the address and the connection's name.
    pub client: Name,
    pub peer: Peer,
}

impl Passage {
    pub fn is_publish(&self) -> bool {
        self.redeliveries.is_none()
    }

    /// Sets an event's stage, time and client.
    pub fn stamp(&self, event: &mut MessageEvent) {
        event.client = Some(self.client.clone());
        event.peer = Some(self.peer.clone());
        match self.redeliveries {
            None => event.sent = TimeBounds::captured_at(self.at, self.host),
            Some(redeliveries) => {
                event.stage = Stage::Delivered;
                event.not_before = Some(self.at);
                event.redeliveries = event.redeliveries.max(redeliveries);
            }
        }
    }
}

#[derive(Debug, Default)]
pub struct Output {
    pub observations: Vec<Observation>,
    /// The messages that the broker's counters will count.
    pub counts: Counts,
    /// The time of a message that could not be reported. The caller takes this at once.
    pub missed_at: Option<Timestamp>,
    /// The same, for a message that was dropped at a limit.
    pub shed_at: Option<Timestamp>,
}

impl Output {
    pub fn count(&mut self, address: &Name) {
        match self.counts.get_mut(address) {
            Some(count) => *count += 1,
            None => drop(self.counts.insert(address.clone(), 1)),
        }
    }

    /// Reports the delivery of a message whose publish has been reported. Returns it if it is a request.
    pub fn deliver(&mut self, message: MessageRef, passage: &Passage) -> Option<MessageRef> {
        let request = message.reply_to.is_some().then(|| message.clone());
        let mut event = message.update(SourceProfile::WIRE, Stage::Delivered, passage.at);
        if request.is_some() {
            passage.stamp(&mut event);
        }
        self.observations.push(event.into());
        request
    }

    pub fn shed(&mut self, at: Timestamp) {
        self.shed_at = least(self.shed_at, Some(at));
    }

    pub fn miss(&mut self, at: Timestamp) {
        self.missed_at = least(self.missed_at, Some(at));
    }
}
