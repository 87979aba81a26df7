//! Finds the dead-letter queues: by where dead-letter exchanges and alternate exchanges lead, by
//! name, and from the configuration.
//!
//! A listed queue is offered for a purge, so a queue that may be a work queue or a reply queue is
//! left out.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use foldhash::{HashMap, HashSet};
use tokio::time::Instant;

use super::alternates;
use crate::brokers::BrokerError;
use crate::brokers::rabbitmq::catalog::Queue;
use crate::brokers::rabbitmq::management::Management;
use crate::brokers::rabbitmq::names::HOLDING_PREFIX;
use crate::brokers::rabbitmq::routing::Exchange;
use crate::brokers::rabbitmq::view::is_temporary;
use crate::config::BrokerConfig;
use crate::lock;
use crate::model::Name;
use crate::model::conventions::dead_letters::{Declared, holders};

/// Bindings are read again after this, and after a second more for each further exchange.
const BINDINGS_AGE: Duration = Duration::from_secs(5);
/// The exchanges are listed again after `BINDINGS_AGE`, and after this much more for each of them.
const LISTING_AGE_PER_EXCHANGE: Duration = Duration::from_millis(50);
/// The most exchanges that a read of a queue waits for.
const MOST_READ_FOR_A_QUEUE: usize = 20;

/// An exchange, and the routing key with which all messages are sent to it, if there is one.
type Route = (Name, Option<Name>);

/// What discovery needs of a queue.
#[derive(Clone, Debug, Default)]
pub struct Profile {
    pub name: Name,
    /// The queue's dead-letter exchange and routing key.
    target: Option<Route>,
    has_time_to_live: bool,
    pub has_consumers: bool,
    is_stream: bool,
    /// The queue lasts only as long as its client.
    is_temporary: bool,
}

impl Profile {
    pub fn of(queue: &Queue) -> Self {
        let key = queue.text_setting("dead-letter-routing-key").map(Name::from);
        Self {
            name: queue.name.clone(),
            target: queue
                .text_setting("dead-letter-exchange")
                .map(|exchange| (exchange.into(), key)),
            has_time_to_live: queue.limit("message-ttl").is_some(),
            has_consumers: queue.consumers > Some(0),
            is_stream: queue.is_stream(),
            is_temporary: queue.exclusive || queue.auto_delete || is_temporary(&queue.name),
        }
    }

    /// What this queue's dead letters say about the queues that they reach.
    fn sign(&self) -> Sign {
        let waits = self.has_time_to_live || holders::is_named_for_waiting(&self.name);
        if holders::is_shared_delay_queue(&self.name) {
            Sign::None
        } else if waits && !self.has_consumers {
            Sign::Delays
        } else if self.has_time_to_live {
            Sign::Leftovers
        } else {
            Sign::Failures
        }
    }
}

/// Why messages reach a queue, from the weakest sign of a dead-letter queue to the strongest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Sign {
    None,
    /// They have waited in a delay queue, which usually leads to where the work is done.
    Delays,
    /// They have expired in a work queue, or matched no binding. A worker may be there for them.
    Leftovers,
    Failures,
}

/// What is known of a queue or exchange that a route leads to.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Reached {
    Exchange,
    Queue,
    /// A queue that is bound only for the messages that name it.
    ReplyQueue,
}

#[derive(Default)]
struct Known {
    profiles: Vec<Profile>,
    exchanges: HashMap<Name, (Instant, Exchange)>,
    alternates: Vec<Route>,
    /// When the exchanges are to be listed again.
    listing_due_at: Option<Instant>,
    has_listed: bool,
}

pub struct Discovery {
    management: Arc<Management>,
    configured: Vec<String>,
    pub declared: Arc<[Declared]>,
    known: Mutex<Known>,
    queues: Mutex<Arc<HashSet<Name>>>,
}

