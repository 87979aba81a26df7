//! Binds the tap's queue to dead-letter exchanges, because the firehose omits dead-lettering.
//!
//! A further binding can change what an exchange does, so these rules hold:
//!
//! - Only bindings that already lead to a dead-letter queue are copied. So no message is routed that
//!   was not routed before.
//! - Each exchange is read again every few seconds, and a copy whose original has gone is removed.
//!   If the exchange cannot be read, all its copies are removed.
//! - An exchange is left alone if a copy could do harm even in those seconds: see
//!   [`Exchange::tolerates_copied_binding`], and the exchanges of at-least-once dead-lettering.
//! - The broker deletes the copies with the tap's queue, which is exclusive.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use foldhash::HashMap;
use lapin::types::{AMQPValue, FieldTable};
use tokio::time::Instant;

use crate::brokers::BrokerError;
use crate::brokers::rabbitmq::capture::feed::Feed;
use crate::brokers::rabbitmq::lookup::Lookup;
use crate::brokers::rabbitmq::routing::{Binding, Exchange};
use crate::brokers::rabbitmq::session::{Failure, answer, close_channel, short};
use crate::brokers::rabbitmq::stats::StatsReader;
use crate::lock;
use crate::model::Name;
use crate::protocols::amqp091::fields;

const MAX_EXCHANGES: usize = 20;
const MAX_BINDINGS_EACH: usize = 500;
const READ_PERIOD: Duration = Duration::from_secs(5);
/// Reading an exchange takes several calls, and a round of the tap must stay short.
const READS_PER_ROUND: usize = 4;

/// A binding's routing key and arguments.
type Key = (String, BTreeMap<String, String>);

/// Returns `None` for arguments other than text, whose exact type the management API does not show.
fn key_of(binding: &Binding) -> Option<Key> {
    let arguments = binding.arguments.iter();
    let arguments = arguments.map(|(name, value)| Some((name.clone(), value.as_str()?.to_owned())));
    Some((binding.routing_key.clone(), arguments.collect::<Option<_>>()?))
}

struct Bound {
    exchange: Arc<Exchange>,
    /// The dead-letter queues whose bindings have been copied.
    queues: BTreeSet<Name>,
}

/// What the tap's queue is bound to, for the decoder.
#[derive(Default)]
pub struct BoundExchanges(Mutex<HashMap<Name, Bound>>);

impl BoundExchanges {
    fn find(&self, exchange: &str, key: &str, accepts: impl Fn(&Binding) -> bool) -> Option<Name> {
        let all = lock(&self.0);
        let Bound { exchange, queues } = all.get(exchange)?;
        let mut bindings = exchange.follow(Some(key)).filter(|it| queues.contains(&it.destination));
        let binding = bindings.find(|it| !exchange.routes_by_headers() || accepts(it))?;
        Some(binding.destination.clone())
    }

    /// Whether the tap surely gets a copy of a dead letter with this key.
    pub fn copies(&self, exchange: &str, key: &str) -> bool {
        self.find(exchange, key, |_| false).is_some()
    }

    /// The dead-letter queue that a copy's original went to.
    pub fn destination(&self, exchange: &str, key: &str, headers: &FieldTable) -> Option<Name> {
        self.find(exchange, key, |binding| {
            binding.matches_headers(|name, value| fields::text(headers, name) == value.as_str())
        })
    }
}

#[derive(Default)]
struct Known {
    read_at: Option<Instant>,
    /// `None` if the exchange is not to be bound to.
    exchange: Option<Arc<Exchange>>,
    copies: BTreeSet<Key>,
    /// The broker has refused a binding, as it does without the permission to read the exchange.
    is_refused: bool,
}

/// The copied bindings of one feed.
pub struct DeadLetterBindings {
    bound: Arc<BoundExchanges>,
    known: BTreeMap<Name, Known>,
}

impl DeadLetterBindings {
    pub fn new(bound: Arc<BoundExchanges>) -> Self {
        Self { bound, known: BTreeMap::new() }
    }

