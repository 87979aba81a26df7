//! Sends each of some messages to the same one or more queues.
//!
//! A dead letter has one target. A message that an alternate exchange collected may have several,
//! and counts as stored only once all of them have it.

use std::sync::Arc;

use lapin::message::Delivery;

use super::RabbitDlq;
use super::copy::Routing;
use super::target::Target;
use crate::brokers::BrokerError;
use crate::brokers::rabbitmq::catalog::Queue;
use crate::brokers::rabbitmq::publisher::{self, Confirm, Outgoing, Published, Room};
use crate::model::Name;
use crate::model::repair::Action;
use crate::model::text::printable;

pub struct Fanout {
    targets: Vec<Target>,
}

/// The copies that are waiting to be sent: for each target, one of each message, in order.
pub struct Copies<'a>(Vec<Vec<Outgoing<'a>>>);

/// All the queues that a message goes to, where `target` is the one that its job knows of.
pub fn queues(action: Action, target: &Name, routing: &Routing) -> Vec<Name> {
    let others = routing.other_targets.iter().filter(|_| action == Action::Replay);
    [target].into_iter().chain(others).cloned().collect()
}

impl Fanout {
    /// Gives the reason if one of the queues is missing.
    pub async fn open(
        dlq: &RabbitDlq,
        action: Action,
        source: &Arc<Queue>,
        names: &[Name],
    ) -> Result<Result<Self, Name>, BrokerError> {
        let mut targets = Vec::new();
        for name in names {
            match Target::open(dlq, action, source, name).await? {
                Some(target) => targets.push(target),
                None => return Ok(Err(publisher::missing(name))),
            }
        }
        Ok(Ok(Self { targets }))
    }

    pub fn no_copies<'a>(&self) -> Copies<'a> {
        Copies(self.targets.iter().map(|_| Vec::new()).collect())
    }

    /// Adds a message's copies, or gives the reason why one of the targets must not be sent it.
    pub async fn add<'a>(
        &mut self,
        copies: &mut Copies<'a>,
        id: i64,
        delivery: &'a Delivery,
        routing: &Routing,
    ) -> Result<Result<(), Name>, BrokerError> {
        let mut made = Vec::new();
        for target in &mut self.targets {
            match target.copy(id, delivery, routing).await? {
                Ok(copy) => made.push(copy),
                Err(reason) => return Ok(Err(reason)),
            }
        }
        for (waiting, copy) in copies.0.iter_mut().zip(made) {
            waiting.push(copy);
        }
        Ok(Ok(()))
    }

    /// For each target, the size of the last copy and whether the target would discard it at expiry.
    pub fn last_sizes<'a>(
        &'a self,
        copies: &'a Copies,
    ) -> impl Iterator<Item = (Name, (u64, bool))> {
        self.targets.iter().zip(&copies.0).filter_map(|(Target { publisher, .. }, waiting)| {
            let last = waiting.last()?;
            Some((publisher.queue.name.clone(), (publisher.size(last), last.is_lost_if_expired)))
        })
    }

    /// How many of the messages every target has room for. Call this just before each `publish`.
    pub async fn room(&mut self, copies: &Copies<'_>) -> Result<Room, BrokerError> {
        let mut least = usize::MAX;
        for (target, waiting) in self.targets.iter_mut().zip(&copies.0) {
            match target.publisher.room(waiting).await? {
                Room::For(room) => least = least.min(room),
                none => return Ok(none),
            }
        }
        Ok(Room::For(least))
    }

    /// Sends the first `count` messages. A message that some targets have and others lack is in
    /// doubt, as sending it again would duplicate it.
    pub async fn publish(&self, copies: &mut Copies<'_>, count: usize) -> Published {
        let mut all = Published { confirms: vec![Confirm::Stored; count], error: None };
        for (number, (target, waiting)) in self.targets.iter().zip(&mut copies.0).enumerate() {
            let (due, part): (Vec<_>, Vec<_>) = all
                .confirms
                .iter_mut()
                .zip(waiting.drain(..count))
                .filter(|(confirm, _)| **confirm == Confirm::Stored)
                .unzip();
            let published = target.publisher.publish(part).await;
            all.error = all.error.or(published.error);
            for (so_far, confirm) in due.into_iter().zip(published.confirms) {
                *so_far = confirm;
                if confirm == Confirm::Refused && number > 0 {
                    *so_far = Confirm::Unknown;
                    let full = printable(&publisher::full(&target.publisher.queue.name));
                    let error = format!("{full}, after other queues had taken their copies");
                    all.error.get_or_insert(BrokerError::transient(error));
                }
            }
        }
        all
    }
}
