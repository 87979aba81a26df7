//! The names of a tap's objects on the broker. Each agent has its own on each node.

use crate::brokers::artemis::connection::Link;
use crate::config::AgentConfig;
use crate::model::ids::hash;

pub const PREFIX: &str = "brokerscope.tap.";
const LONGEST_NAME: usize = 40;

/// Identifies the agent that owns a tap: its name, then a hash of its host, database and broker,
/// which tells apart agents with the same name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Owner(String);

impl Owner {
    pub fn of(agent: &AgentConfig, broker: &str) -> Self {
        let database = std::path::absolute(&agent.database).unwrap_or_default();
        let place = format!("{:?} {database:?} {broker}", gethostname::gethostname());
        Self::new(&agent.name, hash(0, place.as_bytes()))
    }

    pub fn new(name: &str, place: u64) -> Self {
        Self(format!("{}-{:08x}", word(name), place as u32))
    }

    pub fn tap_on(&self, link: &Link) -> TapName {
        TapName(format!("{PREFIX}{}.{}", self.0, word(&link.node_id)))
    }

    pub fn has_same_name_as(&self, tap: &TapName) -> bool {
        let name = |owner: &str| owner.rsplit_once('-').map(|(name, _)| name.to_owned());
        name(&self.0) == name(tap.owner())
    }
}

/// Turns `text` into one word of an address, free of wildcards.
fn word(text: &str) -> String {
    let plain = |it: char| if it.is_ascii_alphanumeric() { it } else { '-' };
    text.chars().take(LONGEST_NAME).map(plain).collect()
}

/// The start of the names of one tap's objects: the prefix, an owner and a node.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct TapName(String);

impl TapName {
    /// The tap that an address or a divert belongs to.
    pub fn of(object: &str) -> Option<Self> {
        let words = object.strip_prefix(PREFIX)?.split('.');
        let is_ours = words.clone().count() == 3
            && words.clone().all(|it| it.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'-'));
        object.rsplit_once('.').filter(|_| is_ours).map(|(name, _)| Self(name.to_owned()))
    }

    pub fn owner(&self) -> &str {
        self.0[PREFIX.len()..].split('.').next().unwrap_or_default()
    }

    pub fn address(&self) -> String {
        self.object("copies")
    }

    /// The match of the tap's address settings. It is a wildcard pattern, so that reading the
    /// settings back also proves that wildcards work as we expect.
    pub fn settings_match(&self) -> String {
        self.object("*")
    }

    pub fn object(&self, last_word: &str) -> String {
        format!("{}.{last_word}", self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_names_that_we_could_have_made_are_ours() {
        let owner = Owner::new("pod.#-1", 0xabc);
        let tap = TapName::of(&format!("{PREFIX}{}.node.copies", owner.0)).unwrap();
        assert_eq!(tap.settings_match(), "brokerscope.tap.pod---1-00000abc.node.*");
        assert!(
            Owner::new("pod.#-1", 1).has_same_name_as(&tap)
                && !Owner::new("pod", 0xabc).has_same_name_as(&tap)
        );
        for foreign in [
            "orders",
            "brokerscope.tap.mine",
            "brokerscope.tap.#.x.copies",
            "brokerscope.tap.a.b.c.d",
        ] {
            assert_eq!(TapName::of(foreign), None, "{foreign}");
        }
    }
}
