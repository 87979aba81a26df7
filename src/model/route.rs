//! Which request addresses are traced, and under what rules.

use foldhash::HashMap;

use super::glob::Glob;
use super::ids::hash;
use super::{Micros, Name};

/// More request addresses than this on one broker are not traced, and their requests are counted as shed.
pub const MAX_ROUTES: usize = 2_000;

/// A route as the configuration declares it.
#[derive(Clone, Debug, PartialEq)]
pub struct RouteRule {
    pub request: Glob,
    pub replies: Vec<Glob>,
    pub deadline: Option<Micros>,
    pub expect_replies: u32,
    pub correlation_header: Option<String>,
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
            requester: None,
            responder: None,
        }
    }
}

/// The declared routes of one broker. With none, every address may turn out to be a route.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RouteRules(pub Vec<RouteRule>);

impl RouteRules {
    pub fn discovers(&self) -> bool {
        self.0.is_empty()
    }

    /// The rule that names `address` exactly, else the first whose pattern matches it. An address
    /// that is declared as a reply address does not become a route by a pattern.
    pub fn rule_for(&self, address: &str) -> Option<&RouteRule> {
        let exact = self.0.iter().find(|rule| rule.request.literal() == Some(address));
        exact.or_else(|| {
            let rule = self.0.iter().find(|rule| rule.request.matches(address))?;
            self.replying_to(address).next().is_none().then_some(rule)
        })
    }

    /// The rules that declare `address` as one of their reply addresses.
    pub fn replying_to<'a>(&'a self, address: &'a str) -> impl Iterator<Item = &'a RouteRule> {
        self.0.iter().filter(move |rule| rule.replies.iter().any(|glob| glob.matches(address)))
    }

    /// Equal for members that trace the same addresses in the same way.
    pub fn digest(&self) -> u64 {
        self.0.iter().fold(0, |digest, rule| {
            let header = rule.correlation_header.as_deref().unwrap_or_default();
            hash(
                hash(digest ^ u64::from(rule.expect_replies), rule.request.pattern().as_bytes()),
                header.as_bytes(),
            )
        })
    }

    pub fn may_trace(&self, address: &str) -> bool {
        self.discovers() || self.rule_for(address).is_some_and(|rule| rule.expect_replies > 0)
    }
}

/// The properties, besides the usual one, that routes correlate by.
#[derive(Clone, Debug, Default)]
pub struct CorrelationHeaders(Vec<String>);

impl CorrelationHeaders {
    pub fn of(rules: &RouteRules) -> Self {
        let mut names: Vec<String> =
            rules.0.iter().filter_map(|rule| rule.correlation_header.clone()).collect();
        names.sort();
        names.dedup();
        Self(names)
    }

    pub fn into_names(self) -> Vec<String> {
        self.0
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn scope_of(&self, key: &str) -> Option<u64> {
        self.0.iter().any(|name| name == key).then(|| hash(0, key.as_bytes()))
    }
}

/// One traced request address.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Route {
    pub address: Name,
    pub is_declared: bool,
    /// A request and its reply have been seen on it.
    pub is_confirmed: bool,
    pub timeout: Option<Micros>,
    pub expect_replies: u32,
}

pub type RouteIndex = usize;

#[derive(Debug, PartialEq, Eq)]
pub enum Untraced {
    NotDeclared,
    TooManyRoutes,
}

#[derive(Debug)]
pub struct RouteTable {
    pub rules: RouteRules,
    routes: Vec<Route>,
    by_address: HashMap<Name, RouteIndex>,
    changed: Vec<RouteIndex>,
}

impl RouteTable {
    pub fn new(rules: RouteRules) -> Self {
        let literals: Vec<Name> =
            rules.0.iter().filter_map(|rule| rule.request.literal()).map(Name::from).collect();
        let mut table =
            Self { rules, routes: Vec::new(), by_address: HashMap::default(), changed: Vec::new() };
        for address in &literals {
            let _ = table.admit(address);
        }
        table
    }

    pub fn find(&self, address: &str) -> Option<RouteIndex> {
        self.by_address.get(address).copied()
    }

    /// The route of an address on which a request was seen, made now if the rules allow it.
    pub fn admit(&mut self, address: &Name) -> Result<RouteIndex, Untraced> {
        if let Some(index) = self.find(address) {
            return Ok(index);
        }
        if !self.rules.may_trace(address) {
            return Err(Untraced::NotDeclared);
        }
        if self.routes.len() >= MAX_ROUTES {
            return Err(Untraced::TooManyRoutes);
        }
        Ok(self.admit_retired(address))
    }

    /// Makes a route whatever the rules say, for the open flows of one that is declared no longer.
    pub fn admit_retired(&mut self, address: &Name) -> RouteIndex {
        if let Some(index) = self.find(address) {
            return index;
        }
        let rule = self.rules.rule_for(address);
        let index = self.routes.len();
        self.routes.push(Route {
            address: address.clone(),
            is_declared: rule.is_some(),
            is_confirmed: false,
            timeout: rule.and_then(|rule| rule.deadline),
            expect_replies: rule.map_or(1, |rule| rule.expect_replies.max(1)),
        });
        self.by_address.insert(address.clone(), index);
        self.changed.push(index);
        index
    }

    pub fn confirm(&mut self, index: RouteIndex) {
        if !std::mem::replace(&mut self.routes[index].is_confirmed, true) {
            self.changed.push(index);
        }
    }

    pub fn all(&self) -> &[Route] {
        &self.routes
    }

    /// The routes that are new or changed since the last call.
    pub fn take_changed(&mut self) -> Vec<Route> {
        self.changed.drain(..).map(|index| self.routes[index].clone()).collect()
    }
}

impl std::ops::Index<RouteIndex> for RouteTable {
    type Output = Route;
    fn index(&self, index: RouteIndex) -> &Route {
        &self.routes[index]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_exact_rule_beats_an_earlier_pattern() {
        let silent = RouteRule { expect_replies: 0, ..RouteRule::new("orders.audit") };
        let rules = RouteRules(vec![RouteRule::new("orders.*"), silent]);
        assert!(rules.may_trace("orders.new"));
        assert!(!rules.may_trace("orders.audit"));
        assert!(!rules.may_trace("billing"));
    }

    #[test]
    fn a_pattern_does_not_make_a_route_of_its_own_reply_address() {
        let rule = RouteRule { replies: vec![Glob::new("a.reply.*")], ..RouteRule::new("a.*") };
        assert!(!RouteRules(vec![rule]).may_trace("a.reply.7"));
    }

    #[test]
    fn discovery_is_bounded() {
        let mut table = RouteTable::new(RouteRules::default());
        for n in 0..MAX_ROUTES {
            assert_eq!(table.admit(&n.to_string().into()), Ok(n));
        }
        assert_eq!(table.admit(&"more".into()), Err(Untraced::TooManyRoutes));
    }
}
