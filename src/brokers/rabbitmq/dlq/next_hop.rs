//! Follows a copy from its target to where the broker would dead-letter it.
//!
//! A job must not send a copy that the broker would drop if the copy were rejected or expired. So
//! this module simulates the broker's routing for both cases, through dead-letter exchanges,
//! alternate exchanges and delay queues.
//!
//! Nothing here does I/O. When the search needs an exchange or a queue that is not in [`Routes`],
//! it returns [`Unread`], and the caller reads that object and tries again.

use std::collections::BTreeSet;
use std::sync::Arc;

use foldhash::HashMap;
use lapin::types::{AMQPValue, FieldTable};
use serde_json::Value as Json;

use crate::brokers::rabbitmq::capacity::Capacity;
use crate::brokers::rabbitmq::catalog::Queue;
use crate::brokers::rabbitmq::routing::{Binding, Exchange};
use crate::model::Name;
use crate::model::repair::Action;
use crate::protocols::amqp091::fields::{number_of, text_of};

/// The most queues to follow, of those that one dead letter reaches. Each costs a management call.
const MOST_FOLLOWED: usize = 20;
const MOST_HOPS: usize = 30;

/// What must be read from the broker before a copy can be followed further.
#[derive(Debug)]
pub enum Unread {
    Exchange(Name),
    Queue(Name),
}

/// The part of the virtual host that has been read so far.
#[derive(Default)]
pub struct Routes {
    pub exchanges: HashMap<Name, Arc<Exchange>>,
    pub queues: HashMap<Name, Option<Arc<Queue>>>,
}

/// What a job does with its copies.
pub struct Sending {
    pub action: Action,
    pub source: Name,
    pub target: Arc<Queue>,
    pub has_consumers: bool,
}

/// A copy, as exchanges see it.
pub struct Routed<'a> {
    /// The copy's routing key, then its `CC` keys.
    pub keys: &'a [Name],
    /// If `None`, as in a preview, every binding of a headers exchange is taken to match.
    pub headers: Option<&'a FieldTable>,
    /// The queues that dead-lettered the message earlier, which the broker would count towards a
    /// cycle.
    pub expired_in: &'a [Name],
}

#[derive(Clone, Debug, Default)]
pub struct NextHop {
    /// Why the copy must not be sent.
    pub refusal: Option<Name>,
    /// If the copy expires in the target, no queue gets it.
    pub is_lost_if_expired: bool,
    pub depends_on_headers: bool,
    /// The queues where the copy would stay after being dead-lettered.
    pub dead_letter_queues: BTreeSet<Name>,
    /// The queues where the copy would wait on its way to a dead-letter queue, or back to the
    /// target.
    pub delay_queues: BTreeSet<Name>,
}

/// The cause, if the broker would drop the copy.
type Loss = Option<String>;

impl Routes {
    pub fn next_hop(&self, sending: &Sending, copy: &Routed<'_>) -> Result<NextHop, Unread> {
        let Sending { action, target, has_consumers, .. } = sending;
        let name = &target.name;
        let settings = &target.settings;
        let mut walk = HopSearch { routes: self, sending, copy, next_hop: NextHop::default() };
        let mut follow = |reason| walk.dead_letter(&mut vec![(target, reason)], copy.keys);
        let if_rejected = follow("rejected")?;
        let if_expired = follow("expired")?;
        // Nobody rejects a message in a queue where it is only parked.
        let may_be_rejected = *action == Action::Replay || *has_consumers;
        let refusal = match (if_rejected, &if_expired) {
            _ if target.exclusive => {
                Some(format!("the queue {name} is exclusive, so no exchange can be bound to it"))
            }
            _ if Capacity::of(settings, false).messages == Some(0) => Some(format!(
                "the length limit of {name} leaves no room for a copy beside live traffic; raise it, or set overflow to reject-publish"
            )),
            _ if settings.expires.is_some() && !has_consumers => Some(format!(
                "the queue {name} has no consumer, and is deleted with its messages when it is unused; start its consumer"
            )),
            (Some(cause), _) if may_be_rejected && settings.dead_letter.is_some() => Some(format!(
                "the broker would drop it if it failed in {name}, as {cause}; give it a dead-letter queue that takes it"
            )),
            (_, Some(cause)) if settings.message_ttl.is_some() && !has_consumers => Some(format!(
                "{name} has a message-ttl and no consumer, and the broker would drop the copy when it expires, as {cause}; start the consumer"
            )),
            _ => None,
        };
        Ok(NextHop {
            refusal: refusal.map(Name::from),
            is_lost_if_expired: if_expired.is_some(),
            ..walk.next_hop
        })
    }
}

