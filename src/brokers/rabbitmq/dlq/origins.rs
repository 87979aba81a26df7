//! Finds, from the broker's bindings, where to replay a message that names no queue.
//!
//! A framework may have recorded only an exchange and a key. A message that an alternate exchange
//! has collected was never in a queue, and belongs in every queue that its exchange now routes it
//! to.

use std::collections::BTreeSet;
use std::sync::Arc;

use foldhash::HashMap;
use lapin::message::Delivery;
use lapin::types::FieldTable;

use super::copy::Unrouted;
use super::discovery::Discovery;
use super::next_hop::has_own_header;
use crate::brokers::BrokerError;
use crate::brokers::rabbitmq::lookup::Lookup;
use crate::brokers::rabbitmq::names::REPLAY_PREFIX;
use crate::brokers::rabbitmq::policies::Policies;
use crate::brokers::rabbitmq::routing::Exchange;
use crate::model::Name;
use crate::model::conventions::dead_letters::{FailureInfo, holders};

/// The most exchanges and queues to read in one pass. Each costs a management call or two.
const MOST_READ: usize = 100;
/// The most queues that one message is replayed to.
const MOST_TARGETS: usize = 20;
const TOO_MANY: &str =
    "its route passes too many exchanges and queues to check; select fewer messages, or move it";

/// The queues that an unrouted message now reaches, or why it must stay. The list is never empty.
pub type Reached = Result<Vec<Name>, Name>;

/// Keeps what it reads from the broker for one pass through a queue.
pub struct Origins {
    lookup: Arc<Lookup>,
    discovery: Arc<Discovery>,
    queue: Name,
    policies: Option<Arc<Policies>>,
    exchanges: HashMap<Name, Arc<Exchange>>,
    /// Whether each queue can be sent a copy.
    takes_copies: HashMap<Name, bool>,
    is_collector: Option<bool>,
}

impl Origins {
    pub fn new(lookup: Arc<Lookup>, discovery: Arc<Discovery>, queue: Name) -> Self {
        Self {
            lookup,
            discovery,
            queue,
            policies: None,
            exchanges: HashMap::default(),
            takes_copies: HashMap::default(),
            is_collector: None,
        }
    }

    fn may_read_more(&self) -> bool {
        self.exchanges.len() + self.takes_copies.len() < MOST_READ
    }

    async fn policies(&mut self) -> Result<Arc<Policies>, BrokerError> {
        let policies = match self.policies.take() {
            Some(policies) => policies,
            None => self.lookup.policies().await?,
        };
        Ok(self.policies.insert(policies).clone())
    }

    /// Returns `None` if too much has been read already.
    async fn exchange(&mut self, name: &Name) -> Result<Option<Arc<Exchange>>, BrokerError> {
        if !self.exchanges.contains_key(name)
            && self.may_read_more()
            && name.len() <= u8::MAX.into()
        {
            let policies = self.policies().await?;
            self.exchanges.insert(name.clone(), self.lookup.exchange(name, &policies).await?);
        }
        Ok(self.exchanges.get(name).cloned())
    }

    /// The queue in which a dead letter failed.
    pub async fn failed_queue(
        &mut self,
        failure: &FailureInfo,
        delivery: &Delivery,
    ) -> Result<Option<Name>, BrokerError> {
        let Some((name, key)) = &failure.route else { return Ok(failure.origin.clone()) };
        let bound = self.exchange(name).await?.and_then(|exchange| {
            // Of several subscribers, the one that failed may have given the dead letter its name.
            let is_named = |queue: &&Name| {
                ***queue == *delivery.routing_key.as_str()
                    || holders::is_named_after(&self.queue, queue)
            };
            let bindings = exchange.follow(Some(key)).filter(|it| it.leads_to_queue());
            let named: BTreeSet<&Name> =
                bindings.map(|it| &it.destination).filter(is_named).collect();
            let named = named.first().filter(|_| named.len() == 1).map(|queue| (*queue).clone());
            exchange.sole_queue(key).or(named)
        });
        // An earlier replay's exchange has gone if its queue was declared anew.
        Ok(bound.or_else(|| name.strip_prefix(REPLAY_PREFIX).map(Name::from)))
    }

