//! Turns the name that a client gives for its replies into the address that the broker uses.
//!
//! The broker converts an MQTT topic to an address, and an acceptor strips its `anycastPrefix` or
//! `multicastPrefix` from a destination. Neither is done to a reply-to, which the broker only passes
//! on.
//!
//! Acceptors differ, and a message does not say by which one it came. A broker that `artemis create`
//! made strips `jms.queue.` on one acceptor of five, and may well have queues that are so named.
//! Where acceptors disagree on a name, the addresses that exist decide.

use foldhash::HashMap;
use serde::Deserialize;

use crate::model::ids::hash;
use crate::model::stats::queue_snapshot::QueueSnapshot;

/// From this version on, the broker escapes an MQTT topic's dots and stars.
pub const ESCAPES_TOPICS: [u32; 2] = [2, 33];

/// An element of `acceptorsAsJSON`. Its other parameters include passwords, and are not kept.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Acceptor {
    params: Prefixes,
    extra_props: Prefixes,
}

/// Each is a list with commas.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Prefixes {
    anycast_prefix: Option<String>,
    multicast_prefix: Option<String>,
}

impl Acceptor {
    fn prefixes(&self) -> impl Iterator<Item = &str> {
        let lists = [&self.params, &self.extra_props]
            .into_iter()
            .flat_map(|it| [&it.anycast_prefix, &it.multicast_prefix]);
        lists.flatten().flat_map(|list| list.split(',')).filter(|prefix| !prefix.is_empty())
    }
}

/// What one node does to names.
#[derive(Debug, Default, PartialEq)]
pub struct Naming {
    /// The prefixes of each acceptor. Empty if no acceptor has one.
    acceptors: Vec<Vec<String>>,
    /// Whether each address has a consumer, by the hash of its name. Kept only if acceptors differ.
    is_attended: HashMap<u64, bool>,
    pub leaves_topics_unescaped: bool,
}

impl Naming {
    pub fn new(acceptors: &[Acceptor], snapshot: &QueueSnapshot, escapes_topics: bool) -> Self {
        let prefixes = |it: &Acceptor| it.prefixes().map(str::to_owned).collect();
        let mut acceptors: Vec<Vec<String>> = acceptors.iter().map(prefixes).collect();
        if acceptors.iter().all(Vec::is_empty) {
            acceptors.clear();
        }
        let differ = acceptors.windows(2).any(|pair| pair[0] != pair[1]);
        let addresses = snapshot.addresses.iter().filter(|_| differ);
        let is_attended = addresses.map(|(address, stats)| {
            (hash(0, address.as_bytes()), stats.copies(|counters| counters.consumers) > 0)
        });
        Self {
            acceptors,
            is_attended: is_attended.collect(),
            leaves_topics_unescaped: !escapes_topics,
        }
    }

    /// The address at which a caller listens, if the broker strips a prefix from its `name`.
    /// `own_prefix` is what the broker stripped from the request's destination, which it notes for
    /// STOMP.
    pub fn stripped<'a>(&self, name: &'a str, own_prefix: Option<&str>) -> Option<&'a str> {
        let without = |prefix: &str| name.strip_prefix(prefix).filter(|rest| !rest.is_empty());
        if let Some(rest) = own_prefix.and_then(without) {
            return Some(rest);
        }

        let possible = self.acceptors.iter().filter(|prefixes| {
            own_prefix.is_none_or(|own| prefixes.iter().any(|prefix| prefix == own))
        });
        let mut readings = possible.map(|prefixes| prefixes.iter().find_map(|it| without(it)));
        let first = readings.next()?;
        if readings.clone().all(|reading| reading == first) {
            return first;
        }
        // An address with a consumer outranks one without, and that one outranks a missing one.
        let rank = |address: &str| self.is_attended.get(&hash(0, address.as_bytes()));
        let best = readings.chain([first]).flatten().max_by_key(|address| rank(address))?;
        (rank(best) > rank(name)).then_some(best)
    }
}

