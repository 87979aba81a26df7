//! Chooses the diverts that implement a tap plan, such that no message is copied twice.

use std::collections::BTreeMap;

use super::names::TapName;
use crate::brokers::artemis::{OWN_PREFIX, selector};
use crate::model::capture::tap::{InstalledTap, TapPlan, matches_any};
use crate::model::capture::wildcards::is_wildcard;
use crate::model::glob::Glob;
use crate::model::ids::{hash, is_generated_name};

const ADDRESS: &str = "AMQAddress";
/// Diverting these would copy our own copies, or the broker's management traffic.
const RESERVED: [&str; 3] = [OWN_PREFIX, "activemq.", "$"];
/// Bounds the size of filters, since a pattern's filter may exclude every earlier pattern.
const MAX_PATTERNS: usize = 64;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Divert {
    pub source: String,
    pub filter: Option<String>,
}

impl Divert {
    pub fn is_wildcard(&self) -> bool {
        self.filter.is_some()
    }
}

/// Returns the diverts by name, and what they copy. A name is a hash of the divert's source and
/// filter, because the broker silently keeps the old divert when a name is reused.
pub fn arrange(
    tap: &TapName,
    plan: &TapPlan,
    abilities: Abilities,
) -> (BTreeMap<String, Divert>, InstalledTap) {
    let mut diverts = Vec::new();
    let mut installed = InstalledTap::default();
    // Nothing is sent to a wildcard address, so its probe copies the addresses that it matches.
    let probed = plan.probes.iter().filter(|address| is_wildcard(address));
    let probed = Vec::from_iter(probed.map(|address| Glob::new(address)));
    let patterns = plan.patterns.iter().chain(&probed).take(MAX_PATTERNS);
    for pattern in patterns.filter(|_| abilities.wildcards) {
        if installed.patterns.contains(pattern) {
            continue;
        }
        let Some(source) = wildcard_source(pattern) else { continue };
        // The broker tests each exclusion on every message, so add only those that can apply.
        let reserved = RESERVED.map(|prefix| Glob::new(&format!("{prefix}*")));
        let taken =
            reserved.iter().chain(&installed.patterns).filter(|other| may_overlap(pattern, other));
        let exclusions =
            taken.map(|other| format!(" AND NOT {}", selector::matches(ADDRESS, other)));
        let filter = selector::matches(ADDRESS, pattern) + &exclusions.collect::<String>();
        diverts.push(Divert { source, filter: Some(filter) });
        installed.patterns.push(pattern.clone());
    }

    if abilities.temporary {
        // `*` matches one-word addresses, and the patterns above match several words.
        diverts
            .push(Divert { source: "*".to_owned(), filter: Some(selector::is_temporary(ADDRESS)) });
        installed.temporary = true;
    }

    for address in plan.addresses.union(&plan.probes).filter(|address| is_plain(address)) {
        let is_copied = matches_any(&installed.patterns, address)
            || (abilities.temporary && is_generated_name(address));
        if !is_copied {
            diverts.push(Divert { source: address.to_string(), filter: None });
        }
        installed.addresses.insert(address.clone());
    }

    let named = diverts.into_iter().map(|divert| {
        let filter = divert.filter.as_deref().unwrap_or_default();
        let digest = hash(hash(0, divert.source.as_bytes()), filter.as_bytes());
        (tap.object(&format!("{digest:016x}")), divert)
    });
    (named.collect(), installed)
}

#[derive(Clone, Copy, Debug)]
pub struct Abilities {
    pub wildcards: bool,
    pub temporary: bool,
}

/// Whether `address` is safe to divert. A reply-to is the sender's own text, and could name a
/// wildcard or one of our own addresses.
fn is_plain(address: &str) -> bool {
    !address.contains(['*', '#'])
        && !address.contains("::")
        && !RESERVED.iter().any(|prefix| address.starts_with(prefix))
}

