//! Decides when a codec's action counts: a send in a transaction is no message until its commit.
//!
//! Of a session that is older than the capture, it may not be known whether it is transacted. Its
//! sends are held until one of them is delivered, which shows that it is not, or until a commit or a
//! rollback. A send that sees neither for `LONGEST_HOLD` is taken as published.

use std::collections::hash_map::Entry;

use foldhash::HashMap;

use super::doubtful_settlements::{DoubtfulSettlements, Settled};
use super::translator::{Output, Passage, Translator};
use super::unsettled::{Request, Unsettled};
use crate::model::call::Peer;
use crate::model::capture::profile::SourceProfile;
use crate::model::event::Stage;
use crate::model::time::least;
use crate::model::time_bounds::Host;
use crate::model::{Name, Observation, TimeDelta, Timestamp};
use crate::protocols::traffic::action::{
    Delivery, Format, Message, Outcome, Publish, Settlement, Side, Transaction, TransactionId,
};

const LONGEST_HOLD: TimeDelta = TimeDelta::seconds(2);
/// The memory for all that waits for a commit. Past it a transaction is given up, which is a gap.
const MAX_HELD: usize = 16 << 20;
const MAX_TRANSACTIONS: usize = 50_000;
/// Artemis ends an XA transaction after five minutes.
const LONGEST_TRANSACTION: TimeDelta = TimeDelta::minutes(15);

/// The client of one connection.
pub struct Client {
    /// Unique among the connections of all hosts.
    pub connection: u64,
    /// The user, the address and the connection's name.
    pub label: Name,
    pub service: Option<Name>,
    pub unsettled: Unsettled,
}

/// A transaction's connection, or 0 if any connection may end it, and its id.
type Key = (u64, TransactionId);

#[derive(Default)]
struct Held {
    /// Each with its fingerprint, while it is not known whether there is a transaction.
    sends: Vec<(Message<'static>, Passage, Option<u64>)>,
    settled: Vec<(Request, Stage)>,
    size: usize,
    began_at: Timestamp,
    /// The session may not be transacted at all.
    is_in_doubt: bool,
    /// Some of the transaction's sends found no room.
    is_incomplete: bool,
}

/// What an older session has shown of itself.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Autocommit {
    Proven,
    Assumed,
}

pub struct Transfers {
    pub translator: Box<dyn Translator>,
    pub output: Output,
    host: Host,
    held: HashMap<Key, Held>,
    held_size: usize,
    /// The transactions that are in doubt, by the fingerprints of their sends.
    in_doubt: HashMap<u64, Key>,
    /// By connection.
    autocommit: HashMap<u64, HashMap<TransactionId, Autocommit>>,
    doubtful: DoubtfulSettlements,
}

impl Transfers {
    pub fn new(translator: Box<dyn Translator>, host: Host) -> Self {
        let (output, held, held_size, in_doubt, autocommit, doubtful) = Default::default();
        Self { translator, output, host, held, held_size, in_doubt, autocommit, doubtful }
    }

    fn passage(&self, client: &Client, channel: u32, link: Option<Name>, at: Timestamp) -> Passage {
        let peer = Peer { connection: client.connection, channel, service: client.service.clone() };
        Passage {
            redeliveries: None,
            link,
            at,
            host: self.host,
            client: client.label.clone(),
            peer,
        }
    }

    pub fn publish(&mut self, client: &mut Client, publish: Publish, at: Timestamp) {
        let Publish { message, target, channel, transaction, tag } = publish;
        let passage = self.passage(client, channel, target, at);
        let is_autocommit =
            |id| self.autocommit.get(&client.connection).is_some_and(|all| all.contains_key(&id));
        let (id, is_in_doubt) = match transaction {
            Transaction::Open(id) => (id, false),
            Transaction::Possible(id) if !is_autocommit(id) => (id, true),
            _ => {
                let request = self.translator.read(&message, &passage, &mut self.output);
                if let Some(tag) = tag {
                    let request = request.map(|message| Request { message, routing_key: None });
                    client.unsettled.add(Side::Broker, tag, request);
                }
                return;
            }
        };

        let key = key(client.connection, id);
        let fingerprint = is_in_doubt.then(|| self.translator.fingerprint(&message)).flatten();
        if let Some(held) = self.hold(key, message.size(), at) {
            held.is_in_doubt = is_in_doubt;
            held.sends.push((message.to_static(), passage, fingerprint));
            self.in_doubt.extend(fingerprint.map(|fingerprint| (fingerprint, key)));
        } else if is_in_doubt {
            self.output.shed(at);
        }
    }

