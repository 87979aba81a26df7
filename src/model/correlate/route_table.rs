//! The request addresses that are traced now. A route whose queue has gone is retired, which frees
//! its slot, and is forgotten once its flows have left memory.

use foldhash::HashMap;

use super::request::Request;
use crate::model::bounds::MAX_OPERATIONS;
use crate::model::call::ReplyIs;
use crate::model::route::RouteRules;
use crate::model::{Name, NodeIndex, TimeDelta, Timestamp};

/// While the table is under half full, a route is retired only after its queue is gone this long.
const ABSENCE: TimeDelta = TimeDelta::minutes(60);
/// In a full table, a route with no request for this long gives way to one that has requests.
const IDLENESS: TimeDelta = TimeDelta::minutes(10);
/// Other members still announce a retired route for a while, which must not bring it back.
const RETIRED_MEMORY: TimeDelta = TimeDelta::minutes(5);
/// A node's listing of its queues is ignored once it is this old.
const LISTING_MEMORY: TimeDelta = TimeDelta::minutes(5);

/// One traced request address.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Route {
    pub address: Name,
    pub is_declared: bool,
    /// A request and its reply have been seen on the route.
    pub is_confirmed: bool,
    pub is_retired: bool,
    pub timeout: Option<TimeDelta>,
    pub expect_replies: u32,
    /// The services that the configuration names.
    pub requester: Option<Name>,
    pub responder: Option<Name>,
}

/// A route's position in the table. An index is reused once its route has been forgotten.
pub type RouteIndex = usize;

#[derive(Debug, PartialEq, Eq)]
pub enum Untraced {
    NotDeclared,
    TooManyRoutes,
}

#[derive(Debug)]
struct Entry {
    route: Route,
    requests_in_memory: usize,
    /// When the last request was seen. For a route with no request yet, the time of its first
    /// sweep.
    last_request: Option<Timestamp>,
    last_listed: Option<Timestamp>,
    retired_at: Timestamp,
    /// The route was retired because its queue had gone, and not for being idle.
    is_absent: bool,
    /// The operations that have been seen answered, where a convention makes replies optional.
    answered_operations: Vec<Option<Name>>,
}

#[derive(Debug)]
pub struct RouteTable {
    pub rules: RouteRules,
    limit: usize,
    entries: Vec<Option<Entry>>,
    vacant: Vec<RouteIndex>,
    by_address: HashMap<Name, RouteIndex>,
    active: usize,
    /// When each node was last asked for all its queues.
    listings: HashMap<NodeIndex, Timestamp>,
    has_refused: bool,
    changed: Vec<RouteIndex>,
}

impl RouteTable {
    pub fn new(rules: RouteRules, limit: usize) -> Self {
        let mut table = Self {
            rules: RouteRules::default(),
            limit,
            entries: Vec::new(),
            vacant: Vec::new(),
            by_address: HashMap::default(),
            active: 0,
            listings: HashMap::default(),
            has_refused: false,
            changed: Vec::new(),
        };
        table.set_rules(rules, Timestamp::MIN);
        table
    }

    pub fn set_rules(&mut self, rules: RouteRules, now: Timestamp) {
        self.rules = rules;
        for index in self.all().map(|(index, _)| index).collect::<Vec<_>>() {
            let Route { address, is_confirmed, is_retired, .. } = self[index].clone();
            self.entry(index).route = Route { is_confirmed, is_retired, ..self.describe(&address) };
            self.changed.push(index);
            if !self.rules.may_trace(&address) {
                self.retire(index, now, false);
            }
        }
        let literals = self.rules.declared.iter().filter_map(|rule| rule.request.literal());
        for address in literals.map(Name::from).collect::<Vec<_>>() {
            if self.rules.may_trace(&address) {
                let index = self.find_or_add(&address);
                self.activate(index);
            }
        }
    }

    fn describe(&self, address: &Name) -> Route {
        let rule = self.rules.rule_for(address);
        Route {
            address: address.clone(),
            is_declared: rule.is_some(),
            is_confirmed: false,
            is_retired: true,
            timeout: rule.and_then(|rule| rule.deadline),
            expect_replies: rule.map_or(1, |rule| rule.expect_replies.max(1)),
            requester: rule.and_then(|rule| rule.requester.as_deref()).map(Name::from),
            responder: rule.and_then(|rule| rule.responder.as_deref()).map(Name::from),
        }
    }

