//! One queue that a job sends to: which messages may go there, and as what copies.

use std::borrow::Cow;
use std::sync::Arc;

use foldhash::HashMap;
use lapin::message::Delivery;
use lapin::types::FieldTable;

use super::copy::{Draft, Routing};
use super::letter::{BYTES_LOST, Letter};
use super::next_hop::{NextHop, Routed, Routes, Sending, Unread};
use super::{RabbitDlq, read_safety};
use crate::brokers::BrokerError;
use crate::brokers::rabbitmq::capacity::Capacity;
use crate::brokers::rabbitmq::catalog::Queue;
use crate::brokers::rabbitmq::lookup::Lookup;
use crate::brokers::rabbitmq::names;
use crate::brokers::rabbitmq::policies::Policies;
use crate::brokers::rabbitmq::publisher::{ConfirmedPublisher, Outgoing, Via};
use crate::brokers::rabbitmq::session::short;
use crate::clock;
use crate::model::Name;
use crate::model::conventions::Headers;
use crate::model::conventions::dead_letters::Declared;
use crate::model::escaping::has_lost_bytes;
use crate::model::repair::Action;

/// The most exchanges and queues to read for one target. Each costs a management call or two.
const MOST_READ: usize = 200;
const MOST_REMEMBERED: usize = 10_000;

/// Follows copies from one target, and reads what that needs from the broker.
pub struct Follower {
    lookup: Arc<Lookup>,
    policies: Arc<Policies>,
    pub sending: Sending,
    routes: Routes,
    /// Cached results, for the copies whose next hop depends only on their routing keys.
    by_keys: HashMap<Vec<Name>, Arc<NextHop>>,
}

impl Follower {
    /// Returns `None` if there is no such target.
    pub async fn open(
        dlq: &RabbitDlq,
        action: Action,
        source: &Name,
        target: &str,
    ) -> Result<Option<Self>, BrokerError> {
        let policies = dlq.lookup.policies().await?;
        let Some(target) = dlq.lookup.queue_under(target, Some(&policies)).await? else {
            return Ok(None);
        };
        let Some(count) = dlq.counter.observe(&target).await? else { return Ok(None) };
        let mut routes = Routes::default();
        routes.queues.insert(target.name.clone(), Some(target.clone()));
        let has_consumers = count.consumers > 0;
        Ok(Some(Self {
            lookup: dlq.lookup.clone(),
            policies,
            sending: Sending { action, source: source.clone(), target, has_consumers },
            routes,
            by_keys: HashMap::default(),
        }))
    }

    pub async fn next_hop(&mut self, copy: &Routed<'_>) -> Result<Arc<NextHop>, BrokerError> {
        let is_by_keys = |next_hop: &NextHop| {
            copy.expired_in.is_empty() && (copy.headers.is_none() || !next_hop.depends_on_headers)
        };
        if let Some(next_hop) = self.by_keys.get(copy.keys).filter(|next_hop| is_by_keys(next_hop))
        {
            return Ok(next_hop.clone());
        }
        let next_hop = loop {
            let unread = match self.routes.next_hop(&self.sending, copy) {
                Ok(next_hop) => break Arc::new(next_hop),
                Err(unread) => unread,
            };
            let Routes { exchanges, queues } = &mut self.routes;
            if exchanges.len() + queues.len() >= MOST_READ {
                let reason = "its dead-letter route passes too many queues and exchanges to check; select fewer messages";
                return Ok(Arc::new(NextHop {
                    refusal: Some(reason.into()),
                    ..NextHop::default()
                }));
            }
            match unread {
                Unread::Exchange(name) => {
                    let exchange = self.lookup.exchange(&name, &self.policies).await?;
                    exchanges.insert(name, exchange);
                }
                Unread::Queue(name) => {
                    let queue = self.lookup.queue_under(&name, Some(&self.policies)).await?;
                    queues.insert(name, queue);
                }
            }
        };
        if is_by_keys(&next_hop) && self.by_keys.len() < MOST_REMEMBERED {
            self.by_keys.insert(copy.keys.to_vec(), next_hop.clone());
        }
        Ok(next_hop)
    }

    /// The reason why no message at all may be sent, if there is one that does not depend on a
    /// message's own routing keys.
    pub async fn refusal_of_all(&mut self) -> Result<Option<Name>, BrokerError> {
        let target = self.sending.target.clone();
        if target.settings.dead_letter.as_ref().is_some_and(|route| route.routing_key.is_none()) {
            return Ok(None);
        }
        let keys = std::slice::from_ref(&target.name);
        let next_hop = self.next_hop(&Routed { keys, headers: None, expired_in: &[] }).await?;
        Ok(next_hop.refusal.clone())
    }

    /// The next hop for a summary's `handle`, as in a preview, if the handle can be read.
    pub async fn next_hop_by_handle(
        &mut self,
        handle: Option<&str>,
    ) -> Result<Option<Arc<NextHop>>, BrokerError> {
        let Some(routing) = Routing::from_handle(handle) else { return Ok(None) };
        let keys = routing.keys(&self.sending.target.name);
        self.next_hop(&Routed { keys: &keys, headers: None, expired_in: &[] }).await.map(Some)
    }
}

pub struct Target {
    follower: Follower,
    pub publisher: ConfirmedPublisher,
    source: Arc<Queue>,
    is_holding_queue: bool,
    declared: Arc<[Declared]>,
}

