//! Finds the dead-letter queues: by where dead-letter exchanges lead, by name, and from the
//! configuration.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use foldhash::{HashMap, HashSet};
use tokio::time::Instant;

use crate::brokers::BrokerError;
use crate::brokers::rabbitmq::catalog::Queue;
use crate::brokers::rabbitmq::management::Management;
use crate::brokers::rabbitmq::names::HOLDING_PREFIX;
use crate::brokers::rabbitmq::routing::Exchange;
use crate::lock;
use crate::model::Name;

/// Bindings are read again after this, and after a second more for each further exchange.
const BINDINGS_AGE: Duration = Duration::from_secs(5);
const TELLING_WORDS: [&str; 8] = ["dlq", "dlx", "dead", "error", "fail", "park", "poison", "expir"];

/// What discovery needs of a queue.
#[derive(Clone, Debug, Default)]
pub struct Profile {
    pub name: Name,
    /// The queue's dead-letter exchange and routing key.
    target: Option<(Name, Option<Name>)>,
    has_time_to_live: bool,
    pub has_consumers: bool,
    is_stream: bool,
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
        }
    }
}

#[derive(Default)]
struct Known {
    profiles: Vec<Profile>,
    exchanges: HashMap<Name, (Instant, Exchange)>,
}

pub struct Discovery {
    management: Arc<Management>,
    declared: Vec<String>,
    known: Mutex<Known>,
    queues: Mutex<Arc<HashSet<Name>>>,
}

impl Discovery {
    pub fn new(management: Arc<Management>, declared: &[String]) -> Self {
        Self {
            management,
            declared: declared.to_vec(),
            known: Mutex::default(),
            queues: Mutex::default(),
        }
    }

    pub fn queues(&self) -> Arc<HashSet<Name>> {
        lock(&self.queues).clone()
    }

    /// The queues whose dead letters may reach `queue`, according to the last listing.
    pub fn feeders(&self, queue: &str) -> Vec<Profile> {
        let known = lock(&self.known);
        let mut next_queues = known.next_queues();
        next_queues.retain(|target, _| {
            let mut is_reached = false;
            known.walk(target, |name, is_queue| is_reached |= is_queue && **name == *queue);
            is_reached
        });
        let feeds = |profile: &&Profile| {
            profile.target.as_ref().is_some_and(|it| next_queues.contains_key(it))
        };
        known.profiles.iter().filter(feeds).cloned().collect()
    }

    pub fn add_listing(&self, profiles: Vec<Profile>) {
        self.change(|known| known.profiles = profiles);
    }

    fn change(&self, edit: impl FnOnce(&mut Known)) {
        let mut known = lock(&self.known);
        edit(&mut known);
        *lock(&self.queues) = Arc::new(known.dead_letter_queues(&self.declared));
    }

    /// Reads up to `most` exchanges that are new or due. Returns whether none is left unread.
    pub async fn learn(&self, most: usize) -> Result<bool, BrokerError> {
        let mut done = BTreeSet::new();
        loop {
            let mut due = lock(&self.known).due();
            due.retain(|(_, name)| !done.contains(name));
            let next: Vec<Name> =
                due.iter().take(most - done.len()).map(|(_, name)| name.clone()).collect();
            if next.is_empty() {
                return Ok(due.iter().all(|(read_at, _)| read_at.is_some()));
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
    /// Follows bindings from exchange to exchange. `visit` is given the name of each exchange and
    /// queue reached, and whether the name is a queue's.
    fn walk<'a>(
        &'a self,
        (exchange, key): &'a (Name, Option<Name>),
        mut visit: impl FnMut(&'a Name, bool),
    ) {
        if exchange.is_empty() {
            if let Some(queue) = key {
                visit(queue, true);
            }
            return;
        }
        let mut ahead = vec![exchange];
        let mut passed = BTreeSet::from([exchange]);
        while let Some(name) = ahead.pop() {
            visit(name, false);
            for binding in
                self.exchanges.get(name).into_iter().flat_map(|(_, it)| it.follow(key.as_deref()))
            {
                if binding.leads_to_queue() {
                    visit(&binding.destination, true);
                } else if passed.insert(&binding.destination) {
                    ahead.push(&binding.destination);
                }
            }
        }
    }

    /// Each dead-letter exchange and routing key in use, with whether all the queues that use the
    /// pair have a time to live.
    fn next_queues(&self) -> HashMap<&(Name, Option<Name>), bool> {
        let mut next_queues = HashMap::default();
        for profile in self.profiles.iter().filter(|profile| !profile.is_stream) {
            if let Some(target) = &profile.target {
                *next_queues.entry(target).or_insert(true) &= profile.has_time_to_live;
            }
        }
        next_queues
    }

    /// The exchanges that are due to be read, with the unread ones first. Forgets the exchanges
    /// that nothing leads to any more.
    fn due(&mut self) -> Vec<(Option<Instant>, Name)> {
        let mut wanted = BTreeSet::new();
        for target in self.next_queues().into_keys() {
            self.walk(target, |name, is_queue| {
                if !is_queue {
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

    fn dead_letter_queues(&self, declared: &[String]) -> HashSet<Name> {
        // The queues that dead letters reach, each with whether only queues with a time to live
        // lead there.
        let mut targets = HashMap::<&Name, bool>::default();
        for (target, delays) in self.next_queues() {
            self.walk(target, |name, is_queue| {
                if is_queue {
                    *targets.entry(name).or_insert(true) &= delays;
                }
            });
        }

        let names: HashSet<&str> = self.profiles.iter().map(|profile| &*profile.name).collect();
        let is_dead_letter_queue = |queue: &&Profile| {
            let name = &*queue.name;
            let is_named = || TELLING_WORDS.iter().any(|word| name.to_lowercase().contains(word));
            // A delay queue dead-letters into the queue where the work is done.
            let is_worked_on = || (queue.has_consumers || queue.target.is_some()) && !is_named();
            targets.get(&queue.name).is_some_and(|is_delayed| !(*is_delayed && is_worked_on()))
                || declared.iter().any(|declared| declared == name)
                || name.starts_with(HOLDING_PREFIX)
                || name == "error"
                || [".dlq", "-dlq", "_dlq"].iter().any(|suffix| name.ends_with(suffix))
                || ["_error", "_skipped"].iter().any(|suffix| {
                    name.strip_suffix(suffix).is_some_and(|base| names.contains(base))
                })
        };
        self.profiles
            .iter()
            .filter(|queue| !queue.is_stream)
            .filter(is_dead_letter_queue)
            .map(|queue| queue.name.clone())
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_work_queue_of_a_retry_loop_is_no_dead_letter_queue() {
        let queue = |name: &str, to: Option<&str>, has_time_to_live| Profile {
            name: name.into(),
            target: to.map(|queue| ("".into(), Some(queue.into()))),
            has_time_to_live,
            ..Profile::default()
        };
        let plain = ["graves", "work_error", "parse_error", "named", "other"]
            .map(|name| queue(name, None, false));
        let mut profiles = vec![
            queue("work", Some("wait"), false),
            queue("wait", Some("work"), true),
            queue("brief", Some("graves"), true),
        ];
        profiles.extend(plain);
        let found =
            Known { profiles, ..Known::default() }.dead_letter_queues(&["named".to_owned()]);
        assert_eq!(
            BTreeSet::from_iter(found.iter().map(|name| &**name)),
            ["graves", "named", "wait", "work_error"].into()
        );
    }
}