    fn entry(&mut self, index: RouteIndex) -> &mut Entry {
        self.entries[index].as_mut().expect("a route is forgotten only when nothing refers to it")
    }

    pub fn find(&self, address: &str) -> Option<RouteIndex> {
        self.by_address.get(address).copied()
    }

    /// The route of an address on which a request was seen, made now if the rules allow it.
    pub fn admit(&mut self, address: &Name) -> Result<RouteIndex, Untraced> {
        let admitted = self.admit_below(address, self.limit);
        self.has_refused |= admitted == Err(Untraced::TooManyRoutes);
        admitted
    }

    fn admit_below(&mut self, address: &Name, limit: usize) -> Result<RouteIndex, Untraced> {
        if let Some(index) = self.find(address).filter(|index| !self[*index].is_retired) {
            return Ok(index);
        }
        if !self.rules.may_trace(address) {
            return Err(Untraced::NotDeclared);
        }
        if self.active >= limit {
            return Err(Untraced::TooManyRoutes);
        }
        let index = self.find_or_add(address);
        self.activate(index);
        Ok(index)
    }

    /// Admits an address that an earlier run or another member traces. A retired route stays
    /// retired.
    pub fn admit_known(&mut self, address: &Name) -> Option<RouteIndex> {
        self.find(address).or_else(|| self.admit_below(address, self.limit).ok())
    }

    /// Admits a listed queue that a pattern matches. The last tenth of the slots is reserved for
    /// routes with requests.
    pub fn admit_listed(&mut self, address: &Name) {
        if self.find(address).is_none() {
            let _ = self.admit_below(address, self.limit - self.limit / 10);
        }
    }

    /// Makes a route whatever the rules and the limit say, because an open flow needs a verdict.
    pub fn admit_for_open_flow(&mut self, address: &Name) -> RouteIndex {
        self.admit_known(address).unwrap_or_else(|| self.find_or_add(address))
    }

    /// A new route starts as a retired one.
    fn find_or_add(&mut self, address: &Name) -> RouteIndex {
        if let Some(index) = self.find(address) {
            return index;
        }
        let index = self.vacant.pop().unwrap_or(self.entries.len());
        self.entries.resize_with(self.entries.len().max(index + 1), || None);
        self.entries[index] = Some(Entry {
            route: self.describe(address),
            requests_in_memory: 0,
            last_request: None,
            last_listed: None,
            retired_at: Timestamp::MIN,
            is_absent: false,
            answered_operations: Vec::new(),
        });
        self.by_address.insert(address.clone(), index);
        self.changed.push(index);
        index
    }

    fn activate(&mut self, index: RouteIndex) {
        if std::mem::take(&mut self.entry(index).route.is_retired) {
            self.active += 1;
            self.changed.push(index);
        }
    }

    fn retire(&mut self, index: RouteIndex, now: Timestamp, is_absent: bool) {
        let entry = self.entry(index);
        if !std::mem::replace(&mut entry.route.is_retired, true) {
            entry.retired_at = now;
            entry.is_absent = is_absent;
            self.active -= 1;
            self.changed.push(index);
        }
    }

    pub fn confirm(&mut self, index: RouteIndex) {
        if !std::mem::replace(&mut self.entry(index).route.is_confirmed, true) {
            self.changed.push(index);
        }
    }

    /// Notes that `request` has been answered, which shows that others like it expect a reply.
    pub fn note_answered(&mut self, index: RouteIndex, request: &Request) {
        self.confirm(index);
        if let Some(details) = &request.details
            && details.reply_is == Some(ReplyIs::Optional)
        {
            let known = &mut self.entry(index).answered_operations;
            if known.len() < MAX_OPERATIONS && !known.contains(&details.operation) {
                known.push(details.operation.clone());
            }
        }
    }