impl Target {
    /// Returns `None` if there is no such queue. The source's holding queue is declared if need be.
    pub async fn open(
        dlq: &RabbitDlq,
        action: Action,
        source: &Arc<Queue>,
        name: &Name,
    ) -> Result<Option<Self>, BrokerError> {
        let is_holding_queue = *name == names::holding_queue(&source.name);
        if is_holding_queue && dlq.check_holding_queue(name).await?.is_none() {
            dlq.publisher.declare_classic_queue(name).await?;
        }
        let action = if is_holding_queue { Action::Move } else { action };
        let Some(follower) = Follower::open(dlq, action, &source.name, name).await? else {
            return Ok(None);
        };
        let queue = follower.sending.target.clone();
        let publisher = dlq.publisher.open(queue, Via::ReplayExchange).await?;
        let declared = dlq.declared.clone();
        Ok(Some(Self { follower, publisher, source: source.clone(), is_holding_queue, declared }))
    }

    /// The copy to send, or the reason why none may be sent. `previewed` is from the message's
    /// summary.
    pub async fn copy<'a>(
        &mut self,
        id: i64,
        delivery: &'a Delivery,
        previewed: &Routing,
    ) -> Result<Result<Outgoing<'a>, Name>, BrokerError> {
        let target = self.follower.sending.target.clone();
        let is_replay = self.follower.sending.action == Action::Replay;
        let letter = Letter::of(&self.declared, delivery, &self.source.name);
        let failure = letter.failure.as_ref();
        // A move leaves an envelope as it is.
        let (original, body) = match &letter.wrapped {
            Some(Ok(inner)) if is_replay => (&inner.properties, Cow::Owned(inner.body.clone())),
            Some(Err(reason)) if is_replay => return Ok(Err(reason.clone())),
            _ => (&delivery.properties, Cow::Borrowed(&delivery.data[..])),
        };
        let routing =
            Routing::of(original, failure, delivery.routing_key.as_str(), &self.source.name);
        let keys = routing.keys(&target.name);
        if has_lost_bytes(&keys[0]) && !self.is_holding_queue {
            return Ok(Err(BYTES_LOST.into()));
        }

        let user = self.publisher.user();
        let mut draft = if is_replay {
            Draft::for_replay(original, user, &self.declared, id, clock::now())
        } else {
            let mut draft = Draft::for_move(original, user);
            let origin = failure.and_then(|failure| failure.origin.as_ref());
            if let Some(origin) = origin.or(previewed.origin.as_ref()) {
                draft.keep_origin(&self.declared, &body, origin, &target.name);
            }
            if let Some(unrouted) = &previewed.unrouted {
                draft.note_unrouted(unrouted);
            }
            draft
        };
        // A quorum queue keeps a transient message through a restart, and a classic one does not.
        draft.is_made_persistent = !is_replay && !self.source.is_classic() && target.is_classic();

        let mut is_lost_if_expired = true;
        if !self.is_holding_queue {
            let expired_in = match self.follower.policies.has_default_delivery_limit {
                true => Vec::new(),
                false => expired_in(&draft.headers),
            };
            let routed =
                Routed { keys: &keys, headers: Some(&draft.headers), expired_in: &expired_in };
            let next_hop = self.follower.next_hop(&routed).await?;
            if let Some(refusal) = &next_hop.refusal {
                return Ok(Err(refusal.clone()));
            }
            is_lost_if_expired = next_hop.is_lost_if_expired;
        }

        if self.is_holding_queue
            || (is_lost_if_expired && self.source.settings.dead_letter.is_some())
        {
            draft.suspend_expiration();
        } else if let Some(failure) =
            failure.filter(|it| is_replay && !it.is_expiry() && !is_lost_if_expired)
        {
            let restored = failure.expiration.filter(|millis| *millis > 0);
            draft.expiration = draft.expiration.or(restored.map(|millis| millis.to_string()));
        }

        let outgoing = Outgoing {
            routing_key: short(&keys[0])?,
            properties: draft.finish(),
            body,
            is_lost_if_expired: is_lost_if_expired && target.settings.message_ttl.is_some(),
        };
        let most = Capacity::of(&target.settings, false).bytes;
        if most.is_some_and(|most| self.publisher.size(&outgoing) > most) {
            let reason = format!("it is too large for the max-length-bytes of {}", target.name);
            return Ok(Err(reason.into()));
        }
        Ok(Ok(outgoing))
    }
}

/// The queues that `x-death` names for a reason other than rejection. Before RabbitMQ 4.0 the
/// broker takes a published `x-death` for the message's own history.
fn expired_in(headers: &FieldTable) -> Vec<Name> {
    let deaths = headers.items("x-death").into_iter().filter_map(|item| item.table());
    let unrejected = deaths.filter(|death| death.text("reason") != Some("rejected"));
    unrejected.filter_map(|death| death.text("queue")).map(Name::from).collect()
}

impl RabbitDlq {
    /// Checks that the holding queue would keep every message, and returns the queue if it exists.
    pub(super) async fn check_holding_queue(
        &self,
        name: &Name,
    ) -> Result<Option<Arc<Queue>>, BrokerError> {
        let policies = self.lookup.policies().await?;
        let queue = self.lookup.queue_under(name, Some(&policies)).await?;
        let vhost = &self.lookup.management.vhost;
        read_safety::check_holding_queue(name, queue.as_deref(), &policies, vhost).map(|()| queue)
    }
}