    /// Brings the copies in line with the broker's bindings.
    pub async fn update(&mut self, feed: &Feed, stats: &StatsReader) -> Result<(), BrokerError> {
        let listing = stats.listing().unwrap_or_default();
        let in_use = listing.dead_letter_routes.values().map(|route| &route.exchange);
        let in_use: BTreeSet<&Name> =
            in_use.filter(|it| !it.is_empty() && !listing.at_least_once.contains(*it)).collect();
        for name in &in_use {
            if self.known.len() < MAX_EXCHANGES {
                self.known.entry(Name::clone(name)).or_default();
            }
        }

        let lookup = Lookup::new(stats.management.clone());
        let mut due: Vec<_> =
            self.known.iter_mut().filter(|(_, known)| !known.is_refused).collect();
        due.retain(|(_, known)| known.read_at.is_none_or(|at| at.elapsed() > READ_PERIOD));
        due.sort_by_key(|(_, known)| known.read_at);
        let policies = if due.is_empty() { None } else { lookup.policies().await.ok() };
        for (name, known) in due.into_iter().take(READS_PER_ROUND) {
            known.read_at = Some(Instant::now());
            known.exchange = match &policies {
                Some(policies) => lookup.exchange(name, policies).await.ok(),
                None => None,
            };
            known.exchange.take_if(|exchange| !exchange.tolerates_copied_binding());
        }

        let dead_letter_queues = stats.discovery.queues();
        for (name, known) in &mut self.known {
            let exchange = known.exchange.clone().filter(|_| in_use.contains(name));
            let bindings = exchange.iter().flat_map(|exchange| exchange.follow(None));
            let wanted: Vec<(Name, Key)> = bindings
                .filter(|it| it.leads_to_queue() && dead_letter_queues.contains(&it.destination))
                .filter_map(|binding| Some((binding.destination.clone(), key_of(binding)?)))
                .take(MAX_BINDINGS_EACH)
                .collect();
            let (queues, keys): (BTreeSet<Name>, BTreeSet<Key>) = wanted.into_iter().unzip();
            if keys != known.copies {
                known.copy(name, keys, feed).await?;
            }
            match exchange.filter(|_| !known.is_refused) {
                Some(exchange) => {
                    lock(&self.bound.0).insert(name.clone(), Bound { exchange, queues })
                }
                None => lock(&self.bound.0).remove(name),
            };
        }
        self.known.retain(|name, _| in_use.contains(name));
        Ok(())
    }
}

impl Known {
    /// Uses a channel of its own, because a refusal closes the channel.
    async fn copy(
        &mut self,
        exchange: &str,
        keys: BTreeSet<Key>,
        feed: &Feed,
    ) -> Result<(), BrokerError> {
        let channel = feed.session.channel().await?;
        let gone = self.copies.difference(&keys).map(|key| (key.clone(), false));
        let new = keys.difference(&self.copies).map(|key| (key.clone(), true));
        for (key, is_wanted) in Vec::from_iter(gone.chain(new)) {
            let mut arguments = FieldTable::default();
            for (name, value) in &key.1 {
                arguments.insert(short(name)?, AMQPValue::LongString(value.as_str().into()));
            }
            let (queue, exchange, routing_key) =
                (feed.name.clone(), short(exchange)?, short(&key.0)?);
            let changed = match is_wanted {
                true => {
                    answer(channel.queue_bind(
                        queue,
                        exchange,
                        routing_key,
                        Default::default(),
                        arguments,
                    ))
                    .await
                }
                false => {
                    answer(channel.queue_unbind(queue, exchange, routing_key, arguments)).await
                }
            };
            match changed {
                Ok(()) if is_wanted => self.copies.insert(key),
                Ok(()) => self.copies.remove(&key),
                // The copies made so far are removed in the next round.
                Err(Failure::Refused { .. }) if is_wanted => {
                    self.is_refused = true;
                    self.exchange = None;
                    return Ok(());
                }
                Err(failure) => {
                    return Err(feed.session.error(failure, "bind to a dead-letter exchange"));
                }
            };
        }
        let _ = close_channel(&channel).await;
        Ok(())
    }
}
