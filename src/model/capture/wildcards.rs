//! Subscriptions to a wildcard address, such as the one that MQTT's `service/+` makes.
//!
//! Such a subscription gets the messages of every address that it matches, and those addresses need
//! have no queue of their own. So they are in no snapshot, although they have consumers.

use foldhash::HashMap;

use crate::model::Name;

const ONE_WORD: &str = "*";
const ANY_WORDS: &str = "#";

fn is_wild(word: &str) -> bool {
    word == ONE_WORD || word == ANY_WORDS
}

pub fn is_wildcard(address: &str) -> bool {
    address.contains(['*', '#']) && address.split('.').any(is_wild)
}

/// Wildcard addresses by their words up to the first wildcard. Each device of a fleet may have a
/// subscription of its own, and an address is compared only with the few that start like it.
#[derive(Debug, Default)]
pub struct Wildcards(HashMap<String, Vec<Name>>);

impl<'a> FromIterator<&'a Name> for Wildcards {
    /// Leaves out the addresses that are not wildcards.
    fn from_iter<I: IntoIterator<Item = &'a Name>>(addresses: I) -> Self {
        let mut by_start = HashMap::<String, Vec<Name>>::default();
        for address in addresses.into_iter().filter(|address| is_wildcard(address)) {
            let start = Vec::from_iter(address.split('.').take_while(|word| !is_wild(word)));
            by_start.entry(start.join(".")).or_default().push(address.clone());
        }
        Self(by_start)
    }
}

impl Wildcards {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn matching(&self, address: &str) -> Vec<&Name> {
        let dots = address.match_indices('.').map(|(at, _)| at).filter(|at| *at > 0);
        let starts = [0, address.len()].into_iter().chain(dots).map(|end| &address[..end]);
        let candidates = starts.filter_map(|start| self.0.get(start)).flatten();
        candidates.filter(|wildcard| matches(wildcard, address)).collect()
    }
}

fn matches(wildcard: &str, address: &str) -> bool {
    let words = Vec::from_iter(address.split('.'));
    // `reached[n]` says whether the wildcard so far matches the first `n` words.
    let mut reached = vec![false; words.len() + 1];
    reached[0] = true;
    for part in wildcard.split('.') {
        if part == ANY_WORDS {
            let first = reached.iter().position(|it| *it).unwrap_or(reached.len());
            reached[first..].fill(true);
        } else {
            for (index, word) in words.iter().enumerate().rev() {
                reached[index + 1] = reached[index] && (part == ONE_WORD || part == *word);
            }
            reached[0] = false;
        }
    }
    reached[words.len()]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_star_is_one_word_and_a_hash_is_any_number() {
        let all =
            ["#", "*.b", ".a.*", "a.#", "a.*", "a.*.c", "a.#.d", "a.b", "a.x*"].map(Name::from);
        let wildcards: Wildcards = all.iter().collect();
        let matching = |address| {
            let mut found = Vec::from_iter(wildcards.matching(address).into_iter().map(|it| &**it));
            found.sort_unstable();
            found.join(" ")
        };
        assert_eq!(matching("a"), "# a.#");
        assert_eq!(matching("a.b"), "# *.b a.# a.*");
        assert_eq!(matching("a.b.c"), "# a.# a.*.c");
        assert_eq!(matching("a.b.c.d"), "# a.# a.#.d");
        assert_eq!(matching(".a.xy"), "# .a.*");
    }
}