impl Discovery {
    pub fn new(management: Arc<Management>, config: &BrokerConfig) -> Self {
        Self {
            management,
            configured: config.dead_letter_queues.clone(),
            declared: config.dead_letter_conventions.clone(),
            known: Mutex::default(),
            queues: Mutex::default(),
        }
    }

    pub fn queues(&self) -> Arc<HashSet<Name>> {
        lock(&self.queues).clone()
    }

    pub fn delay_queues(&self) -> HashSet<Name> {
        let known = lock(&self.known);
        known.delay_queues(&self.queues())
    }

    /// The queues whose dead letters may reach `queue`, according to the last listing.
    pub fn feeders(&self, queue: &str) -> Vec<Profile> {
        let known = lock(&self.known);
        let mut next_queues = known.next_queues();
        next_queues.retain(|target, _| known.leads_to(target, queue));
        let feeds = |profile: &&Profile| {
            profile.target.as_ref().is_some_and(|it| next_queues.contains_key(it))
        };
        known.profiles.iter().filter(feeds).cloned().collect()
    }

    /// Whether an alternate exchange leads to `queue`.
    pub async fn collects_unrouted(&self, queue: &str) -> Result<bool, BrokerError> {
        self.list_alternates().await;
        if !lock(&self.known).alternates.is_empty() {
            self.learn(MOST_READ_FOR_A_QUEUE).await?;
        }
        let known = lock(&self.known);
        Ok(known.alternates.iter().any(|route| known.leads_to(route, queue)))
    }

    /// A failure keeps the last listing, so that it does not hide the other dead-letter queues.
    async fn list_alternates(&self) {
        if lock(&self.known).listing_due_at.is_some_and(|at| Instant::now() < at) {
            return;
        }
        let listed = alternates::list(&self.management).await;
        self.change(|known| {
            let count = listed.as_ref().map_or(0, |(_, count)| *count as u32);
            known.listing_due_at =
                Some(Instant::now() + BINDINGS_AGE + LISTING_AGE_PER_EXCHANGE * count);
            if let Ok((alternates, _)) = listed {
                known.alternates = alternates.into_iter().map(|name| (name, None)).collect();
                known.has_listed = true;
            }
        });
    }

    pub fn add_listing(&self, profiles: Vec<Profile>) {
        self.change(|known| known.profiles = profiles);
    }

    fn change(&self, edit: impl FnOnce(&mut Known)) {
        let mut known = lock(&self.known);
        edit(&mut known);
        *lock(&self.queues) = Arc::new(known.dead_letter_queues(&self.configured, &self.declared));
    }

    /// Reads up to `most` exchanges that are new or due. Returns whether none is left unread.
    pub async fn learn(&self, most: usize) -> Result<bool, BrokerError> {
        self.list_alternates().await;
        let mut done = BTreeSet::new();
        loop {
            let mut due = lock(&self.known).due();
            due.retain(|(_, name)| !done.contains(name));
            let next: Vec<Name> =
                due.iter().take(most - done.len()).map(|(_, name)| name.clone()).collect();
            if next.is_empty() {
                let has_listed = lock(&self.known).has_listed;
                return Ok(has_listed && due.iter().all(|(read_at, _)| read_at.is_some()));
            }
            let mut read = Vec::new();
            for name in next {
                read.push((
                    name.clone(),
                    (Instant::now(), Exchange::read(&self.management, &name).await?),
                ));
                done.insert(name);
            }
            self.change(|known| known.exchanges.extend(read));
        }
    }
}