    /// If an alternate exchange collected this message, returns where that was and where the
    /// message would go now. `keys` are its routing key and its `CC` keys.
    pub async fn unrouted(
        &mut self,
        delivery: &Delivery,
        keys: &[Name],
    ) -> Result<Option<(Unrouted, Reached)>, BrokerError> {
        let no_headers = FieldTable::default();
        let headers = delivery.properties.headers().as_ref().unwrap_or(&no_headers);
        let noted = Unrouted::from_headers(headers);
        let is_noted = noted.is_some();
        let Some(unrouted) =
            noted.or_else(|| Unrouted::of(delivery.exchange.as_str(), &self.queue))
        else {
            return Ok(None);
        };
        if !is_noted && self.is_collector.is_none() {
            self.is_collector = Some(self.discovery.collects_unrouted(&self.queue).await?);
        }
        if !is_noted && self.is_collector == Some(false) {
            return Ok(None);
        }

        let route = loop {
            match route(&self.exchanges, &unrouted.exchange, keys, headers) {
                Ok(route) => break route,
                Err(unread) if self.exchange(&unread).await?.is_some() => {}
                Err(_) => return Ok(Some((unrouted, Err(TOO_MANY.into())))),
            }
        };
        let Unrouted { exchange, collector } = &unrouted;
        let reached = if !self.exchanges[exchange].exists() {
            Err(format!("its exchange {exchange:?} no longer exists; move it instead").into())
        } else if !route.has_alternate && !is_noted || route.bound.contains(collector) {
            return Ok(None);
        } else if let Some(exchange) = route.unpredictable {
            Err(format!(
                "the agent cannot tell how the exchange {exchange:?} routes it; move it instead"
            )
            .into())
        } else {
            let is_still_unrouted = route.targets.contains(collector);
            let targets = route.targets.into_iter().filter(|_| !is_still_unrouted);
            match self.keep_usable(targets.collect()).await? {
                Ok(targets) if targets.is_empty() => Err(format!(
                    "the exchange {exchange:?} still routes the key {:?} to no queue that can take it; bind a queue, or move it",
                    keys[0]
                )
                .into()),
                reached => reached,
            }
        };
        Ok(Some((unrouted, reached)))
    }

    /// Leaves out the exclusive queues, which no other connection can bind.
    async fn keep_usable(&mut self, queues: Vec<Name>) -> Result<Reached, BrokerError> {
        let mut usable = Vec::new();
        for name in queues {
            if !self.takes_copies.contains_key(&name) && self.may_read_more() {
                let policies = self.policies().await?;
                let queue = self.lookup.queue_under(&name, Some(&policies)).await?;
                self.takes_copies.insert(name.clone(), queue.is_some_and(|it| !it.exclusive));
            }
            match self.takes_copies.get(&name) {
                Some(false) => {}
                Some(true) if usable.len() < MOST_TARGETS => usable.push(name),
                _ => return Ok(Err(TOO_MANY.into())),
            }
        }
        Ok(Ok(usable))
    }
}

/// Where an exchange sends a message now.
#[derive(Debug, Default)]
struct Route {
    /// An exchange on the way has an alternate exchange.
    has_alternate: bool,
    /// The queues behind such an exchange. Any other queue got the message when it was published.
    targets: BTreeSet<Name>,
    /// The queues that bindings alone lead to.
    bound: BTreeSet<Name>,
    /// A plugin's exchange on the way, such as one that routes by a hash.
    unpredictable: Option<Name>,
}

/// Fails with the name of an exchange that has to be read first.
fn route(
    exchanges: &HashMap<Name, Arc<Exchange>>,
    first: &Name,
    keys: &[Name],
    headers: &FieldTable,
) -> Result<Route, Name> {
    let mut route = Route::default();
    let mut passed = BTreeSet::new();
    // Each exchange, with whether one before it has an alternate, and whether that was taken.
    let mut ahead = vec![(first, false, false)];
    while let Some((name, is_guarded, is_diverted)) = ahead.pop() {
        if !passed.insert(name) || name.is_empty() {
            continue;
        }
        let exchange = exchanges.get(name).ok_or_else(|| name.clone())?;
        let is_guarded = is_guarded || exchange.alternate.is_some();
        route.has_alternate |= is_guarded;
        if exchange.exists() && !exchange.is_predictable() {
            route.unpredictable = Some(name.clone());
        }
        let mut is_routed = false;
        for binding in keys.iter().flat_map(|key| exchange.follow(Some(key))) {
            if exchange.routes_by_headers()
                && !binding.matches_headers(|name, value| has_own_header(headers, name, value))
            {
                continue;
            }
            is_routed = true;
            let destination = &binding.destination;
            if binding.leads_to_queue() {
                route.targets.extend(is_guarded.then(|| destination.clone()));
                route.bound.extend((!is_diverted).then(|| destination.clone()));
            } else {
                ahead.push((destination, is_guarded, is_diverted));
            }
        }
        ahead.extend(exchange.alternate.iter().filter(|_| !is_routed).map(|it| (it, true, true)));
    }
    Ok(route)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value as Json, json};

    use super::*;

    #[test]
    fn a_queue_ahead_of_the_exchange_that_could_not_route_gets_no_second_copy() {
        let to = |kind: &str, name: &str, key: &str| json!({"destination_type": kind, "destination": name, "routing_key": key});
        let exchanges = [
            (
                "all",
                json!({"type": "fanout", "bindings": [to("queue", "audit", ""), to("exchange", "shop", "")]}),
            ),
            (
                "shop",
                json!({"type": "direct", "arguments": {"alternate-exchange": "rest"}, "bindings": [to("queue", "billing", "made")]}),
            ),
            ("rest", json!({"type": "fanout", "bindings": [to("queue", "lost", "")]})),
        ];
        let read = |(name, json): (&str, Json)| {
            let exchange: Exchange = serde_json::from_value(json).unwrap();
            (name.into(), Arc::new(exchange.under(name, &Policies::default())))
        };
        let exchanges = exchanges.into_iter().map(read).collect();
        let targets = |key: &str| {
            route(&exchanges, &"all".into(), &[key.into()], &FieldTable::default()).unwrap().targets
        };
        assert_eq!(
            [targets("made"), targets("paid")],
            [["billing".into()].into(), ["lost".into()].into()]
        );
    }
}
