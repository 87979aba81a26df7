//! Which request addresses are traced, and under what rules.

use std::sync::Arc;

use super::conventions::calls::Convention;
use super::glob::Glob;
use super::ids::hash;
use super::{Name, TimeDelta};

/// A route as the configuration declares it.
#[derive(Clone, Debug, PartialEq)]
pub struct RouteRule {
    pub request: Glob,
    pub replies: Vec<Glob>,
    pub deadline: Option<TimeDelta>,
    pub expect_replies: u32,
    pub correlation_header: Option<String>,
    /// The header of a Kafka record that names its reply topic, besides those of conventions.
    pub reply_header: Option<String>,
    /// The convention by which the route's requests are read, whatever they look like.
    pub convention: Option<Name>,
    pub requester: Option<String>,
    pub responder: Option<String>,
}

#[cfg(test)]
impl RouteRule {
    pub fn new(request: &str) -> Self {
        Self {
            request: Glob::new(request),
            replies: Vec::new(),
            deadline: None,
            expect_replies: 1,
            correlation_header: None,
            reply_header: None,
            convention: None,
            requester: None,
            responder: None,
        }
    }
}

/// The declared routes of one broker. With none, every address may turn out to be a route.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RouteRules {
    pub declared: Vec<RouteRule>,
    /// Routes are discovered even though some are declared.
    pub discover: bool,
    /// The conventions that the configuration defines.
    pub conventions: Vec<Arc<Convention>>,
    /// The queues, topics and consumer groups that raise no finding.
    pub ignored: Vec<Glob>,
}

impl RouteRules {
    pub fn new(declared: Vec<RouteRule>) -> Self {
        Self { declared, ..Self::default() }
    }

    pub fn discovers(&self) -> bool {
        self.discover || self.declared.is_empty()
    }

    /// The rule that names `address` exactly, else the first whose pattern matches it. An address
    /// that is declared as a reply address does not become a route by a pattern.
    pub fn rule_for(&self, address: &str) -> Option<&RouteRule> {
        let exact = self.declared.iter().find(|rule| rule.request.literal() == Some(address));
        exact.or_else(|| {
            let rule = self.declared.iter().find(|rule| rule.request.matches(address))?;
            self.replying_to(address).next().is_none().then_some(rule)
        })
    }

    /// The rules that declare `address` as one of their reply addresses.
    pub fn replying_to<'a>(&'a self, address: &'a str) -> impl Iterator<Item = &'a RouteRule> {
        self.declared
            .iter()
            .filter(move |rule| rule.replies.iter().any(|glob| glob.matches(address)))
    }

    /// Equal for members that trace the same addresses in the same way.
    pub fn digest(&self) -> u64 {
        self.declared.iter().fold(self.discover.into(), |digest: u64, rule| {
            let header = rule.correlation_header.as_deref().unwrap_or_default();
            hash(
                hash(digest ^ u64::from(rule.expect_replies), rule.request.pattern().as_bytes()),
                header.as_bytes(),
            )
        })
    }

    pub fn correlation_headers(&self) -> Vec<String> {
        let mut names: Vec<_> =
            self.declared.iter().filter_map(|rule| rule.correlation_header.clone()).collect();
        names.sort();
        names.dedup();
        names
    }

    pub fn may_trace(&self, address: &str) -> bool {
        match self.rule_for(address) {
            Some(rule) => rule.expect_replies > 0,
            None => self.discovers() && self.replying_to(address).next().is_none(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_exact_rule_beats_an_earlier_pattern() {
        let silent = RouteRule { expect_replies: 0, ..RouteRule::new("orders.audit") };
        let rules = RouteRules::new(vec![RouteRule::new("orders.*"), silent]);
        assert!(rules.may_trace("orders.new"));
        assert!(!rules.may_trace("orders.audit"));
        assert!(!rules.may_trace("billing"));
    }

    #[test]
    fn a_pattern_does_not_make_a_route_of_its_own_reply_address() {
        let rule = RouteRule { replies: vec![Glob::new("a.reply.*")], ..RouteRule::new("a.*") };
        assert!(!RouteRules::new(vec![rule]).may_trace("a.reply.7"));
    }
}