    /// Makes room for `size` more bytes in a transaction.
    fn hold(&mut self, key: Key, size: usize, at: Timestamp) -> Option<&mut Held> {
        let is_full = self.held.len() >= MAX_TRANSACTIONS;
        let held = match self.held.entry(key) {
            Entry::Vacant(_) if is_full => {
                self.output.shed(at);
                return None;
            }
            entry => entry.or_insert_with(|| Held { began_at: at, ..Held::default() }),
        };
        if self.held_size + size > MAX_HELD {
            held.is_incomplete = true;
            return None;
        }
        held.size += size;
        self.held_size += size;
        Some(held)
    }

    fn take(&mut self, key: Key) -> Option<Held> {
        let held = self.held.remove(&key)?;
        self.held_size -= held.size;
        for fingerprint in held.sends.iter().filter_map(|(.., fingerprint)| *fingerprint) {
            self.in_doubt.remove(&fingerprint);
        }
        Some(held)
    }

    /// Reports what a transaction held: as of its commit, or with none as of when it was sent.
    fn release(&mut self, key: Key, committed_at: Option<Timestamp>) {
        let Some(held) = self.take(key) else { return };
        for (message, passage, _) in held.sends {
            let passage = Passage { at: committed_at.unwrap_or(passage.at), ..passage };
            self.translator.read(&message, &passage, &mut self.output);
        }
        let at = committed_at.unwrap_or(held.began_at);
        for (request, stage) in held.settled {
            self.report(request, stage, at);
        }
        if held.is_incomplete {
            self.output.shed(at);
        }
    }

    fn take_as_autocommit(&mut self, key: Key, certainty: Autocommit) {
        self.release(key, None);
        let sessions = self.autocommit.entry(key.0).or_default();
        if sessions.len() < MAX_TRANSACTIONS {
            sessions.insert(key.1, certainty);
        }
    }

    pub fn deliver(&mut self, client: &mut Client, delivery: Delivery, at: Timestamp) {
        let Delivery { message, source, channel, tag, redeliveries } = delivery;
        if !self.in_doubt.is_empty()
            && let Some(fingerprint) = self.translator.fingerprint(&message)
            && let Some(&key) = self.in_doubt.get(&fingerprint)
        {
            self.take_as_autocommit(key, Autocommit::Proven);
        }
        let passage = Passage {
            redeliveries: Some(redeliveries),
            ..self.passage(client, channel, source, at)
        };
        let request = self.translator.read(&message, &passage, &mut self.output);
        if let Some(tag) = tag {
            let routing_key = match message.format {
                Format::Amqp091 { key, .. } => Some(key),
                _ => None,
            };
            let request = request.map(|message| Request { message, routing_key });
            client.unsettled.add(Side::Client, tag, request);
        }
    }

    pub fn settle(&mut self, client: &mut Client, settlement: &Settlement, at: Timestamp) {
        let Settlement { by, scope, ref numbers, outcome, transaction } = *settlement;
        let stage = match (by, outcome) {
            (Side::Client, Outcome::Accepted) => Some(Stage::Acknowledged),
            (Side::Client, Outcome::Rejected) => Some(Stage::Rejected),
            (Side::Broker, Outcome::Rejected) => Some(Stage::Refused),
            (Side::Broker, Outcome::Released) => Some(Stage::Unroutable),
            _ => None,
        };
        let connection = client.connection;
        client.unsettled.settle(by, scope, numbers, |request| {
            let Some(stage) = stage.clone() else { return };
            match transaction {
                Transaction::Open(id) => {
                    let size = 2 * size_of::<Request>();
                    if let Some(held) = self.hold(key(connection, id), size, at) {
                        held.settled.push((request, stage));
                    }
                }
                Transaction::Possible(id) if !self.doubtful.is_untransacted((connection, id)) => {
                    let due = self.doubtful.add((connection, id), Settled { request, stage, at });
                    self.report_all(due, None);
                }
                _ => self.report(request, stage, at),
            }
        });
    }