fn may_overlap(left: &Glob, right: &Glob) -> bool {
    let [left, right] =
        [left, right].map(|it| it.pattern().split(['*', '?']).next().unwrap_or_default());
    left.starts_with(right) || right.starts_with(left)
}

/// A broker wildcard that covers `pattern`, if the pattern starts or ends with whole words. Any
/// other pattern would need `#`, which would test a filter on every message on the broker.
fn wildcard_source(pattern: &Glob) -> Option<String> {
    let is_fixed = |word: &&str| !word.is_empty() && !word.contains(['*', '?', '#']);
    let leading: Vec<&str> = pattern.pattern().split('.').take_while(is_fixed).collect();
    let last = pattern.pattern().rsplit('.').next().filter(is_fixed);
    let source = if leading.is_empty() {
        format!("#.{}", last?)
    } else {
        format!("{}.#", leading.join("."))
    };
    (!RESERVED.iter().any(|prefix| source.starts_with(prefix))).then_some(source)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sources(patterns: &[&str], addresses: &[&str], abilities: Abilities) -> Vec<String> {
        let plan = TapPlan {
            patterns: patterns.iter().map(|it| Glob::new(it)).collect(),
            addresses: addresses.iter().map(|it| (*it).into()).collect(),
            ..TapPlan::default()
        };
        let (diverts, _) =
            arrange(&TapName::of("brokerscope.tap.a.n.copies").unwrap(), &plan, abilities);
        let mut sources: Vec<String> = diverts.into_values().map(|divert| divert.source).collect();
        sources.sort();
        sources
    }

    #[test]
    fn an_address_is_diverted_by_itself_only_if_no_wildcard_copies_it() {
        let patterns = ["orders.eu.*-x", "*.request", "st?ck"];
        let addresses = ["orders.eu.1-x", "a.request", "stock", "ID:host-1:1:1"];
        let all = Abilities { wildcards: true, temporary: true };
        assert_eq!(sources(&patterns, &addresses, all), ["#.request", "*", "orders.eu.#", "stock"]);
        let none = Abilities { wildcards: false, temporary: false };
        assert_eq!(sources(&patterns, &addresses, none).len(), addresses.len());
    }

    #[test]
    fn a_wildcard_leaves_out_our_own_copies_and_what_another_copies_where_it_could_match_them() {
        let patterns = ["a.*", "a.b.*", "c.*", "*.copies"].map(Glob::new).into();
        let tap = TapName::of("brokerscope.tap.a.n.copies").unwrap();
        let plan = TapPlan { patterns, ..TapPlan::default() };
        let (diverts, _) = arrange(&tap, &plan, Abilities { wildcards: true, temporary: false });
        let exclusions = diverts
            .values()
            .map(|it| (&*it.source, it.filter.as_ref().unwrap().matches("NOT").count()));
        assert_eq!(
            BTreeMap::from_iter(exclusions),
            [("#.copies", 6), ("a.#", 0), ("a.b.#", 1), ("c.#", 0)].into()
        );
    }

    #[test]
    fn a_wildcard_subscription_is_probed_unless_that_would_filter_every_message() {
        let probes = ["#", "*.x.*", "service.*", "service.#", "service.add"].map(Into::into).into();
        let tap = TapName::of("brokerscope.tap.a.n.copies").unwrap();
        let plan = TapPlan { probes, ..TapPlan::default() };
        let (diverts, _) = arrange(&tap, &plan, Abilities { wildcards: true, temporary: false });
        assert_eq!(Vec::from_iter(diverts.values().map(|it| &*it.source)), ["service.#"]);
    }

    #[test]
    fn a_reply_to_cannot_make_us_divert_a_wildcard_or_a_reserved_address() {
        let hostile = [
            "#",
            "a.*",
            "activemq.notifications",
            "brokerscope.tap.a.n.copies",
            "$.artemis.internal.sf",
        ];
        let abilities = Abilities { wildcards: true, temporary: false };
        assert_eq!(sources(&["brokerscope.*", "*"], &hostile, abilities), [""; 0]);
    }
}