    /// Whether the sender of `request` is known to wait for a reply.
    pub fn expects_reply(&self, index: RouteIndex, request: &Request) -> bool {
        let Route { is_declared, is_confirmed, .. } = self[index];
        let Some(details) = &request.details else { return is_declared || is_confirmed };
        match details.reply_is {
            None => is_declared || is_confirmed,
            Some(ReplyIs::Required) => true,
            Some(ReplyIs::Optional) => {
                let entry = self.entries[index].as_ref();
                entry.is_some_and(|it| it.answered_operations.contains(&details.operation))
            }
        }
    }

    /// Whether the broker's listings show that the route had no queue at `time`: one has been made
    /// since, and none has had the queue from `margin` before `time` on.
    pub fn had_no_queue(&self, index: RouteIndex, time: Timestamp, margin: TimeDelta) -> bool {
        let last_listed = self.entries[index].as_ref().and_then(|entry| entry.last_listed);
        last_listed < Some(time - margin)
            && self.listings.values().min().is_some_and(|at| *at > time)
    }

    pub fn note_request(&mut self, index: RouteIndex, seen_at: Timestamp, is_new: bool) {
        let entry = self.entry(index);
        entry.last_request = entry.last_request.max(Some(seen_at));
        entry.requests_in_memory += usize::from(is_new);
    }

    pub fn note_request_forgotten(&mut self, index: RouteIndex) {
        self.entry(index).requests_in_memory -= 1;
    }

    /// Takes a listing of all of a node's queues.
    pub fn note_listing(&mut self, node: NodeIndex, at: Timestamp, lists: impl Fn(&Name) -> bool) {
        self.listings.insert(node, at);
        self.listings.retain(|_, listed_at| at - *listed_at < LISTING_MEMORY);
        let mut returned = Vec::new();
        for entry in self.entries.iter_mut().flatten().filter(|it| lists(&it.route.address)) {
            entry.last_listed = entry.last_listed.max(Some(at));
            let is_back = entry.route.is_retired && entry.is_absent;
            if is_back {
                returned.push(entry.route.address.clone());
            }
        }
        for address in &returned {
            let _ = self.admit_below(address, self.limit);
        }
    }

    /// Retires routes, and returns those that are forgotten. A listing may lack a queue that is
    /// younger than `listing_delay`.
    pub fn sweep(&mut self, now: Timestamp, listing_delay: TimeDelta) -> Vec<(RouteIndex, Name)> {
        let listed_at = self.listings.values().min().copied().unwrap_or(Timestamp::MIN);
        let absence = if self.active * 2 >= self.limit { listing_delay } else { ABSENCE };
        let is_overflowed = self.entries.len() - self.vacant.len() > 2 * self.limit;

        let mut absent = Vec::new();
        let mut idle = Vec::new();
        let mut forgotten = Vec::new();
        for (index, entry) in self.entries.iter_mut().enumerate() {
            let Some(entry) = entry else { continue };
            let address = &entry.route.address;
            let last_request = *entry.last_request.get_or_insert(now);
            let is_named =
                || self.rules.rule_for(address).is_some_and(|it| it.request.literal().is_some());
            if entry.route.is_retired {
                let is_due = is_overflowed || now > entry.retired_at + RETIRED_MEMORY;
                if entry.requests_in_memory == 0 && is_due && self.changed.is_empty() {
                    forgotten.push((index, address.clone()));
                }
            } else if listed_at
                > entry.last_listed.unwrap_or(Timestamp::MIN).max(last_request) + absence
            {
                if !is_named() {
                    absent.push(index);
                }
            } else if self.has_refused && now > last_request + IDLENESS && !is_named() {
                idle.push((last_request, index));
            }
        }

        idle.sort_unstable();
        idle.truncate(self.limit.div_ceil(10).saturating_sub(absent.len()));
        for index in absent {
            self.retire(index, now, true);
        }
        for (_, index) in idle {
            self.retire(index, now, false);
        }
        self.has_refused = false;

        for (index, address) in &forgotten {
            self.entries[*index] = None;
            self.by_address.remove(address);
            self.vacant.push(*index);
        }
        forgotten
    }

