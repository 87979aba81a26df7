//! Tells which queues a publish reaches, from the bindings of the exchanges that are in use.
//!
//! The capture's thread asks, and never waits. An exchange that is not known is marked as wanted,
//! and is read from the management API soon after.

use std::sync::{Arc, Mutex};

use foldhash::HashMap;
use lapin::types::{AMQPValue, FieldTable};
use serde_json::Value as Json;
use smallvec::SmallVec;

use crate::brokers::BrokerError;
use crate::brokers::rabbitmq::lookup::Lookup;
use crate::brokers::rabbitmq::management::Management;
use crate::brokers::rabbitmq::policies::Policies;
use crate::brokers::rabbitmq::routing::Exchange;
use crate::model::ids::hash;
use crate::model::time::least;
use crate::model::{Name, TimeDelta, Timestamp};
use crate::protocols::amqp091::fields;
use crate::{clock, lock};

const MAX_EXCHANGES: usize = 2_000;
const MAX_REMEMBERED_KEYS: usize = 10_000;
/// The most exchanges that one message is followed through.
const MAX_HOPS: usize = 16;
/// Each takes two management calls.
const READS_AT_ONCE: usize = 3;
const SHORTEST_PAUSE: TimeDelta = TimeDelta::seconds(1);
/// A binding that is changed through the API or on another node is noticed within this time.
const READ_PERIOD: TimeDelta = TimeDelta::seconds(10);
const LONGEST_USE: TimeDelta = TimeDelta::seconds(60);
/// How long the broker may take to apply a binding.
const BINDING_TIME: TimeDelta = TimeDelta::millis(100);

pub type Queues = SmallVec<[Name; 1]>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Route {
    Known {
        queues: Queues,
        /// When the oldest of the bindings were read.
        as_of: Timestamp,
    },
    NotYetKnown,
    /// A plugin's exchange decides by more than its bindings.
    Unpredictable,
}

#[derive(Default)]
struct Entry {
    exchange: Option<Arc<Exchange>>,
    read_at: Timestamp,
    /// Bindings that were read before this time may be out of date.
    changed_at: Timestamp,
    /// Bindings that are read from this time on are wanted.
    wanted_from: Timestamp,
    used_at: Timestamp,
}

#[derive(Default)]
struct State {
    exchanges: HashMap<Name, Entry>,
    /// By the hash of an exchange and a key. Emptied at each change, and at each round of reads.
    routes: HashMap<u64, Route>,
    policies: Option<(Timestamp, Arc<Policies>)>,
}

#[derive(Default)]
pub struct Bindings(Mutex<State>);

impl State {
    fn entry(&mut self, exchange: &str) -> Option<&mut Entry> {
        if !self.exchanges.contains_key(exchange) && self.exchanges.len() < MAX_EXCHANGES {
            self.exchanges.insert(exchange.into(), Entry::default());
        }
        self.exchanges.get_mut(exchange)
    }

    /// Also returns whether the route depends on the headers.
    fn follow(
        &mut self,
        first: &str,
        keys: &[&str],
        headers: Option<&FieldTable>,
        at: Timestamp,
        wanted_from: Timestamp,
    ) -> (Route, bool) {
        let mut names = vec![Name::from(first)];
        let (mut queues, mut as_of, mut uses_headers) = (Queues::new(), None, false);
        for hop in 0..MAX_HOPS {
            let Some(name) = names.get(hop) else {
                return (Route::Known { queues, as_of: as_of.unwrap_or(at) }, uses_headers);
            };
            let Some(entry) = self.entry(name) else { break };
            entry.used_at = entry.used_at.max(at);
            entry.wanted_from = entry.wanted_from.max(wanted_from);
            let is_current = entry.read_at >= entry.changed_at && at - entry.read_at < LONGEST_USE;
            let Some(exchange) = entry.exchange.clone().filter(|_| is_current) else {
                return (Route::NotYetKnown, uses_headers);
            };
            if exchange.exists() && !exchange.is_predictable() {
                break;
            }
            as_of = least(as_of, Some(entry.read_at));
            uses_headers |= exchange.routes_by_headers();
            let mut is_routed = false;
            for binding in keys.iter().flat_map(|key| exchange.follow(Some(key))) {
                if exchange.routes_by_headers()
                    && !binding.matches_headers(|name, value| has_header(headers, name, value))
                {
                    continue;
                }
                is_routed = true;
                let next = binding.destination.clone();
                match binding.leads_to_queue() {
                    true if !queues.contains(&next) => queues.push(next),
                    false if !names.contains(&next) => names.push(next),
                    _ => {}
                }
            }
            names.extend(exchange.alternate.clone().filter(|it| !is_routed && !names.contains(it)));
        }
        (Route::Unpredictable, uses_headers)
    }
}