struct HopSearch<'a> {
    routes: &'a Routes,
    sending: &'a Sending,
    copy: &'a Routed<'a>,
    next_hop: NextHop,
}

/// The queues that dead-letter the copy, oldest first, each with the broker's reason.
type DeadLetterHops<'a> = Vec<(&'a Arc<Queue>, &'static str)>;

impl<'a> HopSearch<'a> {
    /// Follows the copy out of the last queue in `deaths`.
    fn dead_letter(
        &mut self,
        deaths: &mut DeadLetterHops<'a>,
        keys: &[Name],
    ) -> Result<Loss, Unread> {
        let (queue, _) = deaths[deaths.len() - 1];
        let Some(route) = &queue.settings.dead_letter else {
            return Ok(Some(format!("{} has no dead-letter exchange", queue.name)));
        };
        let keys = route.routing_key.as_ref().map_or(keys, std::slice::from_ref);
        let mut loss = Some(match self.exchange(&route.exchange)? {
            Some(exchange) if !exchange.exists() => {
                format!("the dead-letter exchange {:?} does not exist", route.exchange)
            }
            Some(exchange) if exchange.routes_by_headers() => format!(
                "the dead-letter exchange {:?} routes its headers to no queue",
                route.exchange
            ),
            _ => format!(
                "the dead-letter exchange {:?} routes the key {:?} to no queue",
                route.exchange, keys[0]
            ),
        });
        let mut reached = Vec::from_iter(self.route(&route.exchange, keys, deaths)?);
        reached.sort_by_key(|name| *name != self.sending.source);
        for name in reached.into_iter().take(MOST_FOLLOWED) {
            let next = self.routes.queues.get(&name).ok_or(Unread::Queue(name))?;
            if let Some(next) = next {
                let found = self.arrive(next, deaths, keys)?;
                loss = loss.and(found);
            }
        }
        Ok(loss)
    }

    fn arrive(
        &mut self,
        queue: &'a Arc<Queue>,
        deaths: &mut DeadLetterHops<'a>,
        keys: &[Name],
    ) -> Result<Loss, Unread> {
        let name = &queue.name;
        let settings = &queue.settings;
        let earlier = deaths.iter().position(|(died_in, _)| died_in.name == *name);
        if earlier.is_some() || self.copy.expired_in.contains(name) {
            // The broker drops a message that completes a cycle without a consumer rejecting it.
            let since = &deaths[earlier.unwrap_or(0)..];
            if since.iter().all(|(_, reason)| *reason != "rejected") {
                return Ok(Some(format!(
                    "it would return to {name}, which is a dead-letter cycle"
                )));
            } else if earlier.is_some() {
                return Ok(None);
            }
        }
        let passes_on = settings.message_ttl.is_some() && settings.dead_letter.is_some();
        if *name != self.sending.source && passes_on && deaths.len() < MOST_HOPS {
            self.next_hop.delay_queues.insert(name.clone());
            deaths.push((queue, "expired"));
            let loss = self.dead_letter(deaths, keys);
            deaths.pop();
            return loss;
        }
        if [settings.message_ttl, settings.max_length].contains(&Some(0)) {
            return Ok(Some(format!("its dead-letter queue {name} keeps no message")));
        }
        // The source has room for each message that the job takes from it.
        let is_full = settings.max_length.is_some_and(|most| queue.ready() >= most);
        if is_full && *name != self.sending.source {
            return Ok(Some(format!("its dead-letter queue {name} is full")));
        }
        self.next_hop.dead_letter_queues.insert(name.clone());
        Ok(None)
    }

    /// Returns `None` for the default exchange.
    fn exchange(&self, name: &Name) -> Result<Option<&'a Exchange>, Unread> {
        if name.is_empty() {
            return Ok(None);
        }
        let exchange = self.routes.exchanges.get(name);
        exchange.map(|it| Some(&**it)).ok_or_else(|| Unread::Exchange(name.clone()))
    }

    /// The names of the queues that an exchange leads to, as the broker routes.
    fn route(
        &mut self,
        first: &Name,
        keys: &[Name],
        deaths: &DeadLetterHops<'a>,
    ) -> Result<BTreeSet<Name>, Unread> {
        let mut queues = BTreeSet::new();
        let mut passed = BTreeSet::new();
        let mut ahead = vec![first.clone()];
        while let Some(name) = ahead.pop() {
            if !passed.insert(name.clone()) {
                continue;
            }
            let Some(exchange) = self.exchange(&name)? else {
                queues.extend(keys.iter().cloned());
                continue;
            };
            self.next_hop.depends_on_headers |= exchange.routes_by_headers();
            let headers = self.copy.headers.filter(|_| exchange.routes_by_headers());
            let matches = |binding: &&Binding| {
                headers.is_none_or(|headers| {
                    binding.matches_headers(|name, value| has_header(headers, deaths, name, value))
                })
            };
            let bindings: Vec<_> =
                keys.iter().flat_map(|key| exchange.follow(Some(key))).filter(matches).collect();
            if bindings.is_empty() {
                ahead.extend(exchange.alternate.clone());
            }
            for binding in bindings {
                if binding.leads_to_queue() {
                    queues.insert(binding.destination.clone());
                } else {
                    ahead.push(binding.destination.clone());
                }
            }
        }
        Ok(queues)
    }
}