/// The address of an MQTT topic: slashes become dots, and what has a meaning in an address is
/// escaped with a backslash.
pub fn mqtt_address(topic: &str) -> String {
    // The broker takes such a topic for one that it has escaped itself, and undoes that instead.
    if [r"\/", r"\+", r"\#"].iter().any(|escaped| topic.contains(escaped)) {
        let parts = Vec::from_iter(topic.split(r"\/").map(|part| part.replace('/', ".")));
        return without_escapes(&parts.join(r"\/"), ['/', '+', '#']);
    }
    let mut address = String::with_capacity(topic.len());
    for character in topic.chars() {
        match character {
            '/' => address.push('.'),
            '\\' | '.' | '*' => address.extend(['\\', character]),
            _ => address.push(character),
        }
    }
    address
}

/// What [`mqtt_address`] would have given on a broker that escapes nothing.
pub fn unescaped(address: &str) -> String {
    without_escapes(address, ['.', '*', '#'])
}

fn without_escapes(text: &str, escaped: [char; 3]) -> String {
    escaped.iter().fold(text.replace(r"\\", r"\"), |text, character| {
        text.replace(&format!(r"\{character}"), &character.to_string())
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::model::stats::queue_snapshot::Counters;
    use crate::model::testing::snapshot;

    fn naming(prefixes: &[&str], consumers: &[(&str, u64)]) -> Naming {
        let acceptor = |list| json!({"params": {"port": 1}, "extraProps": {"anycastPrefix": list}});
        let acceptors: Vec<Acceptor> =
            serde_json::from_value(prefixes.iter().map(acceptor).collect()).unwrap();
        let queues = consumers
            .iter()
            .map(|&(name, consumers)| (name, Counters { consumers, ..Counters::default() }));
        Naming::new(&acceptors, &snapshot(0, &Vec::from_iter(queues)), true)
    }

    #[test]
    fn a_prefix_that_every_acceptor_has_is_stripped_once() {
        let naming = naming(&["/queue/,jms.queue.", "jms.queue."], &[("jms.queue.r", 1)]);
        assert_eq!(naming.stripped("jms.queue.r", None), Some("r"));
        assert_eq!(naming.stripped("jms.queue.jms.queue.r", None), Some("jms.queue.r"));
        assert_eq!(naming.stripped("r", None), None);
        assert_eq!(naming.stripped("jms.queue.", None), None);
    }

    #[test]
    fn where_acceptors_differ_the_address_that_is_in_use_decides() {
        let read = |consumers| naming(&["", "jms.queue."], consumers).stripped("jms.queue.r", None);
        assert_eq!(read(&[("r", 0)]), Some("r"));
        assert_eq!(read(&[("r", 1), ("jms.queue.r", 0)]), Some("r"));
        assert_eq!(read(&[("r", 0), ("jms.queue.r", 1)]), None);
        assert_eq!(read(&[("r", 1), ("jms.queue.r", 1)]), None);
        assert_eq!(read(&[]), None);
    }

    #[test]
    fn the_prefix_of_a_requests_own_destination_tells_its_acceptor() {
        let naming = naming(&["", "/queue/,/topic/"], &[("/topic/r", 1)]);
        assert_eq!(naming.stripped("/topic/r", Some("/queue/")), Some("r"));
        assert_eq!(naming.stripped("/topic/r", None), None);
        assert_eq!(Naming::default().stripped("/queue/r", Some("/queue/")), Some("r"));
    }

    #[test]
    fn a_topics_slashes_become_dots_and_its_dots_are_escaped() {
        assert_eq!(mqtt_address("/replies/v1.2/a*b"), r".replies.v1\.2.a\*b");
        assert_eq!(mqtt_address(r"a\b/c"), r"a\\b.c");
        assert_eq!(mqtt_address(r"a\/b/c.d"), "a/b.c.d");
        assert_eq!(unescaped(&mqtt_address(r"a\b/v1.2")), r"a\b.v1.2");
    }
}