fn has_header(headers: Option<&FieldTable>, name: &str, wanted: &Json) -> bool {
    headers.and_then(|headers| headers.inner().get(name)).is_some_and(|value| match wanted {
        Json::String(text) => fields::text_of(value) == Some(text),
        Json::Bool(flag) => *value == AMQPValue::Boolean(*flag),
        Json::Number(number) => {
            number.as_i64().is_some_and(|it| fields::number_of(value) == Some(it))
        }
        _ => true,
    })
}

impl Bindings {
    /// Where a message goes that is published at `at` to an exchange other than the default one.
    pub fn route(
        &self,
        exchange: &str,
        key: &str,
        headers: Option<&FieldTable>,
        at: Timestamp,
    ) -> Route {
        let keys = keys(key, headers);
        let id = keys.iter().fold(hash(0, exchange.as_bytes()), |id, key| hash(id, key.as_bytes()));
        let mut state = lock(&self.0);
        if let Some(route) = state.routes.get(&id) {
            return route.clone();
        }
        let (route, uses_headers) = state.follow(exchange, &keys, headers, at, Timestamp::MIN);
        if !uses_headers && state.routes.len() < MAX_REMEMBERED_KEYS {
            state.routes.insert(id, route.clone());
        }
        route
    }

    /// Like [`Self::route`], and asks for bindings that are read after `at`.
    pub fn fresh_route(
        &self,
        exchange: &str,
        key: &str,
        headers: Option<&FieldTable>,
        at: Timestamp,
    ) -> Route {
        lock(&self.0).follow(exchange, &keys(key, headers), headers, at, at).0
    }

    /// With no `exchange`, any may have changed.
    pub fn note_change(&self, exchange: Option<&str>, at: Timestamp) {
        let mut state = lock(&self.0);
        state.routes.clear();
        let note = |entry: &mut Entry| entry.changed_at = at + BINDING_TIME;
        match exchange {
            Some(exchange) => state.exchanges.get_mut(exchange).into_iter().for_each(note),
            None => state.exchanges.values_mut().for_each(note),
        }
    }

    /// Has these exchanges read although no client publishes to them.
    pub fn keep_read<'a>(&self, exchanges: impl Iterator<Item = &'a Name>) {
        let mut state = lock(&self.0);
        let now = clock::now();
        for exchange in exchanges.filter(|name| !name.is_empty()) {
            if let Some(entry) =
                state.entry(exchange).filter(|it| now - it.read_at > LONGEST_USE / 2)
            {
                entry.used_at = now;
            }
        }
    }

    /// Reads the exchanges that have been used since their last reading, the most overdue first.
    pub async fn read_wanted(&self, management: &Arc<Management>) -> Result<(), BrokerError> {
        let now = clock::now();
        let (mut due, policies) = {
            let mut state = lock(&self.0);
            state.routes.clear();
            state.exchanges.retain(|_, entry| now - entry.used_at < LONGEST_USE * 5);
            let due = state.exchanges.iter().filter_map(|(name, entry)| {
                let is_urgent = entry.read_at < entry.wanted_from.max(entry.changed_at)
                    || entry.exchange.is_none();
                let due = entry.read_at + if is_urgent { SHORTEST_PAUSE } else { READ_PERIOD };
                let is_used = entry.used_at > entry.read_at - SHORTEST_PAUSE;
                (is_used && due <= now && entry.changed_at <= now)
                    .then(|| (!is_urgent, due, name.clone()))
            });
            (Vec::from_iter(due), state.policies.clone().filter(|(at, _)| now - *at < READ_PERIOD))
        };
        if due.is_empty() {
            return Ok(());
        }
        let policies = match policies {
            Some((_, policies)) => policies,
            None => {
                let policies = Lookup::new(management.clone()).policies().await?;
                lock(&self.0).policies.insert((now, policies)).1.clone()
            }
        };
        due.sort();
        for (.., name) in due.into_iter().take(READS_AT_ONCE) {
            let asked_at = clock::now();
            let read = Exchange::read(management, &name).await;
            let mut state = lock(&self.0);
            state.routes.clear();
            if let Some(entry) = state.exchanges.get_mut(&name) {
                entry.read_at = asked_at;
                entry.exchange =
                    read.ok().map(|exchange| Arc::new(exchange.under(&name, &policies)));
            }
        }
        Ok(())
    }
}

/// A publish is also routed by the keys in its `CC` and `BCC` headers.
pub fn keys<'a>(key: &'a str, headers: Option<&'a FieldTable>) -> SmallVec<[&'a str; 1]> {
    let more = headers
        .into_iter()
        .flat_map(|headers| ["CC", "BCC"].map(|name| fields::list(headers, name)));
    [key].into_iter().chain(more.flatten().filter_map(fields::text_of)).collect()
}