/// Whether the dead-lettered copy would have this header and value. A binding with no value asks
/// only for the header's presence.
fn has_header(
    headers: &FieldTable,
    deaths: &DeadLetterHops<'_>,
    name: &str,
    wanted: &Json,
) -> bool {
    let first = deaths[0];
    let last = deaths[deaths.len() - 1];
    let by_broker = match name {
        "x-first-death-queue" => Some(&*first.0.name),
        "x-first-death-reason" => Some(first.1),
        "x-last-death-queue" => Some(&*last.0.name),
        "x-last-death-reason" => Some(last.1),
        _ => None,
    };
    match by_broker {
        Some(value) => is_any(wanted) || wanted == value,
        None => has_own_header(headers, name, wanted),
    }
}

fn is_any(wanted: &Json) -> bool {
    wanted.is_null() || wanted == "undefined"
}

/// Whether a message has the header and value that a binding asks for.
pub fn has_own_header(headers: &FieldTable, name: &str, wanted: &Json) -> bool {
    headers.inner().get(name).is_some_and(|value| match (wanted, value) {
        _ if is_any(wanted) => true,
        (Json::String(wanted), _) => text_of(value) == Some(wanted),
        (Json::Bool(wanted), AMQPValue::Boolean(value)) => wanted == value,
        (Json::Number(wanted), AMQPValue::Double(value)) => wanted.as_f64() == Some(*value),
        (Json::Number(wanted), _) => number_of(value).is_some_and(|it| wanted.as_i64() == Some(it)),
        _ => false,
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::brokers::rabbitmq::policies::Policies;

    /// The depth of every queue in these tests.
    const DEPTH: u64 = 3;

    /// A fake virtual host. `exchanges` and `queues` are by name. The target is `work`, and the
    /// source `dlq`.
    struct FakeVhost {
        exchanges: Json,
        queues: Json,
    }

    impl FakeVhost {
        fn next_hop(&self, action: Action, has_consumers: bool, copy: &Routed<'_>) -> NextHop {
            let policies = Policies::default();
            let queue = |name: &str| {
                let described = json!({"name": name, "type": "classic", "messages": DEPTH, "arguments": self.queues.get(name)?});
                let mut queue: Queue = serde_json::from_value(described).unwrap();
                queue.settings = policies.settings(&queue);
                Some(Arc::new(queue))
            };
            let target = queue("work").unwrap();
            let sending = Sending { action, source: "dlq".into(), target, has_consumers };
            let mut routes = Routes::default();
            loop {
                match routes.next_hop(&sending, copy) {
                    Ok(next_hop) => return next_hop,
                    Err(Unread::Queue(name)) => {
                        drop(routes.queues.insert(name.clone(), queue(&name)))
                    }
                    Err(Unread::Exchange(name)) => {
                        let exchange: Exchange =
                            serde_json::from_value(self.exchanges[&*name].clone())
                                .unwrap_or_default();
                        let exchange = exchange.under(&name, &policies);
                        routes.exchanges.insert(name, Arc::new(exchange));
                    }
                }
            }
        }

        fn refusal(&self, has_consumers: bool, keys: &[&str]) -> String {
            let keys: Vec<Name> = keys.iter().copied().map(Name::from).collect();
            let copy = Routed { keys: &keys, headers: None, expired_in: &[] };
            let refusal = self.next_hop(Action::Replay, has_consumers, &copy).refusal;
            refusal.as_deref().unwrap_or("none").to_owned()
        }
    }

    fn bound(kind: &str, key: &str, destination_type: &str, destination: &str) -> Json {
        let binding = json!({"routing_key": key, "destination_type": destination_type, "destination": destination});
        json!({"type": kind, "bindings": [binding]})
    }

    fn with_exchanges(exchanges: Json) -> FakeVhost {
        FakeVhost {
            exchanges,
            queues: json!({"work": {"x-dead-letter-exchange": "dlx"}, "dlq": {}}),
        }
    }

    fn to_queue(name: &str, ttl: Option<u64>) -> Json {
        json!({"x-dead-letter-exchange": "", "x-dead-letter-routing-key": name, "x-message-ttl": ttl})
    }

    #[test]
    fn a_copy_is_refused_if_no_key_of_it_leads_to_a_queue() {
        let topic = with_exchanges(json!({"dlx": bound("topic", "order.*", "queue", "dlq")}));
        assert_eq!(topic.refusal(true, &["order.made"]), "none");
        assert_eq!(topic.refusal(true, &["other", "order.cc"]), "none");
        assert!(topic.refusal(true, &["other"]).contains("routes the key \"other\" to no queue"));
        assert!(with_exchanges(json!({})).refusal(true, &["k"]).contains("does not exist"));
    }

    #[test]
    fn an_alternate_exchange_gets_only_what_matches_no_binding() {
        let mut first = bound("direct", "k", "exchange", "empty");
        first["arguments"] = json!({"alternate-exchange": "rest"});
        let stats = with_exchanges(json!({
            "dlx": first,
            "empty": bound("fanout", "", "exchange", "dlx"),
            "rest": bound("fanout", "", "queue", "dlq"),
        }));
        assert_eq!(stats.refusal(true, &["other"]), "none");
        assert!(stats.refusal(true, &["k"]).contains("to no queue"));
    }

    #[test]
    fn a_headers_exchange_sees_the_copys_headers_and_those_of_its_death() {
        let is_sent = |arguments: Json| {
            let mut exchange = bound("headers", "", "queue", "dlq");
            exchange["bindings"][0]["arguments"] = arguments;
            let mut headers = FieldTable::default();
            headers.insert("region".into(), AMQPValue::LongString("eu".into()));
            let copy = Routed { keys: &["k".into()], headers: Some(&headers), expired_in: &[] };
            let stats = with_exchanges(json!({"dlx": exchange}));
            stats.next_hop(Action::Replay, true, &copy).refusal.is_none()
        };
        assert!(is_sent(json!({"region": "eu", "x-ignored": 1})));
        assert!(is_sent(json!({"x-match": "any", "region": "eu", "n": 1})));
        assert!(is_sent(json!({"x-match": "all-with-x", "x-first-death-queue": "work"})));
        assert!(!is_sent(json!({"region": "eu", "n": 1})));
        assert!(!is_sent(json!({"x-match": "all-with-x", "x-first-death-reason": "maxlen"})));
    }

    #[test]
    fn a_time_to_live_refuses_a_copy_only_where_nothing_would_keep_it() {
        let with = |work: Json, wait: Json| FakeVhost {
            exchanges: json!({}),
            queues: json!({"work": work, "wait": wait, "dlq": {}}),
        };
        let discarding = with(json!({"x-message-ttl": 5}), json!({}));
        assert!(discarding.refusal(false, &["k"]).contains("work has no dead-letter exchange"));
        assert_eq!(discarding.refusal(true, &["k"]), "none");
        assert_eq!(with(to_queue("dlq", Some(5)), json!({})).refusal(false, &["k"]), "none");

        let retrying = with(to_queue("wait", Some(5)), to_queue("work", Some(5)));
        assert!(retrying.refusal(false, &["k"]).contains("dead-letter cycle"));
        assert_eq!(retrying.refusal(true, &["k"]), "none");
        let broken = with(to_queue("wait", None), to_queue("gone", Some(5)));
        assert!(broken.refusal(true, &["k"]).contains("\"gone\" to no queue"));
    }

    #[test]
    fn a_full_dead_letter_queue_refuses_a_copy_unless_it_is_the_source() {
        let refusal = |queue: &str, limit: u64| {
            let queues = json!({"work": to_queue(queue, None), queue: {"x-max-length": limit}});
            FakeVhost { exchanges: json!({}), queues }.refusal(true, &["k"])
        };
        assert!(refusal("other", DEPTH).contains("other is full"));
        assert_eq!([refusal("other", DEPTH + 1), refusal("dlq", DEPTH)], ["none", "none"]);
    }

    #[test]
    fn a_queue_with_no_consumer_parks_whatever_its_dead_letter_exchange_does() {
        let copy = Routed { keys: &["k".into()], headers: None, expired_in: &[] };
        let stats = with_exchanges(json!({}));
        assert_eq!(stats.next_hop(Action::Move, false, &copy).refusal, None);
        assert!(stats.next_hop(Action::Move, true, &copy).refusal.is_some());
    }
}
