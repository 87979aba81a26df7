//! The latest times at which consumers attached to and left each address.

use std::collections::VecDeque;

use foldhash::HashMap;

use serde::{Deserialize, Serialize};

use crate::model::{Name, Timestamp};

const MAX_ADDRESSES: usize = 2_000;
const MAX_EVENTS: usize = 6;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ResponderEvent {
    pub at: Timestamp,
    pub arrived: bool,
    /// The consumer's user and host.
    pub client: Name,
    /// The number of consumers on the queue after this event.
    pub remaining: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ResponderLog(HashMap<Name, VecDeque<ResponderEvent>>);

impl ResponderLog {
    pub fn add(&mut self, address: Name, event: ResponderEvent) {
        if self.0.len() >= MAX_ADDRESSES && !self.0.contains_key(&address) {
            let last_event = |events: &VecDeque<ResponderEvent>| events.back().map(|it| it.at);
            let quietest = self.0.values().map(last_event).min();
            self.0.retain(|_, events| Some(last_event(events)) != quietest);
        }
        let events = self.0.entry(address).or_default();
        if events.len() == MAX_EVENTS {
            events.pop_front();
        }
        events.push_back(event);
    }

    /// The events of `address`, oldest first.
    pub fn of(&self, address: &str) -> Vec<ResponderEvent> {
        self.0.get(address).into_iter().flatten().cloned().collect()
    }
}

/// Formats a consumer as `user@host`, or as a placeholder if the broker does not identify it.
pub fn consumer_name(user: Option<&str>, remote_address: &str) -> String {
    match remote_address {
        "" => "(not named)".to_owned(),
        _ => format!("{}@{remote_address}", user.unwrap_or("anonymous")),
    }
}