impl Known {
    /// Follows bindings from exchange to exchange, and calls `visit` with each exchange and queue
    /// reached.
    fn walk<'a>(&'a self, (exchange, key): &'a Route, mut visit: impl FnMut(&'a Name, Reached)) {
        if exchange.is_empty() {
            if let Some(queue) = key {
                visit(queue, Reached::Queue);
            }
            return;
        }
        let mut ahead = vec![exchange];
        let mut passed = BTreeSet::from([exchange]);
        while let Some(name) = ahead.pop() {
            visit(name, Reached::Exchange);
            for binding in
                self.exchanges.get(name).into_iter().flat_map(|(_, it)| it.follow(key.as_deref()))
            {
                if binding.leads_to_queue() {
                    let kind =
                        if binding.is_addressed() { Reached::ReplyQueue } else { Reached::Queue };
                    visit(&binding.destination, kind);
                } else if passed.insert(&binding.destination) {
                    ahead.push(&binding.destination);
                }
            }
        }
    }

    fn leads_to(&self, route: &Route, queue: &str) -> bool {
        let mut is_reached = false;
        self.walk(route, |name, kind| is_reached |= kind != Reached::Exchange && **name == *queue);
        is_reached
    }

    /// Each dead-letter exchange and routing key in use, with the strongest sign of the queues that
    /// use the pair.
    fn next_queues(&self) -> HashMap<&Route, Sign> {
        let mut next_queues = HashMap::default();
        for profile in self.profiles.iter().filter(|profile| !profile.is_stream) {
            if let Some(target) = &profile.target {
                let sign = next_queues.entry(target).or_insert(Sign::None);
                *sign = profile.sign().max(*sign);
            }
        }
        next_queues
    }

    /// The routes of dead letters, and then those of unrouted messages.
    fn routes(&self) -> impl Iterator<Item = (&Route, Sign)> {
        let alternates = self.alternates.iter().map(|route| (route, Sign::Leftovers));
        self.next_queues().into_iter().chain(alternates)
    }

    /// The exchanges that are due to be read, with the unread ones first. Forgets the exchanges
    /// that nothing leads to any more.
    fn due(&mut self) -> Vec<(Option<Instant>, Name)> {
        let mut wanted = BTreeSet::new();
        for (route, _) in self.routes() {
            self.walk(route, |name, kind| {
                if kind == Reached::Exchange {
                    wanted.insert(name.clone());
                }
            });
        }
        self.exchanges.retain(|name, _| wanted.contains(name));
        let age = BINDINGS_AGE + Duration::from_secs(wanted.len() as u64);
        let mut due: Vec<_> = wanted
            .into_iter()
            .map(|name| (self.exchanges.get(&name).map(|(at, _)| *at), name))
            .collect();
        due.retain(|(read_at, _)| read_at.is_none_or(|at| at.elapsed() > age));
        due.sort();
        due
    }

    /// The queues that keep messages for a time and then pass them on to be worked on. A work queue
    /// with a time to live looks the same once its consumers are gone, but leads to no other work.
    fn delay_queues(&self, dead_letter_queues: &HashSet<Name>) -> HashSet<Name> {
        let is_worked_on = |it: &&Profile| {
            (it.has_consumers || it.target.is_some()) && !dead_letter_queues.contains(&it.name)
        };
        let work: HashSet<&Name> =
            self.profiles.iter().filter(is_worked_on).map(|it| &it.name).collect();
        let mut leads_to_work = HashMap::<&Route, bool>::default();
        let mut delays = |queue: &'_ Profile, route| {
            let is_followed = *leads_to_work.entry(route).or_insert_with(|| {
                let mut reached = Vec::new();
                self.walk(route, |name, kind| {
                    reached.extend((kind != Reached::Exchange).then_some(name))
                });
                // The exchange's bindings may be unread yet.
                reached.is_empty() || reached.iter().any(|name| work.contains(name))
            });
            is_followed.then(|| queue.name.clone())
        };
        let waiting = self.profiles.iter().filter(|queue| queue.sign() == Sign::Delays);
        waiting.filter_map(|queue| delays(queue, queue.target.as_ref()?)).collect()
    }

    fn dead_letter_queues(&self, configured: &[String], declared: &[Declared]) -> HashSet<Name> {
        let mut signs = HashMap::<&Name, Sign>::default();
        for (route, sign) in self.routes() {
            self.walk(route, |name, kind| {
                if kind == Reached::Queue {
                    let strongest = signs.entry(name).or_insert(sign);
                    *strongest = sign.max(*strongest);
                }
            });
        }
        let is_by_route = |queue: &Profile| {
            let is_named = || holders::is_named_for_failures(&queue.name);
            match signs.get(&queue.name).filter(|_| !queue.is_temporary) {
                None | Some(Sign::None) => false,
                Some(Sign::Delays) => queue.target.is_none() && is_named(),
                Some(Sign::Leftovers) => {
                    !queue.has_consumers && queue.target.is_none() || is_named()
                }
                Some(Sign::Failures) => true,
            }
        };

        let by_name: HashMap<&str, &Profile> =
            self.profiles.iter().map(|it| (&*it.name, it)).collect();
        let retries = |queue: &str| by_name.get(queue).is_some_and(|it| it.target.is_some());
        let is_by_name = |name: &str| {
            configured.iter().any(|configured| configured == name)
                || name.starts_with(HOLDING_PREFIX)
                || holders::is_error_queue(declared, name)
                || holders::dlq_stem(name).is_some()
                || holders::error_stem(name).is_some_and(|stem| by_name.contains_key(stem))
                || holders::parking_stems(name).any(retries)
        };
        self.profiles
            .iter()
            .filter(|queue| !queue.is_stream && (is_by_route(queue) || is_by_name(&queue.name)))
            .map(|queue| queue.name.clone())
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn queue(name: &str, to: Option<&str>, has_time_to_live: bool) -> Profile {
        Profile {
            name: name.into(),
            target: to.map(|queue| ("".into(), Some(queue.into()))),
            has_time_to_live,
            ..Profile::default()
        }
    }

    /// `plain` has the queues that have no settings.
    fn found(mut profiles: Vec<Profile>, plain: &[&str]) -> String {
        profiles.extend(plain.iter().map(|name| queue(name, None, false)));
        let known = Known { profiles, ..Known::default() };
        let found = BTreeSet::from_iter(known.dead_letter_queues(&["named".to_owned()], &[]));
        Vec::from_iter(found).join(" ")
    }

    #[test]
    fn a_queue_with_a_time_to_live_is_a_delay_queue_only_if_it_leads_to_work() {
        let profiles = vec![
            queue("in-a-minute", Some("mail"), true),
            Profile { has_consumers: true, ..queue("mail", None, false) },
            queue("orders", Some("graves"), true),
            queue("graves", None, false),
        ];
        let known = Known { profiles, ..Known::default() };
        let delay_queues = known.delay_queues(&known.dead_letter_queues(&[], &[]));
        assert_eq!(Vec::from_iter(delay_queues), [Name::from("in-a-minute")]);
    }

    #[test]
    fn a_retry_loops_parking_queue_is_listed_and_its_work_queue_is_not() {
        for (work, has_time_to_live) in [("work", true), ("work", false), ("failures", true)] {
            let retrying =
                vec![queue(work, Some("wait"), false), queue("wait", Some(work), has_time_to_live)];
            let parking = format!("{work}.parkingLot");
            let found = found(retrying, &[&parking, "other", "other-error"]);
            assert_eq!(BTreeSet::from_iter(found.split(' ')), [&*parking, "wait"].into());
        }
        assert_eq!(
            found(vec![], &["work", "work_error", "parse_error", "named"]),
            "named work_error"
        );
    }

    #[test]
    fn a_queue_that_only_a_delay_queue_leads_to_needs_a_telling_name() {
        let behind = |feeder: &str, has_consumers, name: &str| {
            found(vec![Profile { has_consumers, ..queue(feeder, Some(name), true) }], &[name])
        };
        assert_eq!(
            [behind("later", false, "sales"), behind("later", false, "expired")],
            ["", "expired"]
        );
        assert_eq!(behind("brief", true, "graves"), "graves");
        assert_eq!(behind("nsb.v2.delay-level-00", false, "Parking"), "");
    }
}