    /// All routes, including the retired ones.
    pub fn all(&self) -> impl Iterator<Item = (RouteIndex, &Route)> {
        self.entries.iter().enumerate().filter_map(|(index, it)| Some((index, &it.as_ref()?.route)))
    }

    pub fn active(&self) -> impl Iterator<Item = &Route> {
        self.all().map(|(_, route)| route).filter(|route| !route.is_retired)
    }

    /// The routes that are new or changed since the last call.
    pub fn take_changed(&mut self) -> Vec<Route> {
        let mut changed = std::mem::take(&mut self.changed);
        changed.dedup();
        changed.into_iter().map(|index| self[index].clone()).collect()
    }
}

impl std::ops::Index<RouteIndex> for RouteTable {
    type Output = Route;

    fn index(&self, index: RouteIndex) -> &Route {
        let entry = self.entries[index].as_ref();
        &entry.expect("a route is forgotten only when nothing refers to it").route
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::route::RouteRule;
    use crate::model::testing::at;

    const MINUTE: i64 = 60_000;

    fn table_of(count: usize, limit: usize) -> RouteTable {
        let mut table = RouteTable::new(RouteRules::default(), limit);
        for number in 0..count {
            let index = table.admit(&number.to_string().into()).unwrap();
            table.note_request(index, at(number as i64), false);
        }
        table
    }

    fn sweep(table: &mut RouteTable, now: i64, lists: impl Fn(&Name) -> bool) -> usize {
        table.take_changed();
        table.note_listing(0, at(now), lists);
        table.sweep(at(now), TimeDelta::seconds(5)).len()
    }

    #[test]
    fn a_full_table_frees_the_slots_of_deleted_queues_at_once_and_forgets_them_after_their_flows() {
        let mut table = table_of(10, 10);
        table.note_request(3, at(0), true);
        assert_eq!(table.admit(&"new".into()), Err(Untraced::TooManyRoutes));
        assert_eq!(sweep(&mut table, 6_000, |address| &**address == "0"), 0);
        assert_eq!(table.active().count(), 1);
        assert_eq!(table.admit(&"new".into()), Ok(10));
        assert_eq!(table.admit_known(&"5".into()).map(|index| table[index].is_retired), Some(true));

        assert_eq!(sweep(&mut table, 6 * MINUTE, |_| false), 8);
        table.note_request_forgotten(3);
        assert_eq!(sweep(&mut table, 7 * MINUTE, |_| false), 1);
    }

    #[test]
    fn with_slots_to_spare_a_queue_may_be_away_for_an_hour_and_is_traced_again_when_it_is_back() {
        let mut table = table_of(1, 10);
        table.confirm(0);
        sweep(&mut table, 59 * MINUTE, |_| false);
        assert!(!table[0].is_retired);
        sweep(&mut table, 61 * MINUTE, |_| false);
        assert!(table[0].is_retired);
        sweep(&mut table, 62 * MINUTE, |_| true);
        assert!(!table[0].is_retired && table[0].is_confirmed);
    }

    #[test]
    fn the_idlest_route_gives_way_only_when_another_needs_its_slot() {
        let mut table = table_of(10, 10);
        sweep(&mut table, 20 * MINUTE, |_| true);
        assert_eq!(table.admit(&"new".into()), Err(Untraced::TooManyRoutes));
        sweep(&mut table, 21 * MINUTE, |_| true);
        assert!(table[0].is_retired && table.active().count() == 9);
        assert!(table.admit(&"new".into()).is_ok());
    }

    #[test]
    fn a_route_that_is_declared_by_name_stays_until_the_rules_change() {
        let mut table = RouteTable::new(RouteRules::new(vec![RouteRule::new("orders")]), 1);
        for now in [0, 600 * MINUTE] {
            sweep(&mut table, now, |_| false);
        }
        assert_eq!(table.admit(&"orders".into()), Ok(0));
        table.set_rules(RouteRules::new(vec![RouteRule::new("billing")]), at(600 * MINUTE));
        assert_eq!(table.admit(&"orders".into()), Err(Untraced::NotDeclared));
        assert_eq!(Vec::from_iter(table.active().map(|route| &*route.address)), ["billing"]);
    }
}