    fn report_all(&mut self, settlements: Vec<Settled>, committed_at: Option<Timestamp>) {
        for Settled { request, stage, at } in settlements {
            self.report(request, stage, committed_at.unwrap_or(at));
        }
    }

    fn report(&mut self, Request { message, routing_key }: Request, stage: Stage, at: Timestamp) {
        let dead_letter = (stage == Stage::Rejected)
            .then(|| self.translator.dead_letter_queue(&message.address, routing_key.as_deref()))
            .flatten()
            .map(|queue| {
                message.clone().update(SourceProfile::WIRE, Stage::dead_lettered(queue, None), at)
            });
        let settled = message.update(SourceProfile::WIRE, stage, at);
        self.output
            .observations
            .extend([settled].into_iter().chain(dead_letter).map(Observation::from));
    }

    pub fn end_transaction(
        &mut self,
        client: &Client,
        id: TransactionId,
        is_committed: bool,
        at: Timestamp,
    ) {
        let key = key(client.connection, id);
        let was_assumed = self.autocommit.get_mut(&key.0).is_some_and(|sessions| {
            sessions.get(&id) == Some(&Autocommit::Assumed) && sessions.remove(&id).is_some()
        });
        let settled = self.doubtful.end_transaction(key);
        if is_committed {
            self.report_all(settled, Some(at));
            return self.release(key, Some(at));
        }
        // A Core session whose sends need no commit still rolls back its acknowledgements. So sends
        // that are in doubt may have been published all the same.
        let was_in_doubt = self.take(key).is_some_and(|held| held.is_in_doubt);
        if was_assumed || was_in_doubt {
            self.output.miss(at);
        }
    }

    /// Ends the transactions of a connection that has closed or has lost bytes.
    pub fn forget(&mut self, connection: u64) {
        let keys = Vec::from_iter(self.held.keys().filter(|key| key.0 == connection).copied());
        for key in keys {
            if self.held[&key].is_in_doubt {
                self.release(key, None);
            } else {
                self.take(key);
            }
        }
        self.autocommit.remove(&connection);
        let settled = self.doubtful.forget(connection);
        self.report_all(settled, None);
    }

    /// Returns the time of the oldest message that may yet be reported as of that time.
    pub fn poll(&mut self, now: Timestamp) -> Option<Timestamp> {
        let is_due = |held: &Held| {
            now - held.began_at > if held.is_in_doubt { LONGEST_HOLD } else { LONGEST_TRANSACTION }
        };
        let due = self.held.iter().filter(|(_, held)| is_due(held));
        for (key, is_in_doubt) in Vec::from_iter(due.map(|(key, held)| (*key, held.is_in_doubt))) {
            if is_in_doubt {
                self.take_as_autocommit(key, Autocommit::Assumed);
            } else if self.take(key).is_some() {
                self.output.shed(now);
            }
        }
        let settled = self.doubtful.take_older_than(now - LONGEST_HOLD);
        self.report_all(settled, None);
        let in_doubt = self.held.values().filter(|held| held.is_in_doubt);
        let oldest = in_doubt.map(|held| held.began_at).chain(self.doubtful.oldest()).min();
        least(oldest, self.translator.poll(now, &mut self.output))
    }
}

fn key(connection: u64, id: TransactionId) -> Key {
    (if matches!(id, TransactionId::Local(_)) { connection } else { 0 }, id)
}
