//! The adapter for the in-memory broker. It can be given a defect, to show that the referee
//! notices.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, MutexGuard};

use async_trait::async_trait;

use super::world::{Call, HOLDING, Incident, Kind, SOURCE, Stored, World};
use crate::brokers::BrokerError;
use crate::brokers::repair::{
    Batch, Browsed, Destination, Forwarded, HeadReader, Journal, Limits, QueueMutator, QueueReader,
    ReplayMonitor, Scan, ScanVisitor, Transfer,
};
use crate::lock;
use crate::model::message::Message;
use crate::model::repair::{
    Action, Consumption, Item, ItemOutcome, MessageSummary, NOT_ARCHIVED, Origin, QueueSemantics,
    QueueState, ScanEnd, TargetCheck,
};
use crate::model::stats::queue_snapshot::Counters;
use crate::model::{Name, TimeDelta, Timestamp};

const PART: usize = 16;
/// How long the broker takes to notice that a connection is gone.
const HEARTBEAT_TIMEOUT: TimeDelta = TimeDelta::seconds(30);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Defect {
    /// A replayed copy has a routing key that no dead-letter exchange routes.
    LosesRoutingKey,
    TakesUnseenForGone,
    GoesByIdAlone,
    TakesUnconfirmedForUnsent,
    TakesDeliveredForConsumed,
}

/// One node. The far node has only consumers, and none of the job's dead letters.
#[derive(Clone)]
pub struct Adapter {
    pub world: Arc<Mutex<World>>,
    pub is_far: bool,
    pub defect: Option<Defect>,
}

pub async fn outcome_of(call: Call) -> Result<(), BrokerError> {
    match call {
        Call::Succeeds => Ok(()),
        Call::Fails => Err(BrokerError::transient("the call failed")),
        Call::NeverReturns => std::future::pending().await,
    }
}

fn read(stored: &Stored) -> Browsed {
    let body = Some(stored.number.to_string());
    let summary = MessageSummary {
        id: stored.id,
        identity: Some(stored.number),
        handle: Some(stored.can_die.to_string()),
        origin: Origin { queue: stored.origin.clone(), ..Origin::default() },
        ..MessageSummary::default()
    };
    (Message { body, body_truncated: !stored.can_be_archived, ..Message::default() }, summary)
}

impl Adapter {
    fn world(&self) -> MutexGuard<'_, World> {
        lock(&self.world)
    }

    fn has(&self, defect: Defect) -> bool {
        self.defect == Some(defect)
    }

    async fn call(&self) -> Result<(), BrokerError> {
        let call = self.world().call_broker();
        outcome_of(call).await
    }

    /// A call during which the agent holds these messages unacknowledged. If the connection is cut,
    /// they stay held until the heartbeat times out.
    async fn call_holding(&self, ids: &[i64]) -> Result<(), BrokerError> {
        let called = self.call().await;
        let mut world = self.world();
        if called.is_err() && world.in_force == Some(Incident::CutConnection) {
            let until = world.now + HEARTBEAT_TIMEOUT;
            world.hold(ids, until);
        }
        called
    }

    fn copy(&self, stored: &Stored, action: Action) -> Stored {
        let loses_key = self.has(Defect::LosesRoutingKey) && action == Action::Replay;
        Stored { can_die: stored.can_die && !loses_key, ..stored.clone() }
    }

    fn find(&self, item: &Item, journal: &mut dyn Journal) -> Option<Stored> {
        let world = self.world();
        let is_same = |it: &&Stored| {
            it.id == item.id
                && (item.identity == Some(it.number) || self.has(Defect::GoesByIdAlone))
        };
        let outcome = match world.queues[SOURCE].messages.iter().find(is_same) {
            None => ItemOutcome::Gone,
            Some(it) if it.held_until <= world.now => return Some(it.clone()),
            Some(_) if self.has(Defect::TakesUnseenForGone) => ItemOutcome::Gone,
            Some(_) => ItemOutcome::Deferred("another client holds it".into()),
        };
        journal.record(item.id, outcome);
        None
    }

    async fn apply_part(
        &self,
        action: Action,
        items: &[Item],
        journal: &mut dyn Journal,
    ) -> Result<(), BrokerError> {
        self.call().await?;
        let kind = self.world().kind;
        let mut found = Vec::new();
        for item in items {
            let Some(stored) = self.find(item, journal) else { continue };
            if stored.can_be_archived {
                journal.archive(item.id, &read(&stored).0)?;
            } else if kind != Kind::Atomic || action.may_destroy() {
                journal.record(item.id, ItemOutcome::Skipped(NOT_ARCHIVED.into()));
                continue;
            }
            found.push((item, stored));
        }
        let ids: Vec<i64> = found.iter().map(|(item, _)| item.id).collect();
        journal.begin(&ids).await?;
        self.call_holding(&ids).await?;

        let mut acted = Vec::new();
        for (item, _) in &found {
            // Another client may have taken the message meanwhile.
            let Some(stored) = self.find(item, journal) else { continue };
            let mut world = self.world();
            match &item.target {
                Some(target) if world.refuses(target) => {
                    journal.record(
                        item.id,
                        ItemOutcome::Deferred("its target is full or away".into()),
                    );
                    continue;
                }
                Some(target) => world.send_copy(target, self.copy(&stored, action)),
                None => {}
            }
            if kind == Kind::Atomic || item.target.is_none() {
                world.remove(item.id, item.target.clone());
            }
            acted.push(item.id);
        }

        let is_copied = kind != Kind::Atomic && !action.may_destroy();
        if is_copied && self.world().in_force == Some(Incident::Alarm) {
            for id in acted.into_iter().filter(|_| self.has(Defect::TakesUnconfirmedForUnsent)) {
                journal.record(id, ItemOutcome::Deferred("it is still in the queue".into()));
            }
            return Err(BrokerError::transient("the broker confirms nothing"));
        }
        if is_copied && kind == Kind::Acknowledged {
            self.world().hold(&acted, Timestamp::MAX);
            let confirmed = Unacknowledged(self.clone(), acted.clone());
            self.call_holding(&acted).await?;
            confirmed.acknowledge();
        }
        self.call().await?;
        for id in acted {
            journal.record(id, ItemOutcome::Done);
        }
        Ok(())
    }
}

