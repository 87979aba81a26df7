//! An in-memory broker with its consumers and a simulated clock, and one incident that can hit it.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use crate::model::{Name, TimeDelta, Timestamp};

pub const SOURCE: &str = "dlq";
pub const HOLDING: &str = "holding";
/// The dead-letter queue on the second node of a cluster.
pub const FAR_DLQ: &str = "far dlq";

/// How a message gets from one queue to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// The broker moves it, as Artemis does.
    Atomic,
    /// A copy is confirmed and the original then acknowledged, as on RabbitMQ.
    Acknowledged,
    /// Like `Acknowledged`, from a queue that counts each requeue towards a delivery limit.
    HeadOnly,
    /// A copy is made and the original stays, as on Kafka.
    Log,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stored {
    pub id: i64,
    /// The number by which the referee identifies the message.
    pub number: u64,
    pub origin: Option<Name>,
    /// False for a copy that the job has made.
    pub is_original: bool,
    /// Another rejection would be routed to a dead-letter queue.
    pub can_die: bool,
    pub can_be_archived: bool,
    /// Another client holds the message until this time.
    pub held_until: Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Consumer {
    pub handling_time: TimeDelta,
    /// The consumer rejects the messages whose number is a multiple of this, and none if this is 0.
    pub fails_every: u64,
    pub is_on_far_node: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Queue {
    pub messages: VecDeque<Stored>,
    pub consumer: Option<Consumer>,
    /// The queue refuses a message while it holds this many.
    pub max_length: Option<usize>,
    /// The queue discards every message that it is sent.
    pub discards: bool,
    pub away_until: Timestamp,
    pub busy_since: Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Incident {
    AgentCrash,
    /// The broker crashes, and forgets its latest removals.
    BrokerCrash,
    /// The broker goes on holding what it had handed out.
    CutConnection,
    /// Copies are not confirmed, and arrive all the same.
    Alarm,
    FullDisk,
    SecondReader,
    SecondConsumer,
    /// The broker loses every message, and gives the same ids to new dead letters.
    EmptyBroker,
    TargetAway,
    Cancel,
}

/// What became of one call to the broker or the disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Call {
    Succeeds,
    Fails,
    /// The agent has crashed.
    NeverReturns,
}

pub struct World {
    pub kind: Kind,
    pub now: Timestamp,
    pub random: fastrand::Rng,
    pub queues: BTreeMap<Name, Queue>,
    /// The incident, and after how many more calls it happens.
    pub incident: Option<(Incident, u32)>,
    /// The incident that has happened, and that the operator has not yet dealt with.
    pub in_force: Option<Incident>,
    pub has_had_incident: bool,
    next_id: i64,
    /// The latest removals from the source, each with its copy's queue. A crash undoes them.
    unsynced: Vec<(Stored, Option<Name>)>,
    /// How often each message was put on a queue by the job.
    pub sent: BTreeMap<u64, u32>,
    pub sent_to: BTreeMap<Name, u64>,
    pub consumed: Vec<u64>,
    /// Taken by another client, or lost with the broker's disk.
    pub taken_by_others: Vec<u64>,
    /// For each copy that was dead-lettered: the queue, the number, and whether it was on the far
    /// node.
    pub deaths: Vec<(Name, u64, bool)>,
    /// The messages that were given back to the source.
    pub returned: BTreeSet<u64>,
}

impl World {
    pub fn new(kind: Kind, random: fastrand::Rng) -> Self {
        Self {
            kind,
            now: Timestamp::from_seconds(1),
            random,
            queues: [SOURCE, HOLDING, FAR_DLQ].map(|name| (name.into(), Queue::default())).into(),
            incident: None,
            in_force: None,
            has_had_incident: false,
            next_id: 1,
            unsynced: Vec::new(),
            sent: BTreeMap::new(),
            sent_to: BTreeMap::new(),
            consumed: Vec::new(),
            taken_by_others: Vec::new(),
            deaths: Vec::new(),
            returned: BTreeSet::new(),
        }
    }

    pub fn queue(&mut self, name: &str) -> &mut Queue {
        self.queues.get_mut(name).expect("the scenario has made every queue")
    }

    /// Adds a message to a queue, under a new id.
    pub fn put(&mut self, name: &str, message: Stored) {
        let id = self.next_id;
        let now = self.now;
        self.next_id += 1;
        let queue = self.queue(name);
        if queue.messages.is_empty() {
            queue.busy_since = now;
        }
        if !queue.discards {
            queue.messages.push_back(Stored { id, held_until: Timestamp::EPOCH, ..message });
        }
    }

    pub fn add_dead_letter(&mut self, number: u64, origin: Option<Name>) {
        let message = Stored {
            id: 0,
            number,
            origin,
            is_original: true,
            can_die: self.random.u8(..40) > 0,
            can_be_archived: self.random.u8(..40) > 0,
            held_until: Timestamp::EPOCH,
        };
        self.put(SOURCE, message);
    }

    pub fn refuses(&self, name: &str) -> bool {
        let queue = &self.queues[name];
        queue.away_until > self.now
            || queue.max_length.is_some_and(|most| queue.messages.len() >= most)
    }

    pub fn send_copy(&mut self, name: &Name, copy: Stored) {
        if **name != *HOLDING {
            *self.sent.entry(copy.number).or_default() += 1;
            *self.sent_to.entry(name.clone()).or_default() += 1;
        }
        self.put(name, Stored { is_original: false, ..copy });
    }

    pub fn remove(&mut self, id: i64, copied_to: Option<Name>) {
        let messages = &mut self.queue(SOURCE).messages;
        let removed = messages.iter().position(|it| it.id == id).and_then(|at| messages.remove(at));
        self.unsynced.extend(removed.map(|message| (message, copied_to)));
    }

    pub fn hold(&mut self, ids: &[i64], until: Timestamp) {
        for message in self.queue(SOURCE).messages.iter_mut().filter(|it| ids.contains(&it.id)) {
            message.held_until = until;
        }
    }

    /// Lets consumers work until `time`.
    pub fn advance_to(&mut self, time: Timestamp) {
        if time - self.now > TimeDelta::millis(100) {
            self.unsynced.clear();
        }
        self.now = self.now.max(time);
        for name in self.queues.keys().cloned().collect::<Vec<_>>() {
            while let Some((consumer, message)) = self.next_handled(&name) {
                if consumer.fails_every == 0 || message.number % consumer.fails_every != 0 {
                    self.consumed.push(message.number);
                } else if message.can_die {
                    self.deaths.push((name.clone(), message.number, consumer.is_on_far_node));
                    let dlq = if consumer.is_on_far_node { FAR_DLQ } else { SOURCE };
                    self.put(dlq, Stored { origin: Some(name.clone()), ..message });
                }
            }
        }
    }

    fn next_handled(&mut self, name: &str) -> Option<(Consumer, Stored)> {
        let now = self.now;
        let queue = self.queue(name);
        let consumer = queue.consumer.filter(|it| queue.busy_since + it.handling_time <= now)?;
        let message = queue.messages.pop_front()?;
        queue.busy_since = queue.busy_since + consumer.handling_time;
        Some((consumer, message))
    }

    /// Each call takes a millisecond, and may be the one at which the incident happens.
    fn count_call(&mut self) {
        self.advance_to(self.now + TimeDelta::millis(1));
        match &mut self.incident {
            Some((incident, 0)) => {
                let incident = *incident;
                self.incident = None;
                self.in_force = Some(incident);
                self.has_had_incident = true;
                self.suffer(incident);
            }
            Some((_, calls)) => *calls -= 1,
            None => {}
        }
    }

    pub fn call_broker(&mut self) -> Call {
        self.count_call();
        match self.in_force {
            Some(Incident::AgentCrash) => Call::NeverReturns,
            Some(Incident::BrokerCrash | Incident::CutConnection | Incident::EmptyBroker) => {
                Call::Fails
            }
            _ => Call::Succeeds,
        }
    }

    pub fn call_disk(&mut self) -> Call {
        // A broker's crash is noticed only at a call to the broker. A crash after the last such
        // call would go unseen by any client.
        if !matches!(self.incident, Some((Incident::BrokerCrash, 0))) {
            self.count_call();
        }
        match self.in_force {
            Some(Incident::AgentCrash) => Call::NeverReturns,
            Some(Incident::FullDisk) => Call::Fails,
            _ => Call::Succeeds,
        }
    }

    fn suffer(&mut self, incident: Incident) {
        let until = self.now + TimeDelta::seconds(self.random.i64(1..20));
        let ids: Vec<i64> = self.queues[SOURCE].messages.iter().map(|message| message.id).collect();
        let some = &ids[..self.random.usize(..=ids.len())];
        match incident {
            Incident::BrokerCrash => self.undo_removals(),
            Incident::SecondReader if self.kind != Kind::Log => self.hold(some, until),
            Incident::SecondConsumer if self.kind != Kind::Log => {
                let now = self.now;
                let is_taken = |it: &Stored| some.contains(&it.id) && it.held_until <= now;
                let messages = std::mem::take(&mut self.queue(SOURCE).messages);
                let (taken, left): (VecDeque<_>, _) = messages.into_iter().partition(is_taken);
                self.taken_by_others.extend(taken.iter().map(|message| message.number));
                self.queue(SOURCE).messages = left;
            }
            Incident::EmptyBroker => {
                for queue in self.queues.values_mut() {
                    self.taken_by_others.extend(queue.messages.drain(..).map(|it| it.number));
                }
                self.next_id = 1;
                for number in 0..ids.len() as u64 {
                    self.add_dead_letter(5_000 + number, Some("work 0".into()));
                }
            }
            Incident::TargetAway => {
                self.queue("work 0").away_until = until;
                self.queue("parked").away_until = until;
            }
            _ => {}
        }
    }

    /// Undoes the removals that were not synced. A replicated queue confirms only what it has
    /// stored, and so forgets nothing.
    fn undo_removals(&mut self) {
        let unsynced = std::mem::take(&mut self.unsynced);
        for (message, copied_to) in unsynced.into_iter().rev() {
            match (self.kind, copied_to) {
                (Kind::HeadOnly, _) => continue,
                (Kind::Atomic, Some(target)) => {
                    let copies = &mut self.queue(&target).messages;
                    let Some(at) = copies.iter().position(|it| it.number == message.number) else {
                        continue;
                    };
                    copies.remove(at);
                    self.sent.remove(&message.number);
                    *self.sent_to.entry(target).or_default() -= 1;
                }
                _ => {}
            }
            self.queue(SOURCE)
                .messages
                .push_front(Stored { held_until: Timestamp::EPOCH, ..message });
        }
    }
}