/// Messages that the agent holds. Dropping this guard requeues them, as a crash would.
struct Unacknowledged(Adapter, Vec<i64>);

impl Unacknowledged {
    fn acknowledge(mut self) {
        for id in std::mem::take(&mut self.1) {
            self.0.world().remove(id, None);
        }
    }
}

impl Drop for Unacknowledged {
    fn drop(&mut self) {
        let world = &mut *self.0.world();
        let messages =
            world.queues.get_mut(SOURCE).into_iter().flat_map(|queue| &mut queue.messages);
        for message in
            messages.filter(|it| self.1.contains(&it.id) && it.held_until == Timestamp::MAX)
        {
            message.held_until = Timestamp::EPOCH;
            world.returned.insert(message.number);
        }
    }
}

#[async_trait]
impl QueueReader for Adapter {
    async fn queue(&self, name: &str) -> Result<Option<QueueState>, BrokerError> {
        self.call().await?;
        let world = self.world();
        let queue = world.queues.get(name).filter(|queue| queue.away_until <= world.now);
        Ok(queue.map(|queue| QueueState {
            name: name.into(),
            counters: Counters {
                depth: if self.is_far { 0 } else { queue.messages.len() as u64 },
                consumers: queue.consumer.is_some_and(|it| it.is_on_far_node == self.is_far).into(),
                ..Counters::default()
            },
            hazard: queue.discards.then_some("discards messages"),
            semantics: QueueSemantics {
                retains_consumed: world.kind == Kind::Log,
                counts_throughput: true,
                moves_atomically: world.kind == Kind::Atomic,
                ..QueueSemantics::default()
            },
            holding_queue: (world.kind == Kind::HeadOnly && name == SOURCE).then(|| HOLDING.into()),
            ..QueueState::default()
        }))
    }

    async fn scan(&self, scan: Scan<'_>, visit: ScanVisitor<'_>) -> Result<ScanEnd, BrokerError> {
        self.call().await?;
        let world = self.world();
        assert_ne!(world.kind, Kind::HeadOnly, "a scan would give messages back");
        let messages = world.queues[scan.queue].messages.iter();
        let (waiting, held): (Vec<_>, Vec<_>) = messages.partition(|it| it.held_until <= world.now);
        let is_stopped =
            waiting.into_iter().try_for_each(|it| visit(read(it).1, &read(it).0)).is_break();
        Ok(match is_stopped || held.is_empty() {
            true => ScanEnd::Complete,
            false => ScanEnd::Partial("another client holds messages".to_owned()),
        })
    }
}

#[async_trait]
impl QueueMutator for Adapter {
    async fn limits(&self, _: &QueueState, _: Action, _: u64) -> Result<Limits, BrokerError> {
        Ok(Limits { warnings: Vec::new(), can_archive: true })
    }

    async fn check_target(&self, transfer: &Transfer<'_>) -> Result<TargetCheck, BrokerError> {
        self.call().await?;
        let is_unroutable = |item: &&&Item| {
            transfer.action == Action::Replay && item.handle.as_deref() == Some("false")
        };
        let unroutable = transfer.items.iter().filter(is_unroutable);
        Ok(TargetCheck {
            warnings: Vec::new(),
            skipped: unroutable
                .map(|item| (item.id, "a second death has no route".into()))
                .collect(),
            has_consumers: transfer.target.counters.consumers + transfer.consumers_elsewhere > 0,
        })
    }

    async fn apply(&self, batch: &Batch<'_>, journal: &mut dyn Journal) -> Result<(), BrokerError> {
        for part in batch.items.chunks(PART) {
            if !journal.should_stop() {
                self.apply_part(batch.action, part, journal).await?;
            }
        }
        Ok(())
    }

    fn monitor(&self, _: &QueueState) -> Box<dyn ReplayMonitor> {
        let earlier_deaths = self.world().deaths.len();
        Box::new(Monitor { adapter: self.clone(), earlier_deaths, numbers: BTreeSet::new() })
    }

    async fn open_head(
        &self,
        _: &QueueState,
        action: Action,
        _: Option<&str>,
    ) -> Result<Box<dyn HeadReader>, BrokerError> {
        self.call().await?;
        Ok(Box::new(Head { adapter: self.clone(), action, in_hand: None }))
    }
}

struct Monitor {
    adapter: Adapter,
    earlier_deaths: usize,
    numbers: BTreeSet<u64>,
}

#[async_trait]
impl ReplayMonitor for Monitor {
    async fn expect(&mut self, items: &[Item]) -> Result<(), BrokerError> {
        self.numbers.extend(items.iter().filter_map(|item| item.identity));
        self.adapter.call().await
    }

    async fn consumption(&mut self, target: &str, _: u64) -> Result<Consumption, BrokerError> {
        self.adapter.call().await?;
        let world = self.adapter.world();
        let queue = &world.queues[target];
        let is_here = queue.consumer.is_some_and(|it| it.is_on_far_node == self.adapter.is_far);
        let is_waiting = is_here
            && !self.adapter.has(Defect::TakesDeliveredForConsumed)
            && queue.messages.iter().any(|message| self.numbers.contains(&message.number));
        Ok(if is_waiting { Consumption::Waiting } else { Consumption::Consumed })
    }

    async fn count_dead_lettered(&mut self) -> Result<Vec<(Name, u64)>, BrokerError> {
        self.adapter.call().await?;
        let world = self.adapter.world();
        let deaths = world.deaths[self.earlier_deaths..].iter();
        let own = deaths.filter(|(_, number, is_far)| {
            *is_far == self.adapter.is_far && self.numbers.contains(number)
        });
        Ok(own.map(|(target, ..)| (target.clone(), 1)).collect())
    }
}

struct Head {
    adapter: Adapter,
    action: Action,
    in_hand: Option<(Unacknowledged, Vec<Stored>)>,
}

#[async_trait]
impl HeadReader for Head {
    /// As with a framework that republishes its failures, the other origins are not known.
    fn origins(&self) -> Vec<Name> {
        self.adapter.world().sent_to.keys().take(1).cloned().collect()
    }

    async fn take(&mut self, most: usize) -> Result<Vec<Browsed>, BrokerError> {
        self.adapter.call().await?;
        let mut world = self.adapter.world();
        let messages = &world.queues[SOURCE].messages;
        let waiting = messages.iter().filter(|message| message.held_until <= world.now);
        let taken: Vec<Stored> = waiting.take(most).cloned().collect();
        if world.in_force == Some(Incident::Alarm) || (taken.is_empty() && !messages.is_empty()) {
            return Err(BrokerError::transient(
                "the broker has an alarm, or another client holds the messages",
            ));
        }
        let ids: Vec<i64> = taken.iter().map(|message| message.id).collect();
        world.hold(&ids, Timestamp::MAX);
        drop(world);
        let browsed = taken.iter().map(read).collect();
        self.in_hand = Some((Unacknowledged(self.adapter.clone(), ids), taken));
        Ok(browsed)
    }

    async fn forward(
        &mut self,
        destinations: &[Destination],
    ) -> Result<Vec<Forwarded>, BrokerError> {
        let (held, taken) = self.in_hand.take().expect("messages are taken first");
        self.adapter.call_holding(&held.1).await?;
        let mut forwarded = Vec::new();
        for (stored, destination) in taken.iter().zip(destinations) {
            let mut world = self.adapter.world();
            let is_refused = matches!(destination, Destination::Target(it) if world.refuses(it));
            match destination {
                Destination::Nowhere => {}
                Destination::Target(target) if !is_refused => {
                    world.send_copy(target, self.adapter.copy(stored, self.action));
                }
                _ => world.send_copy(&HOLDING.into(), stored.clone()),
            }
            forwarded.push(match is_refused {
                true => Forwarded::Held("its target is full or away".into()),
                false => Forwarded::Sent,
            });
        }
        self.adapter.call_holding(&held.1).await?;
        held.acknowledge();
        self.adapter.call().await?;
        Ok(forwarded)
    }
}
